"""Checkpointing, the memory-saving operations and the device helpers on the accelerator."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from exactness import differences, state_of
from on_device import outcome, peak_of
from torch import nn

import slimgrad
from slimgrad import CheckpointConfig, CheckpointedLayer


def offloading():
    config = CheckpointConfig.all()
    config.cpu_offload = True
    return config


WRAPPERS = {
    "checkpoint": slimgrad.checkpoint,
    "layer": lambda function: CheckpointedLayer(function, 0, CheckpointConfig.all()),
    "offloaded": lambda function: CheckpointedLayer(function, 0, offloading()),
}


def assert_as_plain(program, wrap):
    assert differences(outcome(program, lambda function: function), outcome(program, wrap)) == []


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("scoped", [False, True])
def test_second_run_sees_the_first_runs_state(device, wrapper, autocast, scoped):
    def program(wrap):
        block = nn.Sequential(nn.Conv2d(4, 4, 3), nn.BatchNorm2d(4), nn.Dropout(0.3), nn.Tanh()).to(device)
        x = torch.randn(4, 4, 12, 12, device=device, requires_grad=True)
        scope = slimgrad.Scope("min") if scoped else contextlib.nullcontext()
        with scope, torch.autocast(device.type, torch.bfloat16, enabled=autocast):
            loss = wrap(block)(x.sin()).float().sin().sum()
        between = torch.rand(4, device=device)
        loss.backward()
        return [loss, between, x.grad, *state_of(block)]

    assert_as_plain(program, WRAPPERS[wrapper])


@pytest.mark.parametrize("change", ["data", "swap", "input", "unused"])
def test_a_tensor_that_changes_unseen_before_backward(device, change):
    weights = [torch.randn(8, 8, device=device) for _ in range(3)]
    x = torch.randn(4, 8, device=device, requires_grad=True)

    def f(x):
        return (x @ weights[0] + weights[2][0] * 0).sin() + weights[1].sum()

    expected = torch.autograd.grad(f(x).sum(), x)[0]
    y = slimgrad.checkpoint(f)(x)
    if change == "swap":
        weights.reverse()
    else:
        {"data": weights[0], "input": x, "unused": weights[1]}[change].data[3, 5] += 1
    if change == "unused":
        assert torch.equal(torch.autograd.grad(y.sum(), x)[0], expected)
    else:
        with pytest.raises(RuntimeError, match="mismatch between the two runs"):
            y.sum().backward()


def test_a_benchmarked_convolution_that_repeats_is_accepted(device, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)

    def program(wrap):
        block, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.Tanh()).to(device), torch.randn(2, 4, 8, 8, device=device)
        with torch.autograd.set_multithreading_enabled(False):
            wrap(block)(x).sum().backward()
        return state_of(block)

    assert_as_plain(program, slimgrad.checkpoint)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_function_of_cpu_inputs_draws_on_the_accelerator(device, reentrant):
    def program(wrap):
        x = torch.randn(32, 32, requires_grad=True)
        wrap(lambda x: F.dropout(x.to(device), 0.5).sin() * torch.rand(32, device=device))(x).sum().backward()
        return x.grad

    assert_as_plain(program, lambda function: slimgrad.checkpoint(function, reentrant=reentrant))


@pytest.mark.parametrize(
    "view",
    [lambda x: x, lambda x: x.T, lambda x: x[1:, 3::2], lambda x: x[5].expand(7, -1), lambda x: x[:0]],
    ids=["whole", "transposed", "sliced", "expanded", "empty"],
)
def test_an_offloaded_input_comes_back_with_its_strides_and_alignment(device, view):
    seen = []

    def function(x):
        seen.append((x.device, x.shape, x.stride(), x.data_ptr() % 256))
        return F.dropout(x, 0.5).sin()

    def program(wrap):
        x = torch.randn(33, 33, device=device, requires_grad=True)
        wrap(function)(view(x * 2)).sum().backward()
        return x.grad

    assert_as_plain(program, WRAPPERS["offloaded"])
    assert len(seen) == 3 and len(set(seen)) == 1


def test_an_offloaded_input_may_be_written_in_place(device):
    def program(wrap):
        x = torch.randn(32, 32, device=device, requires_grad=True)
        loss = wrap(lambda x: x.mul_(2).sin())(x * 2).sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return x.grad

    assert_as_plain(program, WRAPPERS["offloaded"])


def test_checkpoints_hold_only_their_inputs_and_offloading_not_even_those(device):
    blocks = [nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64)).to(device) for _ in range(8)]
    x = torch.randn(2048, 64, device=device)
    blocks[0](x).sum().backward()  # libraries allocate for good on first use

    def held_inputs(config):
        before = torch.accelerator.memory_allocated()
        loss = slimgrad.CheckpointedSequential(blocks, config)(x).sum()
        assert loss.requires_grad
        return (torch.accelerator.memory_allocated() - before) // x.nbytes

    assert held_inputs(CheckpointConfig.none()) == 23
    assert held_inputs(CheckpointConfig.all()) == 7
    assert held_inputs(offloading()) == 0


def test_an_offloaded_layer_is_driven_by_hand(device):
    block, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh()).to(device), torch.randn(4, 8, device=device)
    layer = CheckpointedLayer(block, 0, offloading())
    layer(x)
    actual = layer.backward(torch.ones_like(x))
    assert torch.equal(actual, torch.autograd.grad(block(x.requires_grad_()).sum(), x)[0])


@pytest.mark.parametrize("training", [False, True])
def test_converted_layers_are_exact_and_hold_less(device, training):
    def stage():
        return [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.2)]

    plain = nn.Sequential(*(layer for _ in range(6) for layer in stage()), nn.MaxPool2d(2))
    plain.to(device).train(training).requires_grad_(False)
    converted = slimgrad.nn.convert_to_memory_saving(copy.deepcopy(plain))
    x = torch.randn(16, 8, 32, 32, device=device, requires_grad=True)

    def program(model):
        return [*torch.autograd.grad(model(x).sin().sum(), x), *model.buffers()]

    assert differences(outcome(program, plain), outcome(program, converted)) == []
    assert peak_of(lambda: program(converted)) < 0.7 * peak_of(lambda: program(plain))


def test_auto_device_module_brings_its_inputs_along(device):
    class Sum(nn.Linear):
        def forward(self, x, *, extra):
            return super().forward(x + extra["terms"][0]), extra["name"]

    model = slimgrad.AutoDeviceModule(Sum(4, 2), device.type)
    x = torch.randn(3, 4, requires_grad=True)
    result, name = model(x, extra={"terms": [torch.ones(4)], "name": "a"})
    result.sum().backward()
    assert model.device == result.device == slimgrad.get_module_device(model) == device
    assert name == "a" and x.grad.is_cpu
    assert model.cpu().device == model(x.to(device), extra={"terms": [x], "name": ""})[0].device == torch.device("cpu")
    assert nn.Sequential(model).to(device)[0].device == device
    with pytest.raises(RuntimeError, match="doesn't exist"):
        model.set_device(f"{device.type}:{torch.accelerator.device_count()}")


def test_casts_go_there_and_back(device):
    data = {"image": torch.randn(2, 3, 4, 4), "rest": (torch.arange(3), "text")}
    there = slimgrad.device.Device(device.type)(data)
    assert there["image"].device == there["rest"][0].device == device and data["image"].is_cpu
    back = slimgrad.device.CPU(torch.channels_last)(there)
    assert torch.equal(back["image"], data["image"]) and back["rest"][1] == "text"
    assert back["image"].is_contiguous(memory_format=torch.channels_last)
    if device.type == "cuda":
        assert torch.equal(slimgrad.device.CUDA(non_blocking=True)(data["image"].pin_memory()), there["image"])


def test_a_cast_to_the_cpu_is_complete_on_return(device):
    arriving = torch.arange(1024.0).pin_memory().to(device, non_blocking=True)
    assert torch.equal(slimgrad.device.CPU()(arriving), torch.arange(1024.0))
