"""Weights, gradients and state that wait in host memory or in a folder, under a limit on the device."""

import contextlib
import copy
import ctypes
import functools
import gc
import io

import pytest
import torch
from on_device import only_free, peak_of
from torch import nn, optim

import slimgrad

MIB = 2**20
ROOM = 8 * MIB  # with gradients and AdamW's state, the model is 48 MiB
pytestmark = pytest.mark.filterwarnings("error:slimgrad")

OPTIMIZERS = {
    "SGD": functools.partial(optim.SGD, lr=0.1, momentum=0.9),
    "AdamW loop": functools.partial(optim.AdamW, foreach=False),
    "AdamW foreach": functools.partial(optim.AdamW, foreach=True),
    "AdamW fused": functools.partial(optim.AdamW, fused=True),
    "Adafactor": optim.Adafactor,
}


@pytest.fixture(autouse=True)
def warmed_up_and_cleaned_up(device):
    model = mlp(device, depth=1)
    train(model, OPTIMIZERS["SGD"], device)  # cuBLAS takes its workspace once
    del model
    yield
    gc.collect()


def mlp(device, depth=12):
    torch.manual_seed(0)
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(512, 512), nn.Tanh()))).to(device)


def train(model, make_optimizer, device, rows=16):
    optimizer = make_optimizer(model.parameters())
    torch.manual_seed(1)
    for batches in (1, 2):
        for _ in range(batches):
            model(torch.randn(rows, 512).to(device)).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=True)
        optimizer.step()
        optimizer.zero_grad()


def weights_of(model):
    return [weight.detach().cpu() for weight in model.parameters()]


def assert_as_plain(device, place, name="AdamW foreach", room=ROOM, rows=16):
    """Returns the statistics of the last step."""
    plain = mlp(device)
    train(plain, OPTIMIZERS[name], device, rows)
    expected = weights_of(plain)
    del plain
    found = []

    def run():
        limit = torch.accelerator.memory_allocated() + room
        with slimgrad.paged(place) if room < 16 * MIB else contextlib.nullcontext():
            model = mlp(device)
        train(slimgrad.slim(model, limit=limit, offload=place), OPTIMIZERS[name], device, rows)
        found.extend([slimgrad.scope_of(model).stats(), *weights_of(model)])

    assert peak_of(run) <= room
    assert all(torch.equal(*pair) for pair in zip(found[1:], expected, strict=True))
    assert found[0].over_budget_bytes == 0
    return found[0]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_host_memory(name, device):
    stats = assert_as_plain(device, "cpu", name)
    assert stats.paged_bytes > 8 * MIB
    assert stats.paged_written_bytes == 0


def test_a_folder(device, tmp_path):
    stats = assert_as_plain(device, tmp_path)
    assert stats.paged_bytes > 32 * MIB
    assert stats.paged_written_bytes > 32 * MIB


def test_host_memory_up_to_its_bound_and_then_the_folder(device, tmp_path, monkeypatch):
    assert assert_as_plain(device, ("cpu", tmp_path)).paged_written_bytes == 0
    monkeypatch.setenv("SLIMGRAD_PINNED_MEMORY", "16MiB")
    gc.collect()
    assert 16 * MIB <= assert_as_plain(device, ("cpu", tmp_path), "AdamW loop").paged_written_bytes <= 36 * MIB


def test_too_little_host_memory_is_an_error_before_any_weight_changes(device, monkeypatch):
    monkeypatch.setenv("SLIMGRAD_PINNED_MEMORY", "24MiB")
    limit = torch.accelerator.memory_allocated() + 16 * MIB
    model = slimgrad.slim(mlp(device), limit=limit, offload="cpu")
    before = weights_of(model)
    with pytest.raises(RuntimeError, match=r"can't page to host memory.*SLIMGRAD_PINNED_MEMORY"):
        train(model, OPTIMIZERS["AdamW loop"], device)
    assert all(torch.equal(*pair) for pair in zip(weights_of(model), before, strict=True))


def test_activations_share_the_room(device):
    stats = assert_as_plain(device, "cpu", room=12 * MIB, rows=512)
    assert stats.paged_bytes > 0
    assert stats.recomputed_bytes + stats.offloaded_bytes > 0


def test_only_as_much_is_paged_as_the_limit_requires(device):
    assert assert_as_plain(device, "cpu", "AdamW loop", room=60 * MIB).paged_bytes == 0
    assert 0 < assert_as_plain(device, "cpu", "AdamW loop", room=44 * MIB).paged_bytes < 16 * MIB


def test_frozen_weights_are_written_once(device, tmp_path):
    limit = torch.accelerator.memory_allocated() + ROOM
    with slimgrad.paged(tmp_path):
        model = mlp(device).requires_grad_(False)
    model[0].bias.requires_grad_()
    train(slimgrad.slim(model, limit=limit, offload=tmp_path), OPTIMIZERS["SGD"], device)
    assert slimgrad.scope_of(model).stats().paged_bytes > 0
    assert slimgrad.scope_of(model).stats().paged_written_bytes == 0


def test_a_model_larger_than_the_device_runs_is_copied_and_is_saved_without_a_scope(device, testdev):
    batch = torch.randn(4, 512).to(device)
    expected = mlp(device)(batch).detach().cpu()
    with only_free(device, 6 * MIB):
        with slimgrad.paged("cpu"):
            model = copy.deepcopy(mlp(device))
        assert torch.equal(model(batch).cpu(), expected)
        assert len({weight.data_ptr() for weight in model.parameters()}) == 24
        torch.save(model.state_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), map_location="cpu")
    assert all(torch.equal(saved[name], weight) for name, weight in mlp("cpu").state_dict().items())


def test_a_write_by_pointer_is_kept_wherever_the_weight_is(device, testdev):
    limit = torch.accelerator.memory_allocated() + ROOM
    model = slimgrad.slim(mlp(device).requires_grad_(False), limit=limit, offload="cpu")
    batch = torch.randn(4, 512).to(device)
    for _ in range(2):
        model(batch)
    torch.accelerator.synchronize()
    for layer in model[::2]:
        ctypes.memset(layer.weight.data_ptr(), 0, layer.weight.nbytes)
    model(batch)
    assert not any(layer.weight.cpu().any() for layer in model[::2])
