"""Where a step's memory goes, what each budget would cost, and the largest batch that fits."""

from collections.abc import Callable, Iterable

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils._pytree import tree_leaves

from ._names import name_modules
from ._native import _C
from ._scope import _to_bytes
from ._trial_run import instances_of, lazy_layers_refused, optimizers_put_back

Profile = _C.profile.Profile
LargestBatch = _C.profile.LargestBatch


def holdings_of(models: Iterable[nn.Module], optimizers: Iterable[Optimizer]) -> "_C.profile.Holdings":
    weights = [tensor for model in models for tensor in (*model.parameters(), *model.buffers())]
    state = []
    for optimizer in optimizers:
        weights += [weight for group in optimizer.param_groups for weight in group["params"]]
        state += [leaf for leaf in tree_leaves(list(optimizer.state.values())) if isinstance(leaf, torch.Tensor)]
    return _C.profile.Holdings(weights, state)


def _as_device(device: torch.device | str | None) -> torch.device | None:
    return None if device is None else torch.device(device)


def profile(
    step: Callable[[], object],
    model: nn.Module | None = None,
    optimizer: Optimizer | None = None,
    device: torch.device | str | None = None,
) -> "_C.profile.Profile":
    """Measures `step()`, and returns a report that prints as a short table and has `save_html(path)`.

    It then calls `step` again, as a trial run to predict from: what that does to tensors, gradients and PyTorch's
    random state is undone.

    Args:
        step: Runs forward and backward. It may use scopes and an optimiser.
        model: With this and `optimizer`, the peak is split into weights, gradients, optimiser state and activations.
        device: By default the model's, or else the current accelerator if it is in use, or else the CPU.
    """
    if not callable(step) or isinstance(step, nn.Module):
        raise TypeError(f"slimgrad.profile takes a function that runs a training step, not {type(step).__name__}.")
    if model is not None and not isinstance(model, nn.Module):
        raise TypeError(f"slimgrad.profile: model must be a torch.nn.Module, not {type(model).__name__}.")
    if optimizer is not None and not isinstance(optimizer, Optimizer):
        raise TypeError(f"slimgrad.profile: optimizer must be a torch.optim.Optimizer, not {type(optimizer).__name__}.")
    if model is not None:
        name_modules(model)
    models, optimizers = [] if model is None else [model], [] if optimizer is None else [optimizer]

    def trial() -> None:
        with optimizers_put_back():
            step()

    return _C.profile.profile(step, trial, _as_device(device), lambda: holdings_of(models, optimizers))


def largest_batch(
    make_step: Callable[[int], Callable[[], object]],
    limit: int | str = "auto",
    device: torch.device | str | None = None,
) -> "_C.profile.LargestBatch":
    """Predicts the largest batch that keeps the process within `limit`: `.plain`, and `.slim` in `Scope(limit=limit)`.

    Only small batches are tried, and weights, buffers, gradients, optimiser state and PyTorch's random state end as
    they began.

    Args:
        make_step: Given a size, returns a function that runs a training step on a batch of that size.
        limit: The most that the process may hold on the device in all, or "auto" for what there is.
        device: By default the current accelerator if it is in use, or else the CPU.
    """
    if not callable(make_step):
        raise TypeError(f"slimgrad.largest_batch takes a function of the batch size, not {type(make_step).__name__}.")
    limit_bytes = _to_bytes("limit", limit, "auto", _C.scope.AUTO_LIMIT) or _C.scope.AUTO_LIMIT

    def checked(size: int) -> Callable[[], object]:
        step = make_step(size)
        if not callable(step):
            raise TypeError(
                f"slimgrad.largest_batch: make_step({size}) must return a function that runs the step, "
                f"not {type(step).__name__}."
            )
        return step

    with_gradient: list[torch.Tensor] = [weight for weight in instances_of(nn.Parameter) if weight.grad is not None]
    with lazy_layers_refused(), optimizers_put_back():
        return _C.profile.largest_batch(checked, limit_bytes, _as_device(device), with_gradient)
