"""What it takes to run Python code twice, beyond what the library sees of its operators."""

import copy
import dataclasses
import functools
import threading
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo

from ._containers import map_children

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Buffers = dict[tuple[int, str], tuple[nn.Module, Tensor | None]]  # by the module's id: a module needn't be hashable


def uncompiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(_Function, _disable_dynamo(function))


@dataclasses.dataclass(frozen=True, eq=False)
class _TensorSlot:
    index: int


def take_tensors(data: Any) -> tuple[Any, list[Tensor]]:
    """A snapshot of `data` with a mark in place of each tensor, and the tensors."""
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> _TensorSlot:
        tensors.append(tensor)
        return _TensorSlot(len(tensors) - 1)

    return _snapshot(data, Tensor, take, ()), tensors


def put_tensors(skeleton: Any, tensors: list[Tensor]) -> Any:
    """The reverse of `take_tensors`. The skeleton can be used again."""
    return _snapshot(skeleton, _TensorSlot, lambda place: tensors[place.index], ())


def _snapshot(data: Any, kind: type, replace: Callable[[Any], Any], parents: tuple[int, ...]) -> Any:
    if isinstance(data, kind):
        return replace(data)
    if isinstance(data, (int, float, str, nn.Module, type(None))) or id(data) in parents:
        return data
    result = map_children(lambda child: _snapshot(child, kind, replace, (*parents, id(data))), data)
    # A cache that is empty now won't be by the second run.
    return copy.copy(data) if result is data and type(data) in (list, dict, set, deque) else result


class _Listeners(threading.local):
    runs: tuple[_Buffers, ...] = ()


_listeners = _Listeners()


def _note_assignment(module: nn.Module, name: str, _buffer: Tensor | None) -> None:
    if not torch.compiler.is_compiling() and name in module._buffers:
        for buffers in _listeners.runs:
            buffers.setdefault((id(module), name), (module, module._buffers[name]))


@functools.cache
def _listen_for_assignments() -> None:
    nn.modules.module.register_module_buffer_registration_hook(_note_assignment)


class Rerunnable:
    """One call of `function`, and its repetitions. They see the buffers that it saw, even if it assigns new ones."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._replaced: _Buffers | None = None

    @uncompiled
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # Otherwise a compiled block that has met a second shape takes the newer graph, which saves other tensors.
        torch._C._dynamo.eval_frame._set_lru_cache(False)  # type: ignore[attr-defined]
        _listen_for_assignments()
        outer = _listeners.runs
        present: _Buffers = {}
        try:
            if self._replaced is None:
                self._replaced = {}
                _listeners.runs = (*outer, self._replaced)
            else:
                _listeners.runs = (present,)
                _rewind_buffers(self._replaced, present)
            return self._function(*args, **kwargs)
        finally:
            _listeners.runs = outer
            for (_, name), (module, buffer) in present.items():
                module._buffers[name] = buffer


def _rewind_buffers(past: _Buffers, present: _Buffers) -> None:
    for (identity, name), (module, old) in past.items():
        new = module._buffers.get(name)
        # A table that was built or has grown stays: the attribute that remembers its size won't be rewound.
        if old is not None and new is not None and old.shape == new.shape:
            present[identity, name] = module, new
            module._buffers[name] = old
