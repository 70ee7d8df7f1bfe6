"""Compiles a graph in pieces, each of which a scope can recompute. See Note [Scopes and torch.compile]."""

import contextlib
import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext, tracing
from torch.fx.passes.split_module import split_module

from ._graph_cuts import assign_to_pieces, is_float_argument, value_of
from ._graph_layouts import Layouts, choose_layouts, inductor_options_for
from ._graph_saves import options_to_save_results

_NAME = "slimgrad_name"  # of a node in the whole graph, among the metadata that its copies inherit
Backend = Callable[..., Callable[..., Any]]  # takes a graph and its examples


def _repeat_floats(graph: fx.Graph, piece_of: dict[fx.Node, int]) -> None:
    for node in filter(is_float_argument, reversed(list(piece_of))):
        for user in [user for user in node.users if piece_of.get(user, piece_of[node]) != piece_of[node]]:
            with graph.inserting_before(user):
                repeated = graph.node_copy(node)
            piece_of[repeated] = piece_of[user]
            user.replace_input_with(node, repeated)


def _floats_in(graph: fx.Graph) -> set[str]:
    values = map(value_of, filter(is_float_argument, graph.nodes))
    return {str(symbol) for value in values for symbol in value.node.expr.free_symbols}


@contextlib.contextmanager
def _ignoring_floats(names: set[str]) -> Iterator[None]:
    """The backend would make a constant of each float that a piece doesn't use, and compile again when it changes."""
    names = names - TensorifyState.force_specializations
    TensorifyState.force_specializations |= names  # it skips those that it takes for constants already
    try:
        yield
    finally:
        TensorifyState.force_specializations -= names


def _example_of(node: fx.Node, layout: torch.memory_format | None) -> Any:
    """Dynamo's own examples belong to another fake mode than the backend's."""
    value = value_of(node)
    if not isinstance(value, torch.Tensor):
        return value
    with TracingContext.get().fake_mode:  # type: ignore[union-attr]
        example = torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device=value.device)
        if layout is not None:
            example = example.contiguous(memory_format=layout)
    return example.requires_grad_(value.requires_grad)


def _lay_out(graph: fx.Graph, result: fx.Node, layout: torch.memory_format | None) -> fx.Node:
    if layout is None:
        return result
    laid_out = graph.call_method("contiguous", (result,), {"memory_format": layout})
    laid_out.meta = {"example_value": value_of(result)}
    return laid_out


def _compile_piece(
    piece: fx.GraphModule, examples: list[Any], layouts: Layouts, backend: Backend
) -> Callable[..., Any]:
    output = piece.graph.output_node()
    is_single = isinstance(output.args[0], fx.Node)
    with piece.graph.inserting_before(output):
        results: Any = output.args if is_single else output.args[0] or ()
        output.args = (tuple(_lay_out(piece.graph, result, layouts.get(result.meta[_NAME])) for result in results),)
    piece.recompile()
    # A backward is compiled when it first runs, from what its forward has left in the context.
    shared = TracingContext.get()
    context = copy.copy(shared)
    context.ddp_optimizer_ctx = None
    with tracing(context):
        compiled = backend(piece, examples)
    shared.fw_metadata = context.fw_metadata  # DDP's own splitter reads it

    def run_piece(*inputs: Any) -> Any:
        results = compiled(*inputs)
        return results[0] if is_single else results

    return run_piece


def compile_in_pieces(
    whole: fx.GraphModule, examples: Sequence[Any], backend: Backend, fewest_pieces: int, is_inductor: bool
) -> Callable[..., Any]:
    """A graph that would have fewer than `fewest_pieces` is compiled whole."""
    piece_of = assign_to_pieces(whole.graph)
    if len(set(piece_of.values())) < fewest_pieces:
        return backend(whole, examples)
    _repeat_floats(whole.graph, piece_of)
    floats = _floats_in(whole.graph)
    layouts = choose_layouts(piece_of, is_inductor)
    for node in whole.graph.nodes:
        node.meta[_NAME] = node.name
    caller = split_module(whole, whole, piece_of.__getitem__, keep_original_order=True)
    inputs = caller.graph.find_nodes(op="placeholder")
    given = dict(zip(inputs, examples, strict=True))
    given |= {node: getattr(caller, node.target) for node in caller.graph.find_nodes(op="get_attr")}
    originals = dict(zip(inputs, whole.graph.find_nodes(op="placeholder"), strict=True))
    for call in [node for node in caller.graph.nodes if node.op == "call_module"]:
        piece: fx.GraphModule = getattr(caller, call.target)
        piece.meta.update(whole.meta)
        for name in ("_param_name_to_source", "_source_to_user_stacks", "compile_subgraph_reason"):
            if hasattr(whole, name):
                setattr(piece, name, getattr(whole, name))
        piece_examples = []
        for argument, node in zip(call.args, piece.graph.find_nodes(op="placeholder"), strict=True):
            node._dynamo_source = getattr(originals.get(argument), "_dynamo_source", None)
            is_given = argument in given
            piece_examples.append(given[argument] if is_given else _example_of(node, layouts.get(node.meta[_NAME])))
        options = inductor_options_for(piece.graph) | options_to_save_results() if is_inductor else {}
        with _ignoring_floats(floats - _floats_in(piece.graph)):
            compiled = _compile_piece(piece, piece_examples, layouts, functools.partial(backend, **options))
        with caller.graph.inserting_before(call):
            call.replace_all_uses_with(caller.graph.call_function(compiled, call.args))
        caller.graph.erase_node(call)
    caller.recompile()
    return caller.forward
