"""Rebuilding a batch around new tensors. PyTorch's pytrees don't look inside dataclasses or most subclasses."""

import contextlib
import copy
import dataclasses
from collections import UserDict, UserList, deque
from collections.abc import Callable, Mapping, MutableMapping
from types import SimpleNamespace
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence
from torch.utils import _pytree as pytree


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], data: Any) -> Any:
    """`data` with `function(tensor)` in place of each tensor inside it.

    Containers keep their types and are never changed. One in which nothing is replaced comes back itself.
    """
    if isinstance(data, torch.Tensor):
        return function(data)
    if isinstance(data, PackedSequence):
        return map_packed(function, data)
    return map_children(lambda child: map_tensors(function, child), data)


def map_arguments(function: Callable[[torch.Tensor], torch.Tensor], args: Any, kwargs: Any) -> tuple[Any, Any]:
    """`map_tensors` of each argument. `torch.compile` traces this, but can't compare two tuples with `is`."""
    return [map_tensors(function, x) for x in args], {name: map_tensors(function, x) for name, x in kwargs.items()}


def map_packed(function: Callable[[torch.Tensor], torch.Tensor], packed: PackedSequence) -> PackedSequence:
    """The indices follow the data, and the batch sizes must stay on the CPU."""
    data = function(packed.data)
    if data is packed.data:
        return packed
    indices = (None if index is None else index.to(data.device) for index in packed[2:])
    return type(packed)(data, packed.batch_sizes, *indices)


def map_children(function: Callable[[Any], Any], data: Any) -> Any:
    """Applies `function` one level down. Anything but a container comes back as it is."""
    if isinstance(data, Mapping):
        return _map_values(function, data)
    if isinstance(data, (tuple, list, UserList, deque, set, frozenset)):
        return _map_items(function, data)
    if isinstance(data, SimpleNamespace):
        return _map_attributes(function, data, list(vars(data)))
    if dataclasses.is_dataclass(data) and not isinstance(data, type):
        names = [field.name for field in dataclasses.fields(data) if hasattr(data, field.name)]
        return _map_attributes(function, data, names)
    if type(data) in pytree.SUPPORTED_NODES:
        children, structure = pytree.tree_flatten(data, is_leaf=lambda node: node is not data)
        mapped = [function(child) for child in children]
        return data if _all_same(children, mapped) else pytree.tree_unflatten(mapped, structure)
    return data


def is_dictionary(data: Any) -> bool:
    return isinstance(data, (dict, UserDict))


def _all_same(old: Any, new: Any) -> bool:
    return all(a is b for a, b in zip(old, new, strict=True))


def _map_values(function: Callable[[Any], Any], data: Mapping[Any, Any]) -> Any:
    old = dict(data.items())
    new = {key: function(value) for key, value in old.items()}
    if _all_same(old.values(), new.values()):
        return data
    if not is_dictionary(data):
        return _rebuild_mapping(data, old, new)
    result = copy.copy(data)
    assert isinstance(result, MutableMapping)
    for key, value in new.items():
        result[key] = value
    return result


def _rebuild_mapping(data: Mapping[Any, Any], old: dict[Any, Any], new: dict[Any, Any]) -> Any:
    """A mapping's constructor may take anything, so this first tries a copy whose attributes hold the new values."""
    replacements = {id(old[key]): new[key] for key in old}

    def substitute(value: Any) -> Any:
        if id(value) in replacements:
            return replacements[id(value)]
        return map_children(substitute, value) if isinstance(value, (dict, list, tuple)) else value

    if hasattr(data, "__dict__"):
        result = object.__new__(type(data))
        vars(result).update({name: substitute(value) for name, value in vars(data).items()})
        with contextlib.suppress(AttributeError):  # a part of it may be in slots
            if all(result[key] is replacements[id(old[key])] for key in old):
                return result
    return type(data)(new)  # type: ignore[call-arg]


def _map_items(function: Callable[[Any], Any], data: Any) -> Any:
    items = [function(item) for item in data]
    if _all_same(data, items):
        return data
    if isinstance(data, (list, UserList, deque)):
        result = copy.copy(data)
        result.clear()
        result.extend(items)
        return result
    if isinstance(data, tuple) and not hasattr(data, "n_fields"):  # a structseq, such as `torch.max` returns, has that
        rebuilt = tuple.__new__(type(data), items)  # a subclass's constructor may take anything
        if hasattr(data, "__dict__"):
            replacements = {id(old): new for old, new in zip(data, items, strict=True)}
            vars(rebuilt).update({name: replacements.get(id(value), value) for name, value in vars(data).items()})
        return rebuilt
    return type(data)(items)


def _map_attributes(function: Callable[[Any], Any], data: Any, names: list[str]) -> Any:
    old = [getattr(data, name) for name in names]
    new = [function(value) for value in old]
    if _all_same(old, new):
        return data
    result = copy.copy(data)
    for name, value in zip(names, new, strict=True):
        object.__setattr__(result, name, value)  # a frozen dataclass refuses `setattr`
    return result
