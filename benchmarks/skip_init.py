"""How long it takes to build a GPT of 124M parameters, with and without `skip_init`."""

import contextlib
import statistics
import sys
import time
from collections.abc import Callable

from torch import nn

import slimgrad

VOCABULARY, CONTEXT, WIDTH, DEPTH = 50257, 1024, 768, 12
RUNS = 3
LEAST_SPEEDUP = 10


def build_gpt() -> nn.Module:
    """The layers of GPT-2 small, whose output layer reuses the token embedding."""
    blocks = (nn.TransformerEncoderLayer(WIDTH, 12, 4 * WIDTH, norm_first=True) for _ in range(DEPTH))
    return nn.ModuleList([nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH), *blocks, nn.LayerNorm(WIDTH)])


def measure(label: str, context: Callable[[], contextlib.AbstractContextManager[object]]) -> float:
    seconds = []
    for _ in range(RUNS):
        start = time.perf_counter()
        with context():
            gpt = build_gpt()
        seconds.append(time.perf_counter() - start)
        parameters = sum(parameter.numel() for parameter in gpt.parameters())
        del gpt
    median = statistics.median(seconds)
    print(f"{label:<10} {median * 1000:7.1f} ms  {parameters:,} parameters")
    return median


def main() -> None:
    speedup = measure("plain", contextlib.nullcontext) / measure("skip_init", slimgrad.skip_init)
    print(f"{speedup:.0f} times faster")
    if speedup < LEAST_SPEEDUP:
        sys.exit(f"skip_init should be at least {LEAST_SPEEDUP} times faster.")


if __name__ == "__main__":
    main()
