"""What offloading to a folder gains or loses against recomputing alone, at a tight budget."""

import argparse

from tasks import TASKS, level_the_field, peak_of_step, time_ratios

import slimgrad


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="GPT-2", choices=list(TASKS))
    parser.add_argument("--folder", default="/var/tmp")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()

    level_the_field()
    task = TASKS[args.model]()
    plain_peak = peak_of_step(task.plain)
    budget = int(task.tight * plain_peak)
    scopes = {"Recomputing alone": slimgrad.Scope(budget), "With a folder": slimgrad.Scope(budget, offload=args.folder)}
    forwards = [task.within(scope) for scope in scopes.values()]
    peaks = [peak_of_step(forward) for forward in forwards]
    _, ratios = time_ratios(task.plain, forwards, args.rounds)

    print(f"| {args.model} at {task.tight} | Peak | Time | Recomputed | Offloaded |\n|---|---|---|---|---|")
    for (name, scope), peak, ratio in zip(scopes.items(), peaks, ratios, strict=True):
        stats = scope.stats()
        sizes = " | ".join(f"{size / 2**20:,.0f} MiB" for size in (stats.recomputed_bytes, stats.offloaded_bytes))
        print(f"| {name} | {peak / plain_peak:.2f} | {ratio:.2f} | {sizes} |")


if __name__ == "__main__":
    main()
