"""What becomes of a step that doesn't fit: an error in time, or with `on_overflow="warn"`, the least peak."""

import copy
import pickle
import warnings

import pytest
import torch
from exactness import differences, state_of
from support import peak_of
from torch import nn

import slimgrad

MIB = 2**20


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(96, 96), nn.LayerNorm(96), nn.GELU())))


class GreedyBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        return grad + torch.zeros(8 * MIB, dtype=torch.uint8)[0]


def peaks_of(model, batches):
    return [peak_of(lambda x=x: model(x).square().mean().backward()) for x in batches]


@pytest.mark.parametrize("budget", ["1KiB", "400KiB", "900KiB"])
def test_warn_runs_a_step_that_cannot_fit_at_about_the_least_peak(budget):
    batches = [torch.randn(512, 96)] * 3
    plain, least, model = mlp(), slimgrad.slim(mlp(), "min"), slimgrad.slim(mlp(), budget, on_overflow="warn")
    peaks_of(plain, batches)
    with pytest.warns(UserWarning, match="over its budget"):
        peaks = peaks_of(model, batches)
    least_peaks = peaks_of(least, batches)
    assert all(ours <= 1.1 * best for ours, best in zip(peaks, least_peaks, strict=True)), (peaks, least_peaks)
    stats = slimgrad.scope_of(model).stats()
    assert stats.over_budget_bytes == stats.peak_bytes - slimgrad._C.scope.parse_bytes(budget) > 0
    assert differences(state_of(plain), state_of(model)) == []


def test_warn_warns_for_each_new_worst_step_alone():
    model, warned = slimgrad.slim(mlp(), "1MiB", on_overflow="warn"), []
    for rows in (64, 1024, 600, 64, 2048, 1024):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model(torch.randn(rows, 96)).sum().backward()
        warned.append(len(caught))
        assert (slimgrad.scope_of(model).stats().over_budget_bytes > 0) == (rows > 64)
    assert warned == [0, 1, 0, 0, 1, 0]


def test_the_scope_with_the_tightest_budget_decides():
    x = torch.randn(512, 96)
    with pytest.raises(slimgrad.BudgetError), slimgrad.Scope("1GiB", on_overflow="warn"):
        slimgrad.slim(mlp(), "1KiB")(x)
    with pytest.warns(UserWarning, match="over its budget"), slimgrad.Scope("1GiB"):
        slimgrad.slim(mlp(), "1KiB", on_overflow="warn")(x).sum().backward()


def test_on_overflow_is_checked_shown_and_copied():
    with pytest.raises(ValueError, match=r"on_overflow='ignore'.*\"warn\""):
        slimgrad.slim(mlp(), "1MiB", on_overflow="ignore")
    scope = slimgrad.Scope("1MiB", on_overflow="warn")
    for each in scope, copy.deepcopy(scope), pickle.loads(pickle.dumps(scope)):
        assert repr(each) == "Scope(budget='1MiB', on_overflow='warn')"


def test_a_step_that_overshot_in_backward_is_refused_the_next_time():
    model, x = mlp(), torch.randn(512, 96)

    def step(scope):
        model.zero_grad()
        with scope:
            loss = GreedyBackward.apply(model(x).sum())
        loss.backward()

    scope = slimgrad.Scope("4MiB")
    with pytest.warns(UserWarning, match="over its budget"):
        step(scope)
    assert 4 * MIB <= scope.stats().over_budget_bytes < 8 * MIB
    with pytest.raises(slimgrad.BudgetError, match="The last step like this one went") as caught:
        step(scope)
    scope = slimgrad.Scope(caught.value.needed_bytes)
    assert max(peak_of(lambda: step(scope)) for _ in range(3)) <= caught.value.needed_bytes


def test_a_block_around_several_steps_raises_before_the_next_one():
    model, done = mlp(), []
    with pytest.warns(UserWarning, match="over its budget"), pytest.raises(slimgrad.BudgetError):  # noqa: SIM117
        with slimgrad.Scope("1MiB"):
            for rows in (64, 64, 2048, 64, 64):
                model(torch.randn(rows, 96)).sum().backward()
                done.append(rows)
    assert done == [64, 64, 2048]


@pytest.mark.parametrize("options", [{"budget": "1KiB"}, {"limit": "1MiB"}])
def test_needed_bytes_survives_being_rebuilt_from_the_text(options):
    with pytest.raises(slimgrad.BudgetError) as caught:
        slimgrad.slim(mlp(), **options)(torch.randn(512, 96))
    wrapper = torch._utils.ExceptionWrapper((caught.type, caught.value, caught.tb))
    with pytest.raises(slimgrad.BudgetError) as rebuilt:
        wrapper.reraise()
    assert rebuilt.value.needed_bytes == caught.value.needed_bytes > 0
