"""Weights, gradients and optimiser state that wait outside memory."""

import contextlib
import weakref

import torch
from torch import nn

from ._compiling import runs_eagerly
from ._native import _C
from ._optimizers import tensors_of
from ._places import Place, to_places

_open_births: "weakref.WeakSet[_C.paging.Births]" = weakref.WeakSet()
_optimizers: "weakref.WeakValueDictionary[int, torch.optim.Optimizer]" = weakref.WeakValueDictionary()
# By optimiser. One whose step raises leaves its entry until its next step, or until `paged` is entered.
open_steps: "weakref.WeakKeyDictionary[torch.optim.Optimizer, _C.paging.ResultsManaged]" = weakref.WeakKeyDictionary()


def note_optimizer(optimizer: torch.optim.Optimizer) -> None:
    """Its state may exist before its first step: Adagrad's does, and so does one that is loaded."""
    _optimizers[id(optimizer)] = optimizer


class Managed:
    """The modules and optimisers whose tensors a scope may page. It keeps none of them alive."""

    def __init__(self) -> None:
        self._owners: weakref.WeakValueDictionary[int, nn.Module | torch.optim.Optimizer]
        self._owners = weakref.WeakValueDictionary()

    def add(self, owner: nn.Module | torch.optim.Optimizer) -> None:
        self._owners[id(owner)] = owner

    def __contains__(self, owner: object) -> bool:
        return id(owner) in self._owners

    def tensors(self) -> list[torch.Tensor]:
        found: list[torch.Tensor] = []
        for owner in list(self._owners.values()):
            found += [*owner.parameters(), *owner.buffers()] if isinstance(owner, nn.Module) else tensors_of(owner)
        if others := [each for each in list(_optimizers.values()) if each not in self and vars(each).get("state")]:
            managed = set(map(id, found))
            for tensors in map(tensors_of, others):
                found += [] if managed.isdisjoint(map(id, tensors)) else tensors
        return found


class _Paged(_C.Block, contextlib.ContextDecorator):
    def __init__(self, places: tuple[bytes, bytes | None]) -> None:
        self._places = places

    @runs_eagerly
    def _open(self) -> "_C.paging.Births":
        open_steps.clear()
        births = _C.paging.Births(*self._places)
        _open_births.add(births)
        return births


def paged(place: Place) -> _Paged:
    """A context in which large tensors are born in `place`, for a model that can't be built or loaded in memory.

    That holds on every thread, whether they are constructed, loaded, cast or moved to a device. They are ordinary
    tensors, with or without a scope.

    Args:
        place: A folder on a disk. For an accelerator's tensors, also "cpu" (pinned host memory), or ("cpu", folder) for
            host memory first and then the folder.
    """
    places = to_places(place)
    if places is None:
        raise ValueError(
            f'slimgrad.paged: {place!r} is no place to page to. Give a folder such as "./offload", or for an '
            'accelerator, "cpu" or ("cpu", folder).'
        )
    return _Paged(places)


def check_births() -> None:
    """Raises if a tensor has had to stay in memory, so that a model isn't built on until memory runs out."""
    for births in list(_open_births):
        births.check()
