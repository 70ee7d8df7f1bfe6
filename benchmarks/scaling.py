"""How a step's time and memory grow when it has ten times the calls, gradients, modules or slimmed blocks."""

import argparse
import ctypes
import functools
import time
from collections.abc import Callable

import torch
from torch import nn

import slimgrad

Budget = str | None
Forward = Callable[[], torch.Tensor]
WIDTH, ROWS = 32, 16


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


CASES: dict[str, Callable[[int, Budget], Forward]] = {
    "Calls before one backward": calls,
    "Inner gradients with a graph": inner_gradients,
    "Inner gradients without one": lambda size, budget: inner_gradients(size, budget, create_graph=False),
    "Modules made on the fly": passing_modules,
    "Separately slimmed blocks": slimmed_blocks,
}


def cost_of(make: Callable[[], Forward], runs: int) -> tuple[float, int]:
    """The least seconds of a model's first two steps, and the bytes that its first forward adds."""
    times, sizes = [], []
    for _ in range(runs):
        forward, seconds = make(), 0.0
        for step in range(2):
            before, start = heap_bytes(), time.process_time()
            loss = forward()
            seconds += time.process_time() - start
            if step == 0:
                sizes.append(heap_bytes() - before)
            start = time.process_time()
            loss.backward()
            del loss
            seconds += time.process_time() - start
        times.append(seconds)
    return min(times), sizes[-1]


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
            small, large = (cost_of(functools.partial(case, n * args.size, budget), args.runs) for n in (1, 10))
            cells.append(f"{large[0] / small[0]:.1f} ({large[1] / small[1]:.1f})")
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
