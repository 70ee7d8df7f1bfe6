"""Where to cut a graph that Dynamo has captured: at places where few bytes pass, with many made on either side.

The cuts depend on the graph alone, so a model's results are the same under every budget. Cut `i` lies before node `i`.
"""

import itertools
import re
from collections.abc import Iterator
from typing import Any

import torch
from torch import fx
from torch._subclasses import FakeTensor
from torch.amp.autocast_mode import _enter_autocast, _exit_autocast
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._pytree import tree_leaves

_LEAST_GAIN = 3  # each side of a cut makes at least this many times the bytes that pass it
_MOST_PIECES = 256
# Calls that change the thread's state. A piece is traced and replayed alone, so it must leave that state as it was.
_OPENS = re.compile(r"enter|increment|push|_disable$")
_CLOSES = re.compile(r"exit|decrement|pop|_enable$")
_SETS = re.compile(r"set_|sdpa_kernel")


def value_of(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def name_of(node: fx.Node) -> str:
    return node.target if isinstance(node.target, str) else getattr(node.target, "__name__", "")


def _tensors_of(node: fx.Node) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(value_of(node)) if isinstance(leaf, torch.Tensor)]


def _storage_of(tensor: torch.Tensor) -> object:
    has_one = tensor.layout == torch.strided and torch._C._has_storage(tensor)
    return StorageWeakRef(tensor.untyped_storage()) if has_one else id(tensor)


def _storages_of(*nodes: fx.Node) -> set[object]:
    return {_storage_of(tensor) for node in nodes for tensor in _tensors_of(node)}


def _bytes_of(tensor: torch.Tensor) -> int:
    count = tensor.numel()
    return tensor.element_size() * int(count.node.hint or 0 if isinstance(count, torch.SymInt) else count)


def _written_by(node: fx.Node) -> set[object]:
    """Of the inputs that anything writes, those that this node returns, or all if it returns nothing."""
    written = [tensor for each in node.all_input_nodes for tensor in _tensors_of(each) if tensor._version > 0]
    results = _tensors_of(node)
    is_silent = value_of(node) is None
    return {_storage_of(tensor) for tensor in written if is_silent or any(tensor is result for result in results)}


def _bytes_made_by(node: fx.Node) -> int:
    """The compiler turns a write in place into a new tensor."""
    old = _storages_of(*node.all_input_nodes) - _written_by(node)
    return sum(_bytes_of(tensor) for tensor in _tensors_of(node) if _storage_of(tensor) not in old)


def is_float_argument(node: fx.Node) -> bool:
    """A float that Dynamo lets vary arrives in a tensor. Each piece that needs the number takes it out again."""
    value = value_of(node)
    if not isinstance(value, torch.SymFloat) or free_unbacked_symbols(value):
        return False
    return all(
        isinstance(value_of(each), torch.SymInt) or each.op == "placeholder" or is_float_argument(each)
        for each in node.all_input_nodes
    )


def _can_be_an_input(node: fx.Node) -> bool:
    value = value_of(node)
    if isinstance(value, FakeTensor):
        is_ordinary = value.layout == torch.strided and not free_unbacked_symbols(value)
        return is_ordinary and str(value.storage_offset()) == "0"
    if isinstance(value, torch.SymInt):
        return not free_unbacked_symbols(value)
    return is_float_argument(node) or node.target is _enter_autocast  # each piece repeats these


def _cuts_in_changed_state(nodes: list[fx.Node]) -> Iterator[int]:
    def is_about_state(node: fx.Node) -> bool:
        is_autocast = node.target in (_enter_autocast, _exit_autocast)
        return node.op == "call_function" and not is_autocast and not _storages_of(node, *node.all_input_nodes)

    def setting(node: fx.Node) -> str:
        return repr(fx.map_arg(node.args, lambda argument: argument.args))

    calls = {node: name_of(node) for node in nodes if is_about_state(node)}
    restored = {name: setting(node) for node, name in calls.items() if _SETS.search(name)}
    depth, current = 0, dict(restored)
    for i, node in enumerate(nodes):
        if depth > 0 or current != restored:
            yield i
        name = calls.get(node, "")
        if name in restored:
            current[name] = setting(node)
        else:
            depth += bool(_OPENS.search(name)) - bool(_CLOSES.search(name))


