"""Finding the models of a script: the outermost modules that it calls in order to train."""

import contextlib
import itertools
import sys
import threading
from collections.abc import Iterator
from typing import Any, Protocol

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from .._names import modules_under
from .._scope import Scope


class Watcher(Protocol):
    def before_forward(self, model: nn.Module, inputs: object) -> contextlib.AbstractContextManager[object] | None:
        """Returns a scope that the call must run in, if there is one."""

    def after_failed_forward(self, error: Exception) -> None: ...


def _builds_graph(module: nn.Module, arguments: object) -> bool:
    """Image transforms are modules too, and a checkpoint calls its module again in backward."""
    if not torch.is_grad_enabled() or torch._C._current_graph_task_id() != -1:
        return False
    weights = (weight for _, each in modules_under(module) for weight in each._parameters.values())
    leaves = itertools.chain(weights, tree_leaves(arguments))
    return any(isinstance(leaf, torch.Tensor) and leaf.requires_grad for leaf in leaves)


def _evaluates(module: nn.Module) -> bool:
    is_in_backward = torch._C._current_graph_task_id() != -1
    has_weights = any(each._parameters for _, each in modules_under(module))
    return has_weights and not torch.is_grad_enabled() and not is_in_backward


@contextlib.contextmanager
def around_forwards(scope: Scope | None, watcher: Watcher | None = None, is_quiet: bool = False) -> Iterator[None]:
    """Runs each such call in `scope`, or in what `watcher` puts in its place. Says so if there was none.

    A scope with a limit or with tiles is also entered for calls that don't train, in evaluation.
    """
    plain_call = nn.Module.__call__
    thread = threading.local()
    has_found_model = False

    def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_found_model
        if torch.compiler.is_compiling() or vars(thread).get("inside"):
            return plain_call(module, *args, **kwargs)
        trains = _builds_graph(module, (args, kwargs))
        if not trains and (scope is None or not scope._holds_in_evaluation or not _evaluates(module)):
            return plain_call(module, *args, **kwargs)
        has_found_model |= trains
        if scope is not None and scope._has_limit and module not in scope._managed:
            scope.manage(module)
        watchers_scope = watcher.before_forward(module, (args, kwargs)) if watcher and trains else None
        try:
            thread.inside = True
            with watchers_scope or scope or contextlib.nullcontext():
                return plain_call(module, *args, **kwargs)
        except Exception as error:
            if watcher and trains:
                watcher.after_failed_forward(error)
            raise
        finally:
            thread.inside = False

    nn.Module.__call__ = call  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Module.__call__ = plain_call  # type: ignore[method-assign]
        error = sys.exc_info()[1]
        has_failed = error is not None and not (isinstance(error, SystemExit) and not error.code)
        if not (has_found_model or has_failed or is_quiet):
            print("slimgrad: the script trained no torch.nn.Module in this process.", file=sys.stderr)
