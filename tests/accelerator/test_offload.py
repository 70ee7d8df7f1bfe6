"""Offloading from the accelerator, to host memory and to a folder."""

import contextlib
import gc
import warnings

import pytest
import torch
from on_device import assert_exact, peak_of
from torch import nn

import slimgrad

MIB = 2**20


@pytest.fixture(params=["cpu", "folder"])
def place(request, tmp_path):
    return "cpu" if request.param == "cpu" else tmp_path


def chain(scope, x, stream=None):
    """Each link saves 1 MiB that `cumsum` made, which an accelerator never replays."""
    with scope:
        h = x
        for _ in range(16):
            with on(stream):
                h = h.cumsum(0).sin()
        return h.sum()


@contextlib.contextmanager
def on(stream):
    """What runs here is ordered with the current stream, as PyTorch asks, and with no other."""
    if stream is None:
        yield
        return
    current = torch.accelerator.current_stream()
    stream.wait_stream(current)
    with stream:
        yield
    current.wait_stream(stream)


def gradient_of_chain(scope, x, stream=None):
    return torch.autograd.grad(chain(scope, x, stream), x)[0]


@pytest.fixture
def x(device):
    return torch.rand(512, 512).mul(0.5).to(device).requires_grad_()


def test_a_repeated_step_that_offloads_keeps_its_budget_without_being_measured(x, place, testdev):
    scope, readings = slimgrad.Scope("12MiB", offload=place), []
    gradients = []  # or the device's thread may free one during the next step, which then differs from the others
    for _ in range(5):
        testdev.take_statistics_reads()
        assert peak_of(lambda: gradients.append(gradient_of_chain(scope, x))) <= 12 * MIB
        readings.append(testdev.take_statistics_reads())
    assert readings[-1] < readings[1] / 10


@pytest.mark.parametrize("freed_after", [0, 3, 12, 16])
def test_a_repeated_step_keeps_its_budget_although_the_measured_one_freed_an_older_tensor(x, place, freed_after):
    scope, older = slimgrad.Scope("12MiB", offload=place), []

    def step():
        with scope:
            h = x.sin()
            for link in range(17):
                if link == freed_after:
                    older.clear()
                h = h.cumsum(0).sin() if link < 16 else h.sum()
        h.backward()

    x.grad = torch.zeros_like(x)
    for index in range(4):
        older.extend([torch.empty_like(x)] if index == 1 else [])
        assert peak_of(step) <= 12 * MIB


def test_budget_that_only_offloading_can_meet(x, place):
    plain = gradient_of_chain(contextlib.nullcontext(), x)
    with pytest.raises(slimgrad.BudgetError):
        chain(slimgrad.Scope("12MiB"), x)
    scope = slimgrad.Scope("12MiB", offload=place)
    for _ in range(3):
        assert peak_of(lambda: gradient_of_chain(scope, x)) <= 12 * MIB
        assert scope.stats().offloaded_bytes >= 4 * MIB
    assert torch.equal(gradient_of_chain(scope, x), plain)


@pytest.mark.parametrize("mode", ["min", "everything"])
def test_model_is_exact(device, place, mode):
    def program(scope):
        layers = (nn.Sequential(nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.GELU()) for _ in range(6))
        model = nn.Sequential(*layers, nn.Dropout(0.2)).to(device)
        images = torch.randn(4, 8, 16, 16).to(device, memory_format=torch.channels_last)
        with scope:
            loss = model(images).sinc().transpose(1, 3)[1:].square().mean()
        return [loss, *torch.autograd.grad(loss, list(model.parameters()))]

    scope = assert_exact(program, mode, offload=place)
    assert mode == "min" or scope.stats().offloaded_bytes > 0


@pytest.mark.parametrize("whole_step", [False, True])
def test_kernels_on_a_side_stream(x, place, whole_step):
    plain, side = gradient_of_chain(contextlib.nullcontext(), x), torch.Stream()
    scope = slimgrad.Scope("12MiB", offload=place)
    for stream in (None, side, side, None):  # the stream is looked up each time
        with on(stream if whole_step else None):
            gradient = gradient_of_chain(scope, x, None if whole_step else stream)
        assert torch.equal(gradient, plain)
        assert scope.stats().offloaded_bytes > 0


def test_backward_twice_after_the_scope_has_gone(x, place):
    plain = gradient_of_chain(contextlib.nullcontext(), x)
    loss = chain(slimgrad.Scope("12MiB", offload=place), x)
    gc.collect()
    for retain in (True, False):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=retain)[0], plain)


def events_of(step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as run:
        step()
    return sorted(run.events(), key=lambda event: event.time_range.start)


def pinned_allocations(step):
    return sum(event.name == "aten::empty" and event.concrete_inputs[4] is True for event in events_of(step))


def test_pinned_buffers_are_used_again(x):
    scope = slimgrad.Scope("12MiB", offload="cpu")
    assert pinned_allocations(lambda: gradient_of_chain(scope, x)) > 0
    gradient_of_chain(scope, x)
    assert pinned_allocations(lambda: gradient_of_chain(scope, x)) == 0


def test_pinned_pool_is_bounded(x, monkeypatch):
    monkeypatch.setenv("SLIMGRAD_PINNED_MEMORY", "6MiB")
    plain, scope = gradient_of_chain(contextlib.nullcontext(), x), slimgrad.Scope("min", offload="cpu")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(3):
            assert torch.equal(gradient_of_chain(scope, x), plain)
            assert 0 < scope.stats().offloaded_bytes <= 6 * MIB
    (warning,) = caught
    assert "the pool of 6 MiB is used up" in str(warning.message)


def test_copies_back_are_started_ahead_of_backward(x):
    scope = slimgrad.Scope("12MiB", offload="cpu")
    for _ in range(2):
        gradient_of_chain(scope, x)
    loss = chain(scope, x)
    offloaded = scope.stats().offloaded_bytes // MIB
    links, started_after = 0, []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as run:
        loss.backward()
    for event in sorted(run.profiler.kineto_results.events(), key=lambda event: event.start_ns()):
        links += event.name() == "ErfinvBackward0"
        if event.name() == "aten::copy_" and event.dtypes()[0] == "unsigned char":
            started_after.append(links)
    # The first links are offloaded. Fetched on demand, the first copy would come when backward reaches them.
    assert len(started_after) >= offloaded > 0
    assert started_after[0] < 16 - offloaded
