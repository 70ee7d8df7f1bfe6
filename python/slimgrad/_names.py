"""Which module is running, and the name by which `explain` and `BudgetError` refer to it."""

import itertools
import weakref
from types import FrameType

from torch import nn

from ._native import _C

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__

# By id, since a module may define equality. An entry goes when its module does.
_names: dict[int, tuple["weakref.ref[nn.Module]", str]] = {}


def name_modules(root: nn.Module, prefix: str = "") -> None:
    """Names the modules under `root` as its `named_modules` does."""
    for name, module in root.named_modules(prefix=prefix):
        key = id(module)
        _names[key] = weakref.ref(module, lambda _, key=key: _names.pop(key, None)), name  # type: ignore[misc]


def module_being_called(frame: FrameType | None) -> nn.Module | None:
    """The innermost one. The frame that is read for it holds nothing but the call's arguments."""
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return None if frame is None else frame.f_locals["self"]


def _learn_names(frame: FrameType | None) -> None:
    """Names each module that is being called after the one that calls it, from the outermost on."""
    callers = []
    while frame is not None:
        if frame.f_code is _MODULE_CALL:
            callers.append(frame.f_locals["self"])
        frame = frame.f_back
    if id(callers[-1]) not in _names:
        name_modules(callers[-1])
    for caller, module in itertools.pairwise(reversed(callers)):
        place = _names[id(caller)][1]
        if id(module) not in _names:  # added since
            name_modules(caller, place)
        if id(module) not in _names:  # not registered at all
            name_modules(module, f"{place}.{type(module).__name__}".lstrip("."))


def _name_in(frame: FrameType) -> str:
    """The name of the module that `frame` calls."""
    module = frame.f_locals["self"]
    if id(module) not in _names:
        _learn_names(frame)
    return _names[id(module)][1] or type(module).__name__


_C.scope.name_modules_by(_MODULE_CALL, _name_in)
