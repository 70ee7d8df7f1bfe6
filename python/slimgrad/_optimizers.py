"""What the step of one of PyTorch's optimisers allocates, so that a limit can refuse it before it has begun."""

import collections
from typing import Any

import torch
from torch import optim

_GUESSED_STATE_PER_WEIGHT = 3
_MOST_TEMPORARIES = 3


def _state_per_weight(optimizer: optim.Optimizer, group: dict[str, Any]) -> int:
    """How many tensors of a weight's size its first step makes. It is 0 for an optimiser that isn't known."""
    if isinstance(optimizer, optim.Adam | optim.AdamW):
        return 2 + bool(group.get("amsgrad"))
    if isinstance(optimizer, optim.Adadelta | optim.Adamax | optim.NAdam | optim.RAdam | optim.Rprop):
        return 2
    if isinstance(optimizer, optim.SGD | optim.RMSprop | optim.Muon):
        return bool(group.get("momentum")) + isinstance(optimizer, optim.RMSprop) + bool(group.get("centered"))
    return int(isinstance(optimizer, optim.ASGD))


def tensors_of(optimizer: optim.Optimizer) -> list[torch.Tensor]:
    """Its weights, and the tensors of its state, those in lists included."""
    found = [weight for group in optimizer.param_groups for weight in group["params"]]
    for state in list(optimizer.state.values()):
        for value in state.values() if isinstance(state, dict) else [state]:
            found += value if isinstance(value, list | tuple) else [value]
    return [each for each in found if isinstance(each, torch.Tensor)]


def most_bytes_of_next_step(optimizer: optim.Optimizer) -> dict[torch.device, int]:
    """By device, for any optimiser: a guess at its new state and temporaries, which errs on the high side."""
    is_stock = type(optimizer).step.__module__.startswith("torch.optim.")
    found: collections.Counter[torch.device] = collections.Counter()
    largest: collections.Counter[torch.device] = collections.Counter()
    for group in optimizer.param_groups:
        count = _state_per_weight(optimizer, group) if is_stock else _GUESSED_STATE_PER_WEIGHT
        for weight in group["params"]:
            size = weight.numel() * weight.element_size() if weight.requires_grad else 0
            takes_lists = group.get("foreach") or (group.get("foreach") is None and not weight.is_cpu)
            copies = (0 if optimizer.state.get(weight) else count) + bool(takes_lists and not group.get("fused"))
            found[weight.device] += size * copies
            largest[weight.device] = max(largest[weight.device], size)
    return {device: size + _MOST_TEMPORARIES * largest[device] for device, size in found.items()}


def bytes_of_next_step(optimizer: optim.Optimizer, is_paged: bool) -> dict[torch.device, int]:
    """By device: the state that doesn't exist yet, and the temporaries that it can't do without.

    If it `is_paged`, only one weight's temporaries have to be in memory at a time.
    """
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
                state[weight.device] += 0 if is_paged or optimizer.state.get(weight) else count * weight.grad.nbytes
        if count >= 2 and not group.get("fused"):  # these divide by a root, of one weight or of all at once
            for device, each in sizes.items():
                needed = max(each) * (1 + isinstance(optimizer, optim.Adam))
                if group.get("foreach"):
                    needed = max(each) if is_paged else sum(each)
                temporaries[device] = max(temporaries[device], needed)
    return state + temporaries
