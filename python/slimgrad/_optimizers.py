"""What the step of one of PyTorch's optimisers allocates, so that a limit can refuse it before it has begun."""

import collections
from typing import Any

import torch
from torch import optim


def _state_per_weight(optimizer: optim.Optimizer, group: dict[str, Any]) -> int:
    """How many tensors of a weight's size its first step makes. It is 0 for an optimiser that isn't known."""
    if isinstance(optimizer, optim.Adam | optim.AdamW):
        return 2 + bool(group.get("amsgrad"))
    if isinstance(optimizer, optim.Adadelta | optim.Adamax | optim.NAdam | optim.RAdam | optim.Rprop):
        return 2
    if isinstance(optimizer, optim.SGD | optim.RMSprop | optim.Muon):
        return bool(group.get("momentum")) + isinstance(optimizer, optim.RMSprop) + bool(group.get("centered"))
    return int(isinstance(optimizer, optim.ASGD))


def bytes_of_next_step(optimizer: optim.Optimizer) -> dict[torch.device, int]:
    """By device: the state that doesn't exist yet, and the temporaries that it can't do without."""
    state: collections.Counter[torch.device] = collections.Counter()
    temporaries: collections.Counter[torch.device] = collections.Counter()
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        return {}
    for group in optimizer.param_groups:
        count = _state_per_weight(optimizer, group)
        sizes: dict[torch.device, list[int]] = collections.defaultdict(list)
        for weight in group["params"]:
            # A subclass, such as a sharded weight, may hold less than its shape says.
            if type(weight.grad) is torch.Tensor and weight.grad.layout == torch.strided:
                sizes[weight.device].append(weight.grad.nbytes)
                state[weight.device] += 0 if optimizer.state.get(weight) else count * weight.grad.nbytes
        if count >= 2 and not group.get("fused"):  # these divide by a root, of one weight or of all at once
            for device, each in sizes.items():
                needed = sum(each) if group.get("foreach") else max(each) * (1 + isinstance(optimizer, optim.Adam))
                temporaries[device] = max(temporaries[device], needed)
    return state + temporaries
