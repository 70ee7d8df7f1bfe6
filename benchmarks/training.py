"""Time against peak memory of a training step on the CPU, for slimgrad and for PyTorch's own ways to save memory.

It prints a table and draws a plot. Results gather in a folder, so models can be measured one at a time.
"""

import argparse
import functools
import json
import sys
from pathlib import Path

import torch
from plot import Results, draw
from tasks import TASKS, Forward, level_the_field, peak_of_step, selectively, time_ratios

import slimgrad


def measure(name: str, rounds: int, compile_budgets: list[float]) -> Results:
    task = TASKS[name]()
    plain_peak = peak_of_step(task.plain)
    points: dict[str, list[tuple[float, float]]] = {"blocks": [], "selective": [], "slimgrad": [], "compile": []}
    pending: list[tuple[str, Forward, int]] = []

    def add(method: str, forward: Forward) -> int:
        pending.append((method, forward, peak_of_step(forward)))
        return pending[-1][2]

    def time_pending() -> float:
        seconds, ratios = time_ratios(task.plain, [forward for _, forward, _ in pending], rounds)
        for (method, _, peak), ratio in zip(pending, ratios, strict=True):
            points[method].append((peak / plain_peak, ratio))
        pending.clear()
        return seconds

    blocks_peak = add("blocks", task.checkpointed())
    try:
        add("selective", task.checkpointed(**selectively()))
    except RuntimeError as error:  # it refuses a model that writes in place to a result that it kept
        print(f"{name}: selective checkpointing fails: {error}", file=sys.stderr)
    for budget in (None, blocks_peak, int(task.tight * plain_peak)):
        try:
            add("slimgrad", task.within(slimgrad.Scope(budget)))
        except slimgrad.BudgetError as error:
            add("slimgrad", task.within(slimgrad.Scope(error.needed_bytes)))
    plain_seconds = time_pending()

    for share in compile_budgets:  # one at a time: the compiler's cache doesn't tell them apart
        torch.compiler.reset()
        torch._functorch.config.activation_memory_budget = share
        add("compile", functools.partial(task.loss, torch.compile(task.model)))
        time_pending()
    return {"plain_bytes": plain_peak, "plain_seconds": plain_seconds, "points": points}


def table_row(name: str, results: Results) -> str:
    points = results["points"]
    lowest = [min(points[method], default=None) for method in ("blocks", "selective", "compile")]
    cells = [f"{point[0]:.2f}, {point[1]:.2f}" if point else "" for point in (*lowest, *points["slimgrad"])]
    plain = f"{results['plain_bytes'] / 2**20:,.0f} MiB, {results['plain_seconds']:.2f} s"
    return f"| {name} | {plain} | {' | '.join(cells)} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=", ".join(TASKS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--compile-budgets", type=float, nargs="*", default=[0.05, 0.2, 0.3, 0.5], metavar="SHARE")
    parser.add_argument("--out", type=Path, default=Path("build/bench"))
    args = parser.parse_args()
    if unknown := set(args.models) - set(TASKS):
        parser.error(f"no model is called {unknown.pop()}")

    level_the_field()
    folder = args.out / "cpu"
    folder.mkdir(parents=True, exist_ok=True)
    print("| Model | Plain | Blocks | Selective | `torch.compile` | No budget | At blocks' peak | Tight |")
    print("|---|---|---|---|---|---|---|---|")
    for name in args.models:
        results = measure(name, args.rounds, args.compile_budgets)
        (folder / f"{name}.json").write_text(json.dumps(results))
        print(table_row(name, results), flush=True)
    files = {name: folder / f"{name}.json" for name in TASKS}
    draw({name: json.loads(file.read_text()) for name, file in files.items() if file.exists()}, folder / "training.png")
    print(f"\nThe plot is {folder / 'training.png'}.")


if __name__ == "__main__":
    main()
