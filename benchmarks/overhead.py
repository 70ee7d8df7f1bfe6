"""What a scope costs an operator, in time and in resident memory, on chains of tiny operators."""

import contextlib
import ctypes
import mmap
import time
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch

import slimgrad


def resident_bytes() -> int:
    ctypes.CDLL(None).malloc_trim(0)
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def step(context: AbstractContextManager[Any], operators: int) -> tuple[float, ...]:
    """For each operator: microseconds in forward, microseconds in backward, and bytes held between them."""
    x = torch.randn(512, requires_grad=True)
    before, start = resident_bytes(), time.perf_counter()
    with context:
        h = x
        for _ in range(operators // 2):
            h = (h + x).sin()
    forward = time.perf_counter() - start
    held, start = resident_bytes() - before, time.perf_counter()
    h.sum().backward()
    return 1e6 * forward / operators, 1e6 * (time.perf_counter() - start) / operators, held / operators


def main() -> None:
    torch.set_num_threads(1)
    print("| Budget | Operators | Forward | Backward | Resident |\n|---|---|---|---|---|")
    for budget in ("plain", None, "8GiB", "min"):
        for operators in (10_000, 100_000):
            context = contextlib.nullcontext() if budget == "plain" else slimgrad.Scope(budget)
            forward, backward, held = min(step(context, operators) for _ in range(3))
            print(f"| {budget} | {operators:,} | {forward:.1f} µs | {backward:.1f} µs | {held / 1024:.1f} KiB |")


if __name__ == "__main__":
    main()
