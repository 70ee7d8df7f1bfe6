"""The part of undoing a trial step that lies in Python's objects, where the library can't see it."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any, TypeVar

from torch import nn
from torch.amp import GradScaler
from torch.nn.modules.lazy import LazyModuleMixin
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

_T = TypeVar("_T")


def instances_of(kind: type[_T] | tuple[type[_T], ...]) -> list[_T]:
    """Every live instance. `isinstance` would read `__class__`, which makes a lazy proxy load its target."""
    return [candidate for candidate in gc.get_objects() if issubclass(type(candidate), kind)]


def _containers_in(data: Any) -> Iterator[Any]:
    if isinstance(data, (dict, list)):
        yield data
        for child in data.values() if isinstance(data, dict) else data:
            yield from _containers_in(child)


@contextlib.contextmanager
def optimizers_put_back() -> Iterator[None]:
    """Afterwards, every optimiser, learning-rate scheduler and gradient scaler holds what it held before."""
    roots: list[Any] = []
    for owner in instances_of((Optimizer, LRScheduler, GradScaler)):
        if isinstance(owner, Optimizer):  # one that is only half constructed or unpickled has neither attribute yet
            roots += [vars(owner).get("state"), vars(owner).get("param_groups")]
        else:
            roots.append(vars(owner))
    before = [(container, container.copy()) for root in roots for container in _containers_in(root)]
    try:
        yield
    finally:
        for container, contents in before:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(contents)


def _refuse(layer: nn.Module, _inputs: object) -> None:
    raise RuntimeError(
        f"slimgrad.largest_batch: a {type(layer).__name__} has no weights yet, and a trial step must not be the one to "
        "make them. Run the model once first."
    )


@contextlib.contextmanager
def lazy_layers_refused() -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in instances_of(LazyModuleMixin):
            if isinstance(layer, nn.Module) and "_initialize_hook" in vars(layer) and layer.has_uninitialized_params():
                hooks.enter_context(layer.register_forward_pre_hook(_refuse, prepend=True))
        yield
