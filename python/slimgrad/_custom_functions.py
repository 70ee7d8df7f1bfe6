"""Whether the forward of a custom autograd function may run a second time.

The library has seen by then that the first run wrote no older tensor, and can repeat its random draws. Python's own
state can't be undone, so this reads the code: it may store only to `ctx` and to its own variables, and may reach
nothing that could keep state. What isn't recognised is refused, and the function's results are then kept.
"""

import builtins
import dis
import enum
import functools
import itertools
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

import torch

_IMMUTABLE = (int, float, complex, str, bytes, type(None), enum.Enum, range, torch.dtype, torch.device, torch.layout)
# Whose functions compute, and leave the process as it is. The names below are their exceptions.
_LIBRARIES = frozenset(("torch", "numpy", "triton", "math", "operator", "_operator", "ctypes", "itertools", "einops"))
_STATEFUL_NAMES = frozenset((
    "random", "seed", "manual_seed", "set_state", "set_rng_state", "save", "savez", "savetxt", "tofile", "dump", "load",
    "loadtxt", "fromfile", "memmap", "backward", "grad", "distributed", "cdll", "pythonapi", "CDLL", "compile",
    "register_hook",
))  # fmt: skip
_BUILTINS = frozenset((
    "abs", "all", "any", "bool", "dict", "divmod", "enumerate", "float", "getattr", "hasattr", "int", "isinstance",
    "len", "list", "map", "max", "min", "pow", "range", "repr", "reversed", "round", "set", "slice", "sorted", "str",
    "sum", "tuple", "type", "zip",
))  # fmt: skip
_FORBIDDEN_STEPS = ("STORE_GLOBAL", "DELETE_GLOBAL", "DELETE_ATTR", "IMPORT_NAME", "STORE_NAME", "LOAD_BUILD_CLASS")


class _Summary(NamedTuple):
    stores_elsewhere: bool
    globals_read: frozenset[str]
    names: frozenset[str]  # of attributes, and every string, which `getattr` could use


