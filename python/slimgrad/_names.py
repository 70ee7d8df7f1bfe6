"""The names by which `explain` and `BudgetError` refer to modules."""

import weakref
from types import FrameType

from torch import nn

from ._native import _C

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__

# By id, since a module may define equality. An entry goes when its module does.
_names: dict[int, tuple["weakref.ref[nn.Module]", str]] = {}


def name_modules(root: nn.Module) -> None:
    """Names the modules under `root` as its `named_modules` does."""
    for name, module in root.named_modules():
        key = id(module)
        _names[key] = weakref.ref(module, lambda _, key=key: _names.pop(key, None)), name  # type: ignore[misc]


def _name_in(frame: FrameType) -> str:
    """The name of the module that `frame` calls, within the outermost module that is being called."""
    module = frame.f_locals["self"]
    if id(module) not in _names:
        callers = []
        outer: FrameType | None = frame
        while outer is not None:
            if outer.f_code is _MODULE_CALL:
                callers.append(outer.f_locals["self"])
            outer = outer.f_back
        for root in reversed(callers):
            if id(module) not in _names:
                name_modules(root)
    return _names[id(module)][1] or type(module).__name__


_C.scope.name_modules_by(_MODULE_CALL, _name_in)
