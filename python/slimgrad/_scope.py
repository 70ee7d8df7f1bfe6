"""A memory budget around any code."""

import contextlib
import numbers
import os
import re
import threading
import warnings
from collections.abc import Iterator
from types import TracebackType
from typing import Any, TypeVar

import torch

from . import _higher_order, _names  # noqa: F401  (each sets itself up on import)
from ._native import _C

Size = int | str | None
OffloadTarget = str | os.PathLike[str] | None
ScopeStats = _C.scope.ScopeStats
_TensorT = TypeVar("_TensorT", bound=torch.Tensor)


class BudgetError(torch.OutOfMemoryError):
    """Raised at the end of forward for a budget that can't be met. `needed_bytes` is a budget that works."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)  # one argument, which is what Accelerate's batch-size finder expects
        self.needed_bytes = needed_bytes


def _to_bytes(argument: str, size: object, word: str, word_bytes: int) -> int | None:
    if size is None:
        return None
    if isinstance(size, str) and size.strip().lower() == word:
        return word_bytes
    # 2e9 and 1.5 * 2**30 are whole numbers; 1.0 is more likely meant as a share.
    is_whole = isinstance(size, numbers.Integral) or (isinstance(size, float) and size.is_integer() and size >= 1024)
    if isinstance(size, str) or (is_whole and not isinstance(size, bool)):
        with contextlib.suppress(ValueError):
            return _C.scope.parse_bytes(size if isinstance(size, str) else str(int(size)))  # type: ignore[call-overload]
    raise ValueError(
        f"slimgrad: {argument}={size!r} is not a size. Give a positive whole number of bytes, a string such as "
        f'"2GiB", "1.5 GB", "512m" or "2g" (GB is 10^9; GiB and a bare G are 2^30), "{word}", or None.'
    )


def _to_place(offload: object) -> bytes | None:
    if offload is None:
        return None
    if isinstance(offload, torch.device) and offload.type == "cpu":
        return b"cpu"
    if isinstance(offload, os.PathLike):
        return os.fsencode(os.path.abspath(offload))  # even one that is called cpu
    if isinstance(offload, str) and not re.fullmatch(r"(cuda|gpu|xpu|mps)(:\d+)?", offload):
        return b"cpu" if offload.strip().lower() == "cpu" else os.fsencode(os.path.expanduser(offload))
    raise ValueError(f'slimgrad: offload={offload!r} is no place to offload to. Give "cpu", a folder, or None.')


def _load_scope(budget: Size, limit: Size, offload: OffloadTarget, verify: bool) -> "Scope":
    """Pickles refer to this by name. A model must open on a machine that lacks its folder."""
    try:
        return Scope(budget, limit, offload, verify)
    except ValueError as error:
        warnings.warn(f"{error} This copy of the scope won't offload.", stacklevel=1)
        return Scope(budget, limit, None, verify)


class Scope:
    """Keeps each step within a budget by dropping, packing, recomputing or offloading what `with scope:` saves.

    It learns from one step for the next, so keep it for the whole run. Backward may run inside the block or after it.

    Args:
        budget: The most tensor bytes that forward and its backward may hold at once, above what was live when the step
            began: an int, a string such as "2GiB", "min" for the least that is possible without thrashing, or None
            for only the savings that cost next to nothing.
        limit: Instead of a budget, the most that the process may hold on the device in all (on the CPU, resident
            memory), or "auto" for what the device or the container has.
        offload: "cpu" (from an accelerator to host memory) or a folder: a third place for a saved tensor, used under
            a budget where that is cheaper than recomputing it.
        verify: Checks each recomputed value against a checksum of the original.
    """

    def __init__(
        self,
        budget: Size = None,
        limit: Size = None,
        offload: OffloadTarget = None,
        verify: bool = False,
    ) -> None:
        if budget is not None and limit is not None:
            raise ValueError(f"slimgrad: give a budget or a limit, not both (budget={budget!r}, limit={limit!r}).")
        self._arguments = budget, limit, offload, verify
        self._native = _C.scope.Scope(
            _to_bytes("budget", budget, "min", _C.scope.MIN_BUDGET),
            _to_bytes("limit", limit, "auto", _C.scope.AUTO_LIMIT),
            _to_place(offload),
            bool(verify),
        )
        self._thread = threading.local()

    def __enter__(self) -> "Scope":
        # A compiled graph decides for itself what to save.
        if not torch.compiler.is_compiling():
            vars(self._thread).setdefault("entered", []).append(self._native.enter())
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if torch.compiler.is_compiling():
            return
        if kind is None:
            self._thread.entered.pop().leave()
        else:
            self._thread.entered.pop().abandon()

    def stats(self, worst: bool = False) -> "_C.scope.ScopeStats":
        """Of the last step, or with `worst`, of the one with the highest peak. It prints as a small table."""
        return self._native.stats(worst)

    def explain(self) -> str:
        """A table of the last step's saved tensors: where each came from, its size, what was done with it and why."""
        return self._native.explain()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope if self._arguments[2] is None else _load_scope, self._arguments  # a copy learns for itself

    def __repr__(self) -> str:
        names = "budget", "limit", "offload", "verify"
        given = [f"{name}={value!r}" for name, value in zip(names, self._arguments, strict=True) if value]
        return f"Scope({', '.join(given)})"


def keep(tensor: _TensorT) -> _TensorT:
    """Leaves `tensor` and its views to plain PyTorch: it stays in memory as it is. Returns it."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"slimgrad.keep takes a tensor, not {type(tensor).__name__}.")
    if not torch.compiler.is_compiling():
        _C.scope.keep(tensor)
    return tensor


def empty_cache() -> None:
    """While a scope lives, the pages of freed CPU tensors are kept for the next ones. This gives them back."""
    _C.scope.empty_cache()


@contextlib.contextmanager
def paused() -> Iterator[None]:
    """Runs this thread's operators as in plain PyTorch. Their memory still counts against the budget."""
    pause = _C.scope.Pause()
    try:
        yield
    finally:
        pause.end()
