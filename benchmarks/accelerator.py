"""Peak memory, time and exactness of a training step on a GPU, for slimgrad and for PyTorch's own ways to save memory.

It writes a table, row by row, and exits with 1 if slimgrad went over a budget or its gradients weren't plain's.
`--device testdev` rehearses it on the test accelerator, whose times mean nothing.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from tasks import Forward, Task, accelerator_tasks, gradients_of_step, peak_of_step, selectively, time_ratios

import slimgrad

# Some of CUDA's backward kernels sum with atomics. Where plain doesn't repeat itself, it sets the scale.
MOST_ERROR_OVER_PLAINS = 4


class Comparison:
    """One model's methods, each beside plain PyTorch."""

    def __init__(self, name: str, make: Callable[[], Task], device: str, rounds: int) -> None:
        gc.collect()
        torch.accelerator.empty_cache()
        with torch.device(device):
            self.task = make()
        self.name, self.device, self.rounds = name, device, rounds
        self.plain_bytes = peak_of_step(self.task.plain, device)
        self.expected = gradients_of_step(self.task, self.task.plain)
        self.plains_error = self.error_of(self.task.plain)
        self.failures: list[str] = []

    def error_of(self, forward: Forward) -> float:
        difference = gradients_of_step(self.task, forward).double() - self.expected.double()
        return float(difference.norm() / self.expected.double().norm())

    def row(self, method: str, forward: Forward, is_ours: bool = False, budget: int | None = None) -> str:
        self.peak_bytes = peak_of_step(forward, self.device)
        error = self.error_of(forward)
        seconds, (ratio,) = time_ratios(self.task.plain, [forward], self.rounds)
        if is_ours and not error <= MOST_ERROR_OVER_PLAINS * self.plains_error:
            self.failures.append(f"{self.name}, {method}: the gradients differ by {error:.0e}")
        if budget is not None and self.peak_bytes > budget:
            self.failures.append(f"{self.name}, {method}: {self.peak_bytes - budget:,} bytes over the budget")
        cells = (
            f"{self.peak_bytes / 2**20:,.0f} MiB | {self.peak_bytes / self.plain_bytes:.2f} | "
            f"{1e3 * seconds * ratio:.0f} ms | {ratio:.2f} | {f'differ by {error:.0e}' if error else 'exact'}"
        )
        return f"| {self.name} | {method} | {cells} |"

    def slim_row(self, method: str, budget: int | None) -> str:
        try:
            return self.row(method, self.task.within(slimgrad.Scope(budget)), True, budget)
        except slimgrad.BudgetError as error:
            needed = error.needed_bytes
        try:
            return self.row(f"{method}, refused: as advised", self.task.within(slimgrad.Scope(needed)), True, needed)
        except slimgrad.BudgetError as error:
            self.failures.append(f"{self.name}, {method}: the advised budget failed too. {error}")
        return f"| {self.name} | {method}, refused twice |"

    def eager_rows(self) -> Iterator[str]:
        yield self.row("plain", self.task.plain)
        yield self.row("checkpointed blocks", self.task.checkpointed())
        blocks_bytes = self.peak_bytes
        try:
            yield self.row("selective checkpoints", self.task.checkpointed(**selectively()))
        except RuntimeError as error:  # it refuses a model that writes in place to a result that it kept
            yield f"| {self.name} | selective checkpoints fail: {str(error).splitlines()[0][:80]} |"
        yield self.slim_row("slimgrad, no budget", None)
        yield self.slim_row("slimgrad at the blocks' peak", blocks_bytes)
        yield self.slim_row("slimgrad, tight budget", int(self.task.tight * self.plain_bytes))

    def compiled_row(self, backend: str) -> str:
        torch.compiler.reset()
        torch._functorch.config.activation_memory_budget = 0.3
        compiled = functools.partial(self.task.loss, torch.compile(self.task.model, backend=backend))
        return self.row("`torch.compile`, memory budget 0.3", compiled)


@contextlib.contextmanager
def opened(device: str) -> Iterator[None]:
    if device != "testdev":
        yield
        return
    sys.path.insert(0, str(Path(__file__).parents[1] / "tests/accelerator"))
    importlib.import_module("backend").load()
    with importlib.import_module("cuda_kernels").as_on_cuda(torch.device(device)):
        yield


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=240, help="no model is compiled after this long")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    deadline, is_rehearsal = time.monotonic() + args.seconds, args.device == "testdev"
    table = args.out / args.device / "table.md"
    table.parent.mkdir(parents=True, exist_ok=True)
    failures = []
    with opened(args.device), table.open("w", buffering=1) as file:

        def write(line: str) -> None:
            print(line, flush=True)
            print(line, file=file)

        write("| Model | Method | Peak | of plain's | Step | of plain's | Gradients |\n|---|---|---|---|---|---|---|")
        tasks = accelerator_tasks(is_rehearsal)
        for name, make in tasks.items():
            comparison = Comparison(name, make, args.device, args.rounds)
            for line in comparison.eager_rows():
                write(line)
            failures += comparison.failures
            del comparison
        for name, make in reversed(tasks.items()):  # compiling takes most of the time, and least for the last
            if time.monotonic() > deadline:
                write(f"| {name} | `torch.compile` skipped for lack of time |")
            else:
                write(
                    Comparison(name, make, args.device, args.rounds).compiled_row(
                        "eager" if is_rehearsal else "inductor"
                    )
                )
    print(f"\nThe table is {table}.", *failures, sep="\n")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
