"""Operations that gather an iteration's results. None of them keeps an autograd graph."""

import math
from collections.abc import Mapping
from typing import Any

import torch

from ._containers import map_tensors
from ._pipes import Accumulator

__all__ = ["List", "Mean", "Sum"]


class List(Accumulator):
    """Gathers its inputs in a list."""

    data: list[Any]

    def __init__(self) -> None:
        self.reset()

    def forward(self, data: Any) -> None:
        self.data.append(map_tensors(lambda tensor: tensor.detach(), data))

    def calculate(self) -> list[Any]:
        return list(self.data)

    def reset(self) -> None:
        self.data = []


class Sum(Accumulator):
    """Adds up tensors or numbers: integers in 64 bits, and floats in at least 32. The sum of nothing is 0."""

    data: Any

    def __init__(self) -> None:
        self.reset()

    def forward(self, data: Any) -> None:
        self.data = self.data + _term("slimgrad.accumulators.Sum", data)

    def calculate(self) -> Any:
        return self.data

    def reset(self) -> None:
        self.data = 0


class Mean(Accumulator):
    """The sum of its inputs over their count. The mean of nothing is NaN."""

    data: Any
    count: int

    def __init__(self) -> None:
        self.reset()

    def forward(self, data: Any) -> None:
        self.data = self.data + _term("slimgrad.accumulators.Mean", data)
        self.count += 1

    def calculate(self) -> Any:
        return self.data / self.count if self.count else math.nan

    def reset(self) -> None:
        self.data = 0
        self.count = 0


def _term(call: str, data: Any) -> Any:
    if not hasattr(data, "__radd__") or isinstance(data, (tuple, list, Mapping, str)):
        raise TypeError(f"{call}: can't add up a {type(data).__name__}. Pick one tensor or number first, with Select.")
    # A running sum of bfloat16 ones stalls at 256, and one of bytes wraps there.
    if isinstance(data, torch.Tensor):
        term = data.detach()
        if term.is_floating_point():
            return term.float() if term.element_size() < 4 else term
        if term.is_complex():
            return term.to(torch.complex64) if term.element_size() < 8 else term
        return term.long()
    dtype: Any = getattr(data, "dtype", None)
    kind = getattr(dtype, "kind", None)  # of NumPy's numbers and arrays
    if kind in ("b", "i", "u") and dtype.itemsize < 8:
        return data.astype("int64")
    return data.astype("float32") if kind in ("f", "V") and dtype.itemsize < 4 else data
