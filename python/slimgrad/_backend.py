"""Stands between Dynamo and the backend of each `torch.compile`. See Note [Scopes and torch.compile]."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ._compiling import scopes_traced_through
from ._names import modules_being_called
from ._native import _C
from ._scope import Scope, paused
from ._slim import CALL, ModuleCall, parts_enter_scopes, run_in

# A block has a few narrow places too, but stays whole, and so keeps its bits.
_FEWEST_PIECES_OF_A_MODEL = 3
_FEWEST_PIECES_OF_A_PART = 6


def _is_in_scope() -> bool:
    return torch._C._dispatch_tls_is_dispatch_key_included(_C.scope.INTERCEPT_KEY)


def _has_goal() -> bool:
    return any(entered.scope()._has_goal for entered in _C.scope.entered_on_this_thread())


def _is_under_hooks() -> bool:
    """As in a checkpoint, whose second run is outside the scope and must save what the first did."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def _tracer() -> Any:
    """None if Dynamo has already finished, as when a graph is compiled ahead of time."""
    from torch._dynamo.symbolic_convert import tls

    return getattr(tls, "current_tx", None)


def _recompile_on_change_of(method: Callable[..., object], owner: Any = None) -> None:
    """`owner` is Dynamo's source for the method's object. Without one, it is a function of this file."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource, CallFunctionNoArgsSource

    source = AttrSource(owner or _tracer().import_source(__name__), method.__name__)
    install_guard(CallFunctionNoArgsSource(source).make_guard(GuardBuilder.EQUALS_MATCH))


def _scopes_around_modules_in(graph: fx.GraphModule) -> list[Scope]:
    """For code that calls the parts of a slimmed model, where Dynamo goes straight to their `forward`."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    stacks = filter(None, (node.meta.get("nn_module_stack") for node in graph.graph.nodes))
    outermost = {next(iter(stack)).partition("@")[0] for stack in stacks}  # the modules' ids
    scopes = []
    for key, variable in list(_tracer().output.side_effects.id_to_variable.items()):
        if str(key) not in outermost or variable.source is None:
            continue
        if CALL not in vars(variable.value):  # but it may be slimmed later
            install_guard(variable.make_guard(functools.partial(GuardBuilder.NOT_PRESENT_IN_GENERIC_DICT, attr=CALL)))
        elif isinstance(call := vars(variable.value)[CALL], ModuleCall):
            _recompile_on_change_of(call.scope_keys, AttrSource(variable.source, CALL))
            scopes += [forward.scope for forward in call.around() if forward.scope is not None]
    return list(dict.fromkeys(scopes))


@functools.cache
def _show_first_calls_to_scopes() -> None:
    """PyTorch runs a graph's first call in a dispatch mode that lints custom operators. No scope records in a mode."""
    from torch._functorch._aot_autograd import runtime_wrappers

    if (first_call := getattr(runtime_wrappers, "_FirstInvocationContext", None)) is not None:
        mode_for = first_call.__call__
        first_call.__call__ = lambda self: contextlib.nullcontext() if _is_in_scope() else mode_for(self)


def _is_part_of_a_model() -> bool:
    return len({id(vars(m)["_modules"].get("_orig_mod", m)) for m in modules_being_called(sys._getframe())}) > 1


def compile_for_scopes(backend: Any, graph: fx.GraphModule, examples: Sequence[Any], is_inductor: bool) -> Any:
    """Dynamo itself never runs a graph in a scope that it compiled outside one, since the dispatch keys differ."""
    if _tracer() is None:
        return backend(graph, examples)
    of_models = scopes_traced_through()
    of_parts = _scopes_around_modules_in(graph) if parts_enter_scopes() else []
    traced = of_models + of_parts
    if not (traced or _is_in_scope()):
        return backend(graph, examples)
    from ._graph_pieces import compile_in_pieces  # it imports SymPy, which is slow

    _show_first_calls_to_scopes()
    _recompile_on_change_of(_has_goal)
    has_goal = _has_goal() or any(scope._has_goal for scope in traced)
    if has_goal:
        _recompile_on_change_of(_is_under_hooks)
    with paused():
        if has_goal and torch.is_grad_enabled() and not _is_under_hooks():
            fewest_pieces = _FEWEST_PIECES_OF_A_PART if _is_part_of_a_model() else _FEWEST_PIECES_OF_A_MODEL
            compiled = compile_in_pieces(graph, examples, backend, fewest_pieces, is_inductor)
        else:
            compiled = backend(graph, examples)
    if not traced:
        return compiled
    references = [weakref.ref(scope) for scope in traced]  # Dynamo keeps a graph for longer than its model lives
    count_of_models = len(of_models)

    def run_in_scopes(*inputs: Any) -> Any:
        entered = references if parts_enter_scopes() else references[:count_of_models]
        return run_in([reference() for reference in entered], compiled, *inputs)

    return run_in_scopes
