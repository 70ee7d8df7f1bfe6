"""What Dynamo sees of slimgrad's Python code.

Note [Scopes and torch.compile]
To a scope, a compiled graph is one operator, which it keeps or recomputes as a whole. So under a budget, a large graph
is cut (`_graph_cuts.py`) and compiled in pieces (`_graph_pieces.py`) before its backend sees it (`_backend.py`).
Where it can, a scope is entered by ordinary Python, and Dynamo begins inside it. Where Dynamo traces through the call
of a slimmed model, the scope is noted, and entered around the graph whenever that runs. An export ignores the note.
"""

import types
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

from torch import nn
from torch._C._dynamo import eval_frame
from torch._guards import TracingContext

if TYPE_CHECKING:
    from ._scope import Scope

_Function = TypeVar("_Function", bound=Callable[..., Any])

# Dynamo takes a string for a constant, and compiles again if it finds another in its place.
scopes_by_key: "weakref.WeakValueDictionary[str, Scope]" = weakref.WeakValueDictionary()


def note_traced_scope(key: str) -> bool:
    """Dynamo calls this while it traces, instead of tracing it."""
    if (context := TracingContext.try_get()) is not None:
        vars(context).setdefault("slimgrad_scopes", []).append(key)
    return True


note_traced_scope._dynamo_marked_constant = True  # type: ignore[attr-defined]  # the decorator would import Dynamo


def scopes_traced_through() -> "list[Scope]":
    """For the graph that is being compiled."""
    return [scopes_by_key[key] for key in getattr(TracingContext.try_get(), "slimgrad_scopes", ())]


def traced_forward(model: nn.Module, replaced: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
    """What the compiler traces in the place of a slimmed model's `forward`."""
    if replaced is not None:
        return replaced(*args, **kwargs)
    forward = type(model).forward
    if isinstance(forward, types.FunctionType):  # PyTorch 2.11 can't trace its `__get__`
        return forward(model, *args, **kwargs)
    return forward.__get__(model)(*args, **kwargs)


def starts_no_graph(function: _Function) -> _Function:
    """Dynamo still traces through `function`, and compiles what it calls, but never begins a graph with it.

    Every module's call passes through the same few functions of slimgrad's. Dynamo would compile each of them once
    for every module, and give up at its limit on recompiling.
    """
    return _skip(function, in_callees=eval_frame._FrameAction.DEFAULT)


def runs_eagerly(function: _Function) -> _Function:
    """Like `starts_no_graph`, for all that `function` calls as well."""
    return _skip(function, in_callees=eval_frame._FrameAction.SKIP)


def _skip(function: _Function, in_callees: Any) -> _Function:
    strategy = eval_frame._FrameExecStrategy(eval_frame._FrameAction.SKIP, in_callees)
    eval_frame.set_code_exec_strategy(function.__code__, strategy)
    return function


@starts_no_graph
def is_between_graphs() -> bool:
    """Whether this is Python code that a compiled function runs, as at a graph break."""
    return eval_frame.get_eval_frame_callback() is not None


@runs_eagerly
def as_start_of_graph(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo begins no graph with PyTorch's own code, such as `Sequential.forward`, unless it is wrapped."""
    from torch._dynamo import external_utils, trace_rules

    is_skipped = isinstance(forward, types.MethodType) and trace_rules.check(forward)
    return external_utils.wrap_inline(forward) if is_skipped else forward
