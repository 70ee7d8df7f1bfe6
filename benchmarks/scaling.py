"""How a step's time and memory grow when it has ten times the calls, gradients, modules or slimmed blocks."""

import argparse
import ctypes
import functools
import statistics
import time
from collections.abc import Callable

import torch
from torch import nn

import slimgrad

Budget = str | None
Forward = Callable[[], torch.Tensor]
WIDTH, ROWS = 32, 16
FACTOR = 10


class HeapFigures(ctypes.Structure):
    _fields_ = (("figures", ctypes.c_size_t * 10),)


def heap_bytes() -> int:
    """What glibc's `mallinfo2` has in use, in its heap and in mappings. Resident memory is too coarse here."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = HeapFigures
    figures = mallinfo2().figures
    return int(figures[4] + figures[7])


def slimmed(module: nn.Module, budget: Budget) -> nn.Module:
    return module if budget == "plain" else slimgrad.slim(module, budget)


def calls(size: int, budget: Budget) -> Forward:
    """A recurrent cell, whose outputs are all kept."""
    cell, x = slimmed(nn.GRUCell(WIDTH, WIDTH), budget), torch.randn(ROWS, WIDTH)

    def forward() -> torch.Tensor:
        states = [x]
        for _ in range(size):
            states.append(cell(x, states[-1]))
        return torch.stack(states).sum()

    return forward


def inner_gradients(size: int, budget: Budget, create_graph: bool = True) -> Forward:
    """Descent on an energy, with a gradient taken in each round."""

    class Descent(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            energies = []
            for _ in range(size):
                point = x.detach().requires_grad_()
                energy = super().forward(point).sum()
                (slope,) = torch.autograd.grad(energy, point, create_graph=create_graph, retain_graph=True)
                energies.append(energy + slope.square().sum())
                x = x - 0.01 * slope
            return torch.stack(energies).sum()

    model = slimmed(Descent(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, 1)), budget)
    return lambda: model(torch.ones(ROWS, WIDTH))


def passing_modules(size: int, budget: Budget) -> Forward:
    """Each activation is a module that is made for one call."""

    class Stack(nn.Sequential):
        def forward(self, x: torch.Tensor) -> torch.Tensor:
            for layer in self:
                x = nn.Tanh()(layer(x))
            return x.sum()

    model = slimmed(Stack(*(nn.Linear(WIDTH, WIDTH) for _ in range(size))), budget)
    return lambda: model(torch.ones(ROWS, WIDTH))


def slimmed_blocks(size: int, budget: Budget) -> Forward:
    blocks = (nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU()) for _ in range(size))
    model = nn.Sequential(*(slimmed(block, budget) for block in blocks))
    return lambda: model(torch.ones(ROWS, WIDTH)).sum()


CASES: dict[str, Callable[..., Forward]] = {
    "Calls before one backward": calls,
    "Inner gradients with a graph": inner_gradients,
    "Inner gradients without one": functools.partial(inner_gradients, create_graph=False),
    "Modules made on the fly": passing_modules,
    "Separately slimmed blocks": slimmed_blocks,
}


def cost_of(forward: Forward) -> tuple[float, int]:
    """The seconds of a model's first two steps, and the bytes that its first forward adds."""
    sizes, seconds = [], 0.0
    for _ in range(2):
        before, start = heap_bytes(), time.process_time()
        loss = forward()
        seconds += time.process_time() - start
        sizes.append(heap_bytes() - before)
        start = time.process_time()
        loss.backward()
        del loss
        seconds += time.process_time() - start
    return seconds, sizes[0]


def growth_of(make: Callable[[int], Forward], size: int) -> tuple[float, float]:
    """Of time and of memory. A large run lies between ten small ones, so a drifting machine slows both sizes alike."""
    small = [cost_of(make(size)) for _ in range(FACTOR // 2)]
    seconds, added_bytes = cost_of(make(FACTOR * size))
    small += [cost_of(make(size)) for _ in range(FACTOR // 2)]
    return seconds / statistics.mean(run[0] for run in small), added_bytes / small[-1][1]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=200, help="the smaller of the two")
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    budgets = "plain", None, "4GiB", "min"
    print('| Time (memory) at ten times the size | Plain PyTorch | No budget | Ample budget | `"min"` |')
    print("|---|---|---|---|---|")
    for name, case in CASES.items():
        cells = []
        for budget in budgets:
            runs = [growth_of(functools.partial(case, budget=budget), args.size) for _ in range(args.runs)]
            cells.append("{:.1f} ({:.1f})".format(*map(statistics.median, zip(*runs, strict=True))))
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
