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

from . import _C
from ._containers import map_children

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Buffers = dict[tuple[int, str], tuple[nn.Module, Any]]  # by the module's id: a module needn't be hashable
_MISSING = object()  # stands for a buffer that isn't registered


def uncompiled(function: _Function) -> _Function:
    """`torch.compiler.disable`, without importing the compiler before the first call."""
    return cast(_Function, _disable_dynamo(function))


@dataclasses.dataclass(frozen=True, eq=False)
class _TensorSlot:
    index: int


def take_tensors(data: Any) -> tuple[Any, list[Tensor]]:
    """A snapshot of `data` with a `_TensorSlot` in place of each tensor, and the tensors."""
    tensors: list[Tensor] = []

    def take(tensor: Tensor) -> _TensorSlot:
        tensors.append(tensor)
        return _TensorSlot(len(tensors) - 1)

    return _snapshot(data, Tensor, take, {}), tensors


def tensors_in(data: object) -> list[Tensor]:
    tensors: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        tensors.append(tensor)
        return tensor

    _snapshot(data, Tensor, note, {})
    return tensors


def put_tensors(skeleton: Any, tensors: list[Tensor]) -> Any:
    """The reverse of `take_tensors`. The skeleton can be used again."""
    return _snapshot(skeleton, _TensorSlot, lambda slot: tensors[slot.index], {})


def _snapshot(data: Any, kind: type, replace: Callable[[Any], Any], done: dict[int, tuple[Any, Any]]) -> Any:
    """`done` maps the id of each container met to itself and its copy, so that one that occurs twice stays one."""
    if isinstance(data, kind):
        return replace(data)
    if isinstance(data, (int, float, str, nn.Module, type(None))):
        return data
    if id(data) not in done:
        done[id(data)] = data, data  # for a container that holds itself
        try:
            result = map_children(lambda child: _snapshot(child, kind, replace, done), data)
        except Exception:
            if kind is not Tensor:
                raise
            result = data  # it can't be rebuilt, so the second run gets it as it is, like any other object
        # A cache that is empty now won't be by the second run.
        done[id(data)] = data, copy.copy(data) if result is data and type(data) in (list, dict, set, deque) else result
    return done[id(data)][1]


class _Listeners(threading.local):
    runs: tuple[_Buffers, ...] = ()


_listeners = _Listeners()


def _note_assignment(module: nn.Module, name: str, _buffer: Tensor | None) -> None:
    if not torch.compiler.is_compiling():
        for buffers in _listeners.runs:
            buffers.setdefault((id(module), name), (module, module._buffers.get(name, _MISSING)))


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
        unsets = self._replaced is not None and _C.checkpoint.should_unset_new_buffers()
        try:
            if self._replaced is None:
                self._replaced = {}
                _listeners.runs = (*outer, self._replaced)
            else:
                _listeners.runs = (present,)
                _rewind_buffers(self._replaced, present, unsets)
            return self._function(*args, **kwargs)
        except Exception:
            # A module may remember elsewhere that it has set its buffer, and fail without it. The caller finds that
            # this run has recomputed too little, and says so.
            if not unsets:
                raise
            return args[0] if args else None
        finally:
            _listeners.runs = outer
            for (_, name), (module, buffer) in present.items():
                _set_buffer(module, name, buffer)


def _set_buffer(module: nn.Module, name: str, buffer: Any) -> None:
    if buffer is _MISSING:
        module._buffers.pop(name, None)
    else:
        module._buffers[name] = buffer


def _rewind_buffers(past: _Buffers, present: _Buffers, unsets_new: bool) -> None:
    for (identity, name), (module, old) in past.items():
        new = module._buffers.get(name, _MISSING)
        # At first, a table that was built or has grown stays, since an attribute that remembers its size isn't rewound.
        if unsets_new or (isinstance(old, Tensor) and isinstance(new, Tensor) and old.shape == new.shape):
            present[identity, name] = module, new
            _set_buffer(module, name, old)