def _modules_around(before: fx.Node, after: fx.Node) -> int:
    return len(before.meta.get("nn_module_stack", {}).keys() & after.meta.get("nn_module_stack", {}).keys())


class _Cutter:
    def __init__(self, nodes: list[fx.Node]) -> None:
        self._nodes = nodes
        self._made_before = [0, *itertools.accumulate(map(_bytes_made_by, nodes))]
        self._forbidden = set(_cuts_in_changed_state(nodes))
        self._lifetimes: list[tuple[int, int, int]] = []  # of a tensor: its node, its last reader and its bytes
        position = {node: i for i, node in enumerate(nodes)}
        last_write = {storage: i for i, node in enumerate(nodes) for storage in _written_by(node)}
        given = _storages_of(*(each for node in nodes for each in node.all_input_nodes if each not in position))
        for i, node in enumerate(nodes):
            last_read = max((position.get(user, i) for user in node.users), default=i)
            storages = _storages_of(node)
            if not _can_be_an_input(node):
                self._forbidden.update(range(i + 1, last_read + 1))
            # Views of one tensor would be strangers to a later piece, which therefore mustn't write to them.
            self._forbidden.update(range(i + 1, max((last_write.get(each, i) for each in storages), default=i) + 1))
            if storages - given and last_read > i:
                self._lifetimes.append((i, last_read, sum(map(_bytes_of, _tensors_of(node)))))

    def cuts_between(self, start: int, end: int) -> list[int]:
        cut = self._narrowest_between(start, end)
        if cut is None:
            return [cut for cut in range(start + 1, end) if self._follows_large_result(cut, start, end)]
        return [*self.cuts_between(start, cut), cut, *self.cuts_between(cut, end)]

    def _follows_large_result(self, cut: int, start: int, end: int) -> bool:
        """As logits that are returned beside their loss. In one piece with it, they would get a gradient of zeros."""
        node = self._nodes[cut - 1]
        is_returned_and_read = len(node.users) > 1 and any(user.op == "output" for user in node.users)
        size = sum(_bytes_of(tensor) for tensor in _tensors_of(node) if tensor.requires_grad)
        is_large = _LEAST_GAIN * size > self._made_before[end] - self._made_before[start]
        return is_returned_and_read and is_large and cut not in self._forbidden

    def _narrowest_between(self, start: int, end: int) -> int | None:
        changes = [0] * (end - start + 1)
        for made, last_read, size in self._lifetimes:
            if start <= last_read < end:  # a tensor that is read later passes the cut at `end` anyway
                changes[max(made + 1 - start, 0)] += size
                changes[last_read + 1 - start] -= size
        candidates, made_before = [], self._made_before
        for cut, width in zip(range(start, end), itertools.accumulate(changes), strict=False):
            smaller_side = min(made_before[cut] - made_before[start], made_before[end] - made_before[cut])
            is_worth_it = smaller_side >= max(_LEAST_GAIN * width, made_before[-1] / _MOST_PIECES, 1)
            if is_worth_it and cut not in self._forbidden:
                candidates.append((width, _modules_around(*self._nodes[cut - 1 : cut + 1]), -smaller_side, cut))
        return min(candidates)[-1] if candidates else None


def assign_to_pieces(graph: fx.Graph) -> dict[fx.Node, int]:
    """Numbers the pieces from 0, in the graph's order."""
    nodes = [node for node in graph.nodes if node.op.startswith("call_")]
    cuts = set(_Cutter(nodes).cuts_between(0, len(nodes)))
    return dict(zip(nodes, itertools.accumulate(int(i in cuts) for i in range(len(nodes))), strict=True))