def _with_inner(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner(constant)


@functools.lru_cache(maxsize=1024)
def _summarise(code: CodeType, takes_context: bool) -> _Summary:
    stores_elsewhere, globals_read, names = False, set(), set()
    context = code.co_varnames[0] if takes_context and code.co_argcount else None
    for part in _with_inner(code):
        names |= {*part.co_names, *(constant for constant in part.co_consts if isinstance(constant, str))}
        for before, step in itertools.pairwise(s for s in dis.get_instructions(part) if s.opname != "EXTENDED_ARG"):
            if step.opname == "STORE_ATTR":  # Python 3.13 loads two variables in one step
                target = before.argval[-1] if isinstance(before.argval, tuple) else before.argval
                stores_elsewhere |= not before.opname.startswith(("LOAD_FAST", "LOAD_DEREF")) or target != context
            stores_elsewhere |= step.opname in _FORBIDDEN_STEPS
            stores_elsewhere |= step.opname in ("STORE_DEREF", "DELETE_DEREF") and step.argval in code.co_freevars
        globals_read |= {step.argval for step in dis.get_instructions(part) if step.opname == "LOAD_GLOBAL"}
    return _Summary(stores_elsewhere, frozenset(globals_read), frozenset(names))


def _is_immutable(value: object) -> bool:
    return all(map(_is_immutable, value)) if isinstance(value, tuple | frozenset) else isinstance(value, _IMMUTABLE)


class _Inspection:
    """Follows a function to all that it can reach."""

    def __init__(self) -> None:
        self.names: set[str] = set()
        self._seen: set[int] = set()
        self._namespaces: dict[int, ModuleType | type] = {}  # the program's own modules and classes

    def are_namespaces_stateless(self) -> bool:
        """Any function may be handed any of them, so every name that was met is looked up in each."""
        checked: set[tuple[int, str]] = set()
        while pending := set(itertools.product(self._namespaces, self.names)) - checked:
            checked |= pending
            if not all(self._is_stateless(getattr(self._namespaces[key], name, None)) for key, name in pending):
                return False
        return True

    def is_pure(self, function: object, takes_context: bool = False) -> bool:
        if not isinstance(function, FunctionType):
            return False
        is_pytorchs = function.__globals__.get("__name__", "").startswith("torch.")  # `wraps` changes `__module__`
        if is_pytorchs and hasattr(function, "__wrapped__"):  # as `custom_fwd` makes
            return self.is_pure(function.__wrapped__, takes_context)
        if id(function) in self._seen:
            return True
        self._seen.add(id(function))
        summary = _summarise(function.__code__, takes_context)
        self.names |= summary.names
        if summary.stores_elsewhere or any(n in _STATEFUL_NAMES or n.startswith("set_default") for n in summary.names):
            return False
        scope = function.__globals__
        if not all(name in scope or name in _BUILTINS or _is_exception(name) for name in summary.globals_read):
            return False
        reached = [scope[name] for name in summary.globals_read if name in scope]
        reached += [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        reached += [cell.cell_contents for cell in function.__closure__ or ()]
        # A decorator's wrapper passes `ctx` on to the function that it wraps.
        inner = getattr(function, "__wrapped__", None)
        return all(
            self.is_pure(value, takes_context) if value is inner is not None else self._is_stateless(value)
            for value in reached
        )

    def _is_stateless(self, value: object) -> bool:
        if _is_immutable(value):
            return True
        if isinstance(value, torch.Tensor) or (hasattr(type(value), "__setitem__") and not isinstance(value, type)):
            return False  # a buffer, an array or a container, which the code could write or the program change
        if _package_of(value) in _LIBRARIES:
            is_code = isinstance(value, ModuleType | FunctionType | BuiltinFunctionType | type)
            path = f"{getattr(value, '__module__', '')}.{getattr(value, '__name__', '')}".split(".")
            owner = getattr(value, "__self__", None)  # of a bound method, such as `numpy.random.rand`
            if not _STATEFUL_NAMES.isdisjoint(path) or not isinstance(owner, ModuleType | type | None):
                return False
            return is_code or (callable(value) and not isinstance(value, torch.nn.Module))
        if isinstance(value, ModuleType | type):  # the program's own: only what the code may take from it matters
            self._namespaces[id(value)] = value
            return True
        return self.is_pure(value)


def _package_of(value: object) -> str:
    name = value.__name__ if isinstance(value, ModuleType) else getattr(value, "__module__", None)
    return (name if isinstance(name, str) else type(value).__module__).partition(".")[0]


def _is_exception(name: str) -> bool:
    found = getattr(builtins, name, None)
    return isinstance(found, type) and issubclass(found, Exception)


def only_read_by_graph(function: Any, arguments: tuple[object, ...]) -> list[object]:
    """The compiler knows which inputs a graph writes, so the others need no checksums."""
    facts = function.metadata.input_info
    if len(facts) != len(arguments) or function.maybe_subclass_metadata is not None:
        return []
    return [argument for argument, fact in zip(arguments, facts, strict=True) if not fact.mutates_data]


def may_run_twice(function: Any, arguments: tuple[object, ...]) -> bool:
    """`function` is a subclass of `torch.autograd.Function` that has just been applied to `arguments`."""
    tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
    if not all(_is_immutable(argument) for argument in arguments if not isinstance(argument, torch.Tensor)):
        return False
    if hasattr(function, "_aot_id"):  # a compiled graph, from which the compiler has taken every side effect
        return not function.metadata.tokens
    inspection = _Inspection()
    has_setup = function.setup_context is not torch.autograd.Function.setup_context
    try:
        if not inspection.is_pure(function.forward, takes_context=not has_setup):
            return False
        if has_setup and not inspection.is_pure(function.setup_context, takes_context=True):
            return False
        if not inspection.are_namespaces_stateless():
            return False
    except ValueError:  # a closure's variable that has been deleted
        return False
    # The second run gets plain tensors, with no attributes.
    return all(type(t) in (torch.Tensor, torch.nn.Parameter) and inspection.names.isdisjoint(vars(t)) for t in tensors)
