"""The memory formats in which the pieces of a graph hand tensors on.

No guard stands between two pieces, so each is made to return what the next was compiled for. That is the format that
the program would have seen, with one exception. On the CPU, Inductor convolves in channels-last, and would convert
every image twice at every cut. So images stay channels-last where the pieces that read them can't tell.
"""

import re
from collections import defaultdict

import torch
import torch._inductor.config
from torch import fx

from ._graph_cuts import name_of, value_of

Layouts = dict[str, torch.memory_format]  # by the name of a node

_SEES_STRIDES = re.compile(r"view|stride|storage|is_contiguous|dim_order|resize|set_$")
_COPIES_DEPENDING_ON_STRIDES = re.compile(r"reshape|flatten|ravel|contiguous")


def _layout_of(value: object) -> torch.memory_format | None:
    if not isinstance(value, torch.Tensor) or value.layout != torch.strided:
        return None
    formats = torch.contiguous_format, torch.channels_last
    is_in = torch._prims_common.is_contiguous_for_memory_format_or_false  # which decides nothing about dynamic sizes
    return next((each for each in formats if is_in(value, memory_format=each)), None)


def _takes_any_strides(node: fx.Node) -> bool:
    module = getattr(node.target, "__module__", None) or ""
    is_pytorchs = module in (
        "torch",
        "torch._C",
        "torch._C._nn",
        "torch.functional",
        "torch.nn.functional",
        "_operator",
    )
    if not (is_pytorchs or node.op == "call_method") or _SEES_STRIDES.search(name_of(node)):
        return False
    return not _COPIES_DEPENDING_ON_STRIDES.search(name_of(node)) or getattr(value_of(node), "_version", 0) == 0


def inductor_options_for(piece: fx.Graph) -> dict[str, bool]:
    """Inductor keeps to channels-last only in a graph with a forward convolution, which a backward graph lacks.

    It would convert the images that such a piece saves, and take oneDNN's slower kernels for their gradients.
    """
    results = [value_of(node) for node in piece.nodes if name_of(node) == "conv2d"]
    is_channels_last = results and all(result.is_cpu for result in results) and torch.backends.mkldnn.enabled
    return {"force_layout_optimization": True} if is_channels_last else {}


def choose_layouts(piece_of: dict[fx.Node, int], is_inductor: bool) -> Layouts:
    """For the tensors that leave a piece, unless their strides are of no named format."""
    readers = {node: {piece_of.get(user) for user in node.users} - {piece} for node, piece in piece_of.items()}
    layouts = {node.name: layout for node in piece_of if readers[node] and (layout := _layout_of(value_of(node)))}
    if not is_inductor or not torch._inductor.config.layout_optimization:
        return layouts

    pieces = defaultdict(list)
    for node, piece in piece_of.items():
        pieces[piece].append(node)

    def is_indifferent(node: fx.Node) -> bool:
        is_left_as_it_comes = (
            readers[node] and node.name not in layouts and not isinstance(value_of(node), torch.SymInt)
        )
        return _takes_any_strides(node) and not is_left_as_it_comes

    convolving = {piece for node, piece in piece_of.items() if name_of(node) == "conv2d"}
    indifferent = {piece for piece, nodes in pieces.items() if all(map(is_indifferent, nodes))}
    for node, piece in piece_of.items():
        is_image = node.name in layouts and value_of(node).dim() == 4 and value_of(node).is_cpu
        if is_image and piece in convolving and readers[node] <= indifferent:
            layouts[node.name] = torch.channels_last
    return layouts
