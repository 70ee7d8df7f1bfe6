"""How close the profile's forecasts of time come, from models of tiny operators to ones of large operators.

Each figure is a step's time as a ratio to plain PyTorch's, on one thread. It is the median over several profiles, or
over several rounds in which each budget takes a step in turn. Name models to run only those.
"""

import contextlib
import sys
import time
from collections.abc import Callable
from statistics import median

import torch
from torch import nn

import slimgrad

ROUNDS = 7


class Unrolled(nn.Module):
    def __init__(self, cell: nn.RNNCellBase) -> None:
        super().__init__()
        self.cell = cell

    def forward(self, sequence: torch.Tensor) -> torch.Tensor:
        state = None
        for row in sequence:
            state = self.cell(row, state)
        assert state is not None
        output: torch.Tensor = state[0]
        return output


def mlp(depth: int, width: int) -> nn.Module:
    blocks = (
        nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))
        for _ in range(depth)
    )
    return nn.Sequential(*blocks)


def convolutional() -> nn.Module:
    blocks = (nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(10))
    return nn.Sequential(*blocks)


def transformer() -> nn.Module:
    return nn.Sequential(*(nn.TransformerEncoderLayer(64, 2, 256, 0.0, "gelu", batch_first=True) for _ in range(6)))


MODELS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "GRU-cell": (lambda: Unrolled(nn.GRUCell(32, 32)), (150, 16, 32)),
    "LSTM-cell": (lambda: Unrolled(nn.LSTMCell(51, 51)), (150, 97, 51)),
    "tiny-MLP": (lambda: mlp(100, 16), (64, 16)),
    "small-MLP": (lambda: mlp(40, 64), (256, 64)),
    "large-MLP": (lambda: mlp(8, 128), (1024, 128)),
    "convolutions": (convolutional, (16, 16, 32, 32)),
    "transformer": (transformer, (8, 64, 64)),
}


def compare(name: str) -> None:
    make, shape = MODELS[name]
    model, batch = make(), torch.randn(shape)

    def step(scope: slimgrad.Scope | None = None) -> float:
        start = time.perf_counter()
        model.zero_grad()
        with scope or contextlib.nullcontext():
            loss = model(batch).square().mean()
        loss.backward()
        return time.perf_counter() - start

    step()
    reports = [slimgrad.profile(step, model=model) for _ in range(ROUNDS)]
    count = len(reports[0].forecasts)
    rows = sorted({0, count // 2, count - 1})
    scopes = [None, *(slimgrad.Scope(reports[0].forecasts[row].budget) for row in rows)]
    rounds = [[step(scope) for scope in scopes] for _ in range(ROUNDS + 1)][1:]  # the first has no plan
    for column, row in enumerate(rows, 1):
        told = median(report.forecasts[row].seconds / report.seconds for report in reports)
        measured = median(seconds[column] / seconds[0] for seconds in rounds)
        budget = reports[0].forecasts[row].budget
        print(f"| {name} | {budget} | {told:.2f} | {measured:.2f} | {told / measured - 1:+.0%} |")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print("| Model | Budget | Forecast | Measured | Error |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or MODELS:
        compare(name)
