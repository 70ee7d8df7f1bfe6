"""Checks of arguments that several public functions share."""

import operator
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn

_Layer = TypeVar("_Layer")


def check_module(call: str, value: object) -> None:
    if not isinstance(value, nn.Module):
        raise TypeError(f"slimgrad.{call}: got a {type(value).__name__}. Pass a torch.nn.Module.")


def check_flags(call: str, **flags: object) -> None:
    for name, value in flags.items():
        if isinstance(value, str):  # "false" would turn it on
            raise TypeError(f"slimgrad.{call}: {name}={value!r} is a string. Pass True or False.")


def check_integer(call: str, name: str, value: Any) -> None:
    if isinstance(value, bool) or not hasattr(value, "__index__") or abs(operator.index(value)) >= 2**63:
        raise TypeError(f"slimgrad.{call}: {name} is {value!r}. Pass a whole number that fits in 64 bits.")


def checked_layers(call: str, layers: Iterable[_Layer]) -> tuple[_Layer, ...]:
    found: tuple[Any, ...] = tuple(layers) if isinstance(layers, Iterable) else (None,)
    if not all(map(callable, found)):
        raise TypeError(f"slimgrad.{call}: layers is {layers!r}. Pass a list of modules or functions.")
    return found
