"""What `slim` does under `torch.compile` and `torch.export`: nothing, since a compiled graph chooses what it saves."""

import types
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn
from torch._C._dynamo import eval_frame

_Function = TypeVar("_Function", bound=Callable[..., Any])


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
