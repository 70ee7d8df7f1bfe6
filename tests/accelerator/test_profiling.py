import contextlib

import pytest
import torch
from exactness import differences
from on_device import only_free, peak_of
from torch import nn

import slimgrad


def training(device):
    """A model, its optimiser, and a function from a batch size and a scope to a step."""
    torch.manual_seed(0)
    layers = [layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.Tanh(), nn.Dropout(0.1))]
    model = nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)

    def make_step(size, scope=None):
        batch = torch.randn(size, 32, 64).to(device)

        def step():
            with scope or contextlib.nullcontext():
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()

        return step

    return model, optimizer, make_step


def test_profile_measures_the_device_and_trains_one_step(device):
    twin, _, make_step = training(device)
    expected_peak = peak_of(make_step(16))
    model, optimizer, make_step = training(device)
    step = make_step(16)
    torch.accelerator.reset_peak_memory_stats()
    report = slimgrad.profile(step, model=model, optimizer=optimizer)
    assert report.peak_bytes == pytest.approx(expected_peak, rel=0.05)
    assert report.weight_bytes == report.optimizer_bytes == 12 * 65 * 64 * 4
    assert differences(*([weight.cpu() for weight in each.parameters()] for each in (twin, model))) == []

    forecast = report.forecasts[2]
    step = make_step(16, slimgrad.Scope(forecast.budget))
    step()
    assert forecast.peak_bytes == pytest.approx(peak_of(step), rel=0.05)


def test_largest_batch_fits_the_device(device):
    _, _, make_step = training(device)
    make_step(2)()  # libraries take their workspaces
    with only_free(device, 24 * 2**20):
        found = slimgrad.largest_batch(make_step)
        assert found.slim > found.plain > 0
        make_step(found.plain)()
        make_step(found.slim, slimgrad.Scope(limit="auto"))()
        with pytest.raises(torch.OutOfMemoryError):
            make_step(found.plain * 3 // 2)()
        with pytest.raises(torch.OutOfMemoryError):
            make_step(found.slim * 3 // 2, slimgrad.Scope(limit="auto"))()
