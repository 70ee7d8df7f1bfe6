"""For any budget, the profiler's peak is within it, or forward raises BudgetError with a number that works."""

import contextlib
import random

import pytest
import random_loops

import slimgrad

# A step that overshoots warns, and the refusal of the next one would hide that.
pytestmark = pytest.mark.filterwarnings("error:slimgrad")


@pytest.fixture
def programs(full, one_thread):
    """Each with its seed and plain PyTorch's peak."""
    generated = ((seed, random_loops.generate(seed)) for seed in range(200 if full else 24))
    return ((seed, program, max(program.peaks())) for seed, program in generated)


def advice_for(program):
    with pytest.raises(slimgrad.BudgetError) as refusal:
        program.peaks(1024)
    return refusal.value.needed_bytes


def test_any_budget_is_met_or_refused_with_one_that_is(programs):
    refusals = 0
    for seed, program, plain in programs:
        rng = random.Random(seed)
        for budget in (1024, int(rng.uniform(0.2, 0.7) * plain), int(rng.uniform(0.7, 1.2) * plain)):
            try:
                assert max(program.peaks(budget)) <= budget, seed
            except slimgrad.BudgetError as error:
                refusals += budget > 1024
                needed = error.needed_bytes
            else:
                continue
            assert budget < needed <= 1.001 * plain, seed
            assert max(program.peaks(needed)) <= needed, seed
    assert refusals > 0


def test_what_min_reaches_is_accepted_and_the_advice_is_close_to_it(programs):
    for seed, program, plain in programs:
        least = max(program.peaks("min"))
        assert max(program.peaks(least)) <= least <= plain, seed
        assert advice_for(program) <= 1.07 * least, seed


# Their replays take much room: the first three sort, and the others pool.
@pytest.mark.parametrize(("seed", "layers"), [(73, None), (131, None), (374, None), (219, 2), (753, 2)])
def test_every_step_with_two_backwards_meets_a_budget_that_the_first_accepts(seed, layers, one_thread):
    program = random_loops.generate(seed)
    program = program._replace(mixers=program.mixers[:layers])
    assert program.loop == "several losses"
    first_step = program._replace(rows=program.rows[:1])
    (least,), accepted = first_step.peaks("min"), []
    for budget in (least * percent // 100 for percent in range(80, 101)):
        with contextlib.suppress(slimgrad.BudgetError):
            first_step.peaks(budget)
            accepted.append(budget)
    assert accepted
    for budget in accepted:
        assert max(program.peaks(budget)) <= budget


@pytest.mark.parametrize(
    ("mixers", "growth", "rows"),
    [
        (["rotated"] * 4, 2, 448),
        (["largest"] * 3, 2, 384),
        (["unbound"] * 5, 2, 512),
    ],
)
def test_two_backwards_meet_the_budgets_around_the_advice(mixers, growth, rows, one_thread):
    program = random_loops.Program(mixers, growth, [rows] * 2, "several losses", keeps_gradients=False)
    needed = advice_for(program)
    assert max(program.peaks(needed)) <= needed
    for budget in (needed * percent // 100 for percent in range(86, 105, 2)):
        with contextlib.suppress(slimgrad.BudgetError):  # one that follows an overshoot comes after its warning
            assert max(program.peaks(budget)) <= budget


@pytest.mark.parametrize("mixer", ["gelu", "dropout"])
def test_the_advice_works_where_the_peak_is_in_the_first_of_two_backwards(mixer, one_thread):
    program = random_loops.Program([mixer], growth=1, rows=[256] * 2, loop="several losses", keeps_gradients=False)
    needed = advice_for(program)
    assert max(program.peaks(needed)) <= needed


def test_the_advice_counts_the_complex_tensor_behind_a_real_gradient(one_thread):
    program = random_loops.Program(["sort", "fft"], growth=1, rows=[192] * 2, loop="two calls", keeps_gradients=True)
    needed = advice_for(program)
    assert max(program.peaks(needed)) <= needed


def test_no_budget_and_an_ample_one_take_no_more_than_plain(programs):
    for seed, program, plain in programs:
        for budget in (None, 10 * plain):
            assert max(program.peaks(budget)) <= plain, seed
