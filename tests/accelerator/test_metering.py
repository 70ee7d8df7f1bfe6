"""What a step costs the host, on which allocators it works, and how it manages several devices."""

import contextlib

import pytest
import torch
from exactness import differences
from on_device import only_free, peak_of
from torch import nn

import slimgrad

pytestmark = pytest.mark.filterwarnings("error:slimgrad")
LAYERS = 64


def perceptron(device, layers=LAYERS):
    torch.manual_seed(0)
    blocks = (layer for _ in range(layers) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.Tanh()))
    return nn.Sequential(*blocks).to(device), torch.randn(1024, 64).to(device)


def step(model, x, scope, held_rows=0):
    model.zero_grad()
    with scope:
        middle = model[: len(model) // 2](x)
        with slimgrad.paused():
            held = x.new_empty(held_rows, 64)
        loss = model[len(model) // 2 :](middle).square().mean()
    loss.backward()
    return held


def plain_peak(model, x):
    step(model, x, contextlib.nullcontext())
    model.zero_grad()
    return peak_of(lambda: step(model, x, contextlib.nullcontext()))


def peak(model, x, scope, **options):
    model.zero_grad()
    return peak_of(lambda: step(model, x, scope, **options))


@pytest.mark.parametrize("share", [None, "min", 0.3, 0.15, 4])
def test_a_known_step_seldom_reads_the_allocator_and_keeps_its_peak(device, testdev, share):
    model, x = perceptron(device)
    plain = plain_peak(model, x)
    expected = [parameter.grad.cpu() for parameter in model.parameters()]
    budget = int(share * plain) if isinstance(share, int | float) else share
    scope = slimgrad.Scope(budget)
    peaks = [peak(model, x, scope) for _ in range(2)]
    assert testdev.take_statistics_reads() > 20 * LAYERS
    for _ in range(2):
        peaks.append(peak(model, x, scope))
        assert testdev.take_statistics_reads() < LAYERS
    assert max(peaks[2:]) <= (budget if isinstance(budget, int) else 1.05 * peaks[1])
    assert max(peaks[1:]) <= plain
    assert scope.stats().peak_bytes == pytest.approx(peaks[-1], rel=0.1)
    assert "addmm in 93 " in scope.explain()
    assert differences(expected, [parameter.grad.cpu() for parameter in model.parameters()]) == []


def test_without_a_budget_new_sizes_are_soon_not_measured_either(device, testdev):
    (model, x), scope = perceptron(device, 16), slimgrad.Scope()
    for rows in range(100, 110):
        testdev.take_statistics_reads()
        step(model, x[:rows], scope)
    assert testdev.take_statistics_reads() < 64


def test_a_step_has_let_go_of_its_memory_when_backward_returns(device):
    (model, x), scope = perceptron(device, 4), slimgrad.Scope("min")
    step(model, x, contextlib.nullcontext())
    expected = torch.accelerator.memory_allocated()
    for _ in range(100):
        step(model, x, scope)
        assert torch.accelerator.memory_allocated() <= expected


def test_an_overshoot_that_a_known_step_missed_gets_the_next_one_measured_and_not_refused(device, testdev):
    model, x = perceptron(device, 16)
    budget = plain_peak(model, x) // 2
    scope = slimgrad.Scope(budget)
    for _ in range(3):
        peak(model, x, scope)

    def take_a_temporary(*_):
        with slimgrad.paused():
            x.new_empty(budget // 8)

    model[-1].register_forward_hook(take_a_temporary)
    with pytest.warns(UserWarning, match="over its budget"):
        peak(model, x, scope)
    for _ in range(4):
        assert peak(model, x, scope) <= budget


def test_a_known_step_that_holds_more_than_its_precedent_is_measured_again(device, testdev):
    model, x = perceptron(device)
    budget = plain_peak(model, x) // 3
    scope = slimgrad.Scope(budget, on_overflow="warn")
    for _ in range(3):
        peak(model, x, scope)
    with contextlib.suppress(UserWarning):
        peak(model, x, scope, held_rows=8192)
    assert peak(model, x, scope, held_rows=8192) <= budget


@pytest.mark.parametrize("when", ["in forward", "before backward"])
def test_a_known_step_does_not_count_on_older_tensors_being_freed_again(device, testdev, when):
    model, x = perceptron(device, 8)
    budget = plain_peak(model, x) * 3 // 5
    scope, older = slimgrad.Scope(budget), []
    if when == "in forward":
        model[1].register_forward_hook(lambda *_: older.clear())

    def freeing_step():
        with scope:
            loss = model(x).square().mean()
        older.clear()
        loss.backward()

    for index in range(5):
        older.extend(torch.empty_like(x) for _ in range(4 if index < 2 else 0))
        assert peak_of(freeing_step) <= budget


def test_a_budget_holds_without_running_totals_as_under_cuda_malloc_async(device, testdev):
    model, x = perceptron(device, 16)
    x = x[:1000]  # sizes that no operator has been seen with
    testdev.set_running_totals(False)
    try:
        budget = plain_peak(model, x) // 2
        scope = slimgrad.Scope(budget)
        assert max(peak(model, x, scope) for _ in range(4)) <= budget
    finally:
        testdev.set_running_totals(True)


@pytest.mark.parametrize("cause", ["split blocks", "memory fraction"])
def test_the_automatic_limit_leaves_out_what_the_allocator_cannot_give(device, testdev, cause, monkeypatch):
    model, x = perceptron(device, 16)
    plain = plain_peak(model, x)
    model.zero_grad()
    with only_free(device, 2 * plain):
        if cause == "split blocks":
            testdev.set_split(3 * plain // 2)
        else:
            share = 1 - 1.5 * plain / torch.accelerator.get_memory_info()[1]
            monkeypatch.setattr(torch.testdev, "get_per_process_memory_fraction", lambda _: share, raising=False)
        failures = torch.accelerator.memory_stats()["num_ooms"]
        try:
            assert peak(model, x, slimgrad.Scope(limit="auto")) <= plain // 2
        finally:
            testdev.set_split(0)
    assert torch.accelerator.memory_stats()["num_ooms"] == failures


def test_a_limit_remembers_that_the_device_had_less_than_it_said(device, testdev):
    model, x = perceptron(device, 16)
    plain, scope = plain_peak(model, x), slimgrad.Scope(limit="auto")
    model.zero_grad()
    failures = []
    with only_free(device, 2 * plain):
        testdev.set_unusable(3 * plain // 2)
        try:
            for _ in range(6):
                failures.append(torch.accelerator.memory_stats()["num_ooms"])
                peak(model, x, scope)
        finally:
            testdev.set_unusable(0)
    assert failures[0] < failures[1]
    assert failures[-2] == failures[-1]


def test_offloading_never_makes_the_host_wait(device, testdev):
    model, x = perceptron(device, 16)
    plain_peak(model, x)
    scope = slimgrad.Scope(offload="cpu")
    scope._native.evict_everything()
    step(model, x, scope)  # which measures the speed of a copy
    model.zero_grad()
    testdev.take_host_waits()
    with scope:
        loss = model(x).square().mean()
    assert testdev.take_host_waits() == 0
    loss.backward()
    assert testdev.take_host_waits() <= 1  # for the verdict on the checksums
    assert scope.stats().offloaded_bytes > 0


class Spread(nn.Module):
    """As `device_map="auto"` lays a model out."""

    def __init__(self, devices):
        super().__init__()
        self.devices = devices
        self.parts = nn.ModuleList(perceptron(device, 12 * (1 + i))[0] for i, device in enumerate(devices))

    def forward(self, x):
        for device, part in zip(self.devices, self.parts, strict=True):
            x = part(x.to(device))
        return x.square().mean()


def test_each_device_of_a_spread_model_keeps_the_budget(device):
    if torch.accelerator.device_count() < 2:
        pytest.skip("needs two devices")
    devices = [torch.device(device.type, index) for index in range(2)]
    model, x = Spread(devices), torch.randn(1024 if device.type == "testdev" else 2**18, 64, device=device)

    def peaks():
        model.zero_grad()
        before = [torch.accelerator.memory_allocated(each) for each in devices]
        for each in devices:
            torch.accelerator.reset_peak_memory_stats(each)
        model(x).backward()
        return [torch.accelerator.max_memory_allocated(each) - held for each, held in zip(devices, before, strict=True)]

    peaks()
    budget = min(peaks()) * 2 // 3
    expected = [parameter.grad.cpu() for parameter in model.parameters()]
    slimgrad.slim(model, budget)
    for _ in range(4):
        assert max(peaks()) <= budget
        assert differences(expected, [parameter.grad.cpu() for parameter in model.parameters()]) == []
        explanation = slimgrad.scope_of(model).explain()
        assert "parts.0.0 " in explanation
        assert "parts.1.0 " in explanation

    slimgrad.slim(model, budget // 100)
    with pytest.raises(slimgrad.BudgetError, match=f"on {device.type}:") as refusal:
        peaks()
    slimgrad.slim(model, refusal.value.needed_bytes)
    assert max(peaks()) <= refusal.value.needed_bytes


def test_a_known_step_makes_room_for_new_code_between_forward_and_backward(device, testdev):
    model, x = perceptron(device)
    budget = plain_peak(model, x) // 3
    slimgrad.slim(model, budget)

    def logged_step(rows):
        loss = model(x).square().mean()
        x.new_ones(rows, 64).sum()
        loss.backward()

    for rows in (1, 1, 1, 1, 16384):
        model.zero_grad()
        assert peak_of(lambda rows=rows: logged_step(rows)) <= budget


def test_a_block_around_several_steps_of_a_spread_model_raises_before_the_next_one(device, testdev):
    model, done = Spread([torch.device(device.type, index) for index in range(2)]), []
    with pytest.warns(UserWarning, match="over its budget"), pytest.raises(slimgrad.BudgetError):  # noqa: SIM117
        with slimgrad.Scope("2MiB"):
            for rows in (64, 64, 4096, 64, 64):
                model(torch.randn(rows, 64, device=device)).backward()
                done.append(rows)
    assert done == [64, 64, 4096]
