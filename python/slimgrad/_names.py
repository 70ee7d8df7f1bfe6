"""Which module is running, and the name by which `explain` and `BudgetError` refer to it."""

import weakref
from collections.abc import Iterator
from types import FrameType

from torch import nn

from ._native import _C

_MODULE_CALL = nn.Module._wrapped_call_impl.__code__

# By id, since a module may define equality. An entry goes when its module does. A name that begins with a dot follows
# that of whichever module makes the call.
_names: dict[int, tuple["weakref.ref[nn.Module]", str]] = {}
# Those that stand alone. The extension looks here for every operator, and calls `_name_in` only if it finds none.
_whole_names: dict[int, str] = {}


def _forget(key: int) -> None:
    _names.pop(key, None)
    _whole_names.pop(key, None)


def modules_under(root: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Like `named_modules`, which fails on a module that can't be hashed or that is still being unpickled."""
    seen, stack = set(), [(prefix, root)]
    while stack:
        name, module = stack.pop()
        if module is not None and id(module) not in seen:
            seen.add(id(module))
            yield name, module
            children = list(vars(module).get("_modules", {}).items())
            stack += [(f"{name}.{key}" if name else key, child) for key, child in reversed(children)]


def name_modules(root: nn.Module, prefix: str = "") -> None:
    """Names the modules under `root` as its `named_modules` does."""
    for name, module in modules_under(root, prefix):
        key = id(module)
        if prefix.startswith(".") and module is not root:
            name = name[name.rindex(".") :]
        _names[key] = weakref.ref(module, lambda _, key=key: _forget(key)), name  # type: ignore[misc]
        if name[:1] in ("", "."):
            _whole_names.pop(key, None)
        else:
            _whole_names[key] = name


def name_new_child(parent: nn.Module, name: str, child: nn.Module) -> None:
    """Names a module that is added to a model whose modules have been named."""
    if id(parent) in _names and id(child) not in _names:
        outer = _names[id(parent)][1]
        name_modules(child, f".{name}" if outer.startswith(".") else f"{outer}.{name}".lstrip("."))


def _call_frame(frame: FrameType | None) -> FrameType | None:
    """The innermost one that calls a module. It holds nothing but the call's arguments, so it is safe to read."""
    while frame is not None and frame.f_code is not _MODULE_CALL:
        frame = frame.f_back
    return frame


def module_being_called(frame: FrameType | None) -> nn.Module | None:
    frame = _call_frame(frame)
    return None if frame is None else frame.f_locals["self"]


def modules_being_called(frame: FrameType | None) -> Iterator[nn.Module]:
    """The innermost comes first."""
    while (frame := _call_frame(frame)) is not None:
        yield frame.f_locals["self"]
        frame = frame.f_back


def _path_in(frame: FrameType) -> str:
    """The place in its model of the module that `frame` calls."""
    module = frame.f_locals["self"]
    known = _names.get(id(module))
    if known is not None and not known[1].startswith("."):
        return known[1]
    outer = _call_frame(frame.f_back)
    if outer is None:
        name_modules(module)
        return ""
    place = _path_in(outer)
    if id(module) not in _names:  # in no model, and maybe shared
        name_modules(module, f".{type(module).__name__}")
    name = _names[id(module)][1]
    return (place + name).lstrip(".") if name.startswith(".") else name


def _name_in(frame: FrameType) -> str:
    return _path_in(frame) or type(frame.f_locals["self"]).__name__


_C.scope.name_modules_by(_MODULE_CALL, _whole_names, _name_in)
