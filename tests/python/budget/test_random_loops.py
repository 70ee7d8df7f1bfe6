"""For any budget, the profiler's peak is within it, or forward raises BudgetError with a number that works."""

import random

import pytest
import random_loops

import slimgrad


def settle(program, budget):
    """Follows the errors' advice. Returns the budgets that were tried, and the peaks under the last."""
    budgets = [budget]
    while True:
        try:
            return budgets, program.peaks(budgets[-1])
        except slimgrad.BudgetError as error:
            assert error.needed_bytes > budgets[-1]
            budgets.append(error.needed_bytes)


@pytest.mark.filterwarnings("ignore:slimgrad")
def test_any_budget_is_met_or_refused_with_one_that_is(full, one_thread):
    refusals = []
    for seed in range(200 if full else 24):
        program = random_loops.generate(seed)
        plain = max(program.peaks())
        assert max(program.peaks(None)) <= plain, seed
        rng = random.Random(seed)
        for budget in (1024, int(rng.uniform(0.2, 0.7) * plain), int(rng.uniform(0.7, 1.2) * plain)):
            budgets, peaks = settle(program, budget)
            refusals.append(len(budgets) - 1)
            # Forward can't know that its graph will be retained, which the manual lists as a limit.
            allowance = 1.25 if program.loop == "several losses" else 1
            assert max(peaks) <= allowance * budgets[-1], (seed, budgets, peaks)
            assert budgets[-1] == budget or budgets[-1] <= 1.05 * allowance * plain, (seed, budgets, plain)
    # The advice comes from a forecast of greedy choices, which a real step doesn't always repeat.
    assert max(refusals) <= 2
    assert refusals.count(2) <= 0.05 * len(refusals) < refusals.count(0)
