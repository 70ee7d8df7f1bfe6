"""Short programs that must give plain PyTorch's bits on the accelerator."""

import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from exactness import MODES, scope_for, state_of
from on_device import assert_exact
from torch import nn

import slimgrad

PROGRAMS = {}


def program(function):
    PROGRAMS[function.__name__] = function
    return function


def leaf(device, *shape):
    return torch.randn(shape or (64, 64), device=device, requires_grad=True)


def gradients(loss, *leaves):
    return [loss, *torch.autograd.grad(loss, leaves)]


def trained(scope, model, batch, autocast=False):
    with scope, torch.autocast(batch.device.type, torch.bfloat16, enabled=autocast):
        loss = model(batch).float().square().mean()
    loss.backward()
    return [loss, *state_of(model)]


def small_convolutional(device):
    layers = [nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2), nn.Dropout2d(0.2)]
    layers += [nn.Conv2d(8, 8, 3), nn.BatchNorm2d(8), nn.ReLU6(inplace=True), nn.AvgPool2d(2), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(72, 5)).to(device), torch.randn(4, 3, 18, 18, device=device)


@program
def convolutional(scope, device):
    return trained(scope, *small_convolutional(device))


@program
def channels_last_under_autocast(scope, device):
    model, batch = (part.to(memory_format=torch.channels_last) for part in small_convolutional(device))
    return trained(scope, model, batch, autocast=True)


@program
def frozen_convolutional(scope, device):
    model, batch = small_convolutional(device)
    model.eval().requires_grad_(False)
    with scope:
        loss = model(batch.requires_grad_()).sum()
    return gradients(loss, batch)


@program
def transformer_under_autocast(scope, device):
    model = nn.TransformerEncoderLayer(32, 2, 64, activation="gelu", batch_first=True).to(device)
    return trained(scope, model, torch.randn(2, 24, 32, device=device), autocast=True)


@program
def attention_with_dropout(scope, device):
    x = leaf(device, 2, 2, 32, 16)
    with scope:
        y = x.sin().bfloat16()
        loss = F.scaled_dot_product_attention(y, y * 2, y * 3, dropout_p=0.3, is_causal=True).sin().sum()
    return gradients(loss, x)


@program
def recurrent(scope, device):
    weight, state = leaf(device), leaf(device)
    with scope:
        hidden = state
        for _ in range(12):
            hidden = torch.tanh(hidden @ weight / 8) * torch.sigmoid(hidden)
    return gradients(hidden.sum(), weight, state)


@program
def dropouts(scope, device):
    x = leaf(device)
    with scope:
        y = F.dropout(x.sin().T, 0.3).sin()
        y = F.dropout(y * 2, 0.1, inplace=True).sin()
        loss = F.alpha_dropout(y, 0.2, training=True).sin().sum()
    return gradients(loss, x)


@program
def second_derivative_through_dropout_and_pooling(scope, device):
    x = leaf(device, 2, 4, 16, 16)
    with scope:
        y = F.max_pool2d(F.dropout(x.sin(), 0.3).relu(), 2).sin().sum()
        loss = torch.autograd.grad(y, x, create_graph=True)[0].square().sum()
    return gradients(loss, x)


@program
def noise_from_two_generators(scope, device):
    x, generator = leaf(device), torch.Generator(device).manual_seed(3)
    with scope:
        y = x * torch.empty_like(x).normal_(generator=generator)
        loss = (y.sin() * torch.empty_like(x).uniform_() * torch.rand_like(x)).sin().sum()
    between = torch.rand(8, device=device)
    return [*gradients(loss, x), between, generator.get_state()]


@program
def scalars_and_draws_on_the_cpu(scope, device):
    x, gain = leaf(device), torch.tensor(0.5, requires_grad=True)
    with scope:
        y = x.sin()
        y = (y * torch.empty(()).uniform_() * gain.exp()).sin()
        y = (y * F.dropout(gain * 2, 0.01) + torch.ones(64).normal_().to(device)).sin()
        loss = (y + torch.full((), 2.0).to(device)).sin().sum()
    return gradients(loss, x, gain)


@program
def there_and_back(scope, device):
    x, weight = leaf("cpu"), leaf(device)
    with scope:
        y = (x.sin().sin().to(device) @ weight).sin().sin()
        y = y.cpu().sin().sin().to(device, torch.float64).sin()
        loss = y.sin().sum()
    return gradients(loss, x, weight)


@program
def input_that_arrives_late_and_is_refilled(scope, device):
    weight, host = leaf(device), torch.randn(64, 64).pin_memory()
    with scope:
        loss = (host.to(device, non_blocking=True).sin() @ weight).sin().sum()
    torch.accelerator.synchronize()
    host.zero_()
    return gradients(loss, weight)


@program
def sources_change_before_backward(scope, device):
    x, bias, index = leaf(device), torch.randn(65, device=device)[1:], torch.arange(64, device=device)
    with scope:
        loss = ((x + bias).sin() + x.detach()[index]).sin().sum()
    bias.data.add_(1)
    index.zero_()
    return gradients(loss, x)


@program
def data_is_assigned_to_a_saved_activation(scope, device):
    x = leaf(device)
    with scope:
        y = x * 2
        loss = y.sin().sum()
    y.data = torch.ones_like(y)
    return gradients(loss, x)


@program
def weight_is_freed_and_gathered_again(scope, device):
    x, weight = leaf(device), leaf(device)
    shard, size = weight.detach().clone(), weight.nbytes

    def gather(_):
        weight.untyped_storage().resize_(size)
        weight.data.copy_(shard)

    with scope:
        y = (x.sin() @ weight).sin()
        weight.untyped_storage().resize_(0)
        y.register_hook(gather)
        loss = (y * 2).sin().sum()
        del y
    return gradients(loss, x)


@program
def weight_is_freed_and_refilled_after_the_scope(scope, device):
    x, weight = leaf(device), leaf(device, 64, 128)
    shard, size = weight.detach().clone(), weight.nbytes
    with scope:
        loss = ((x.sin() @ weight).sin() * 2).sin().sum()
    weight.untyped_storage().resize_(0)
    torch.full_like(shard, float("nan"))
    weight.untyped_storage().resize_(size)
    weight.data.copy_(shard)
    return gradients(loss, x)


@program
def encoder_changes_before_the_backward_of_its_probe(scope, device):
    results = []
    for bumps_version in (False, True):  # a fused optimiser doesn't
        x, encoder, probe = leaf(device), leaf(device), leaf(device)
        with scope:
            features = x @ encoder
            own, loss = features.sum(), ((features.detach() * 2) @ probe).sin().sum()
            del features
        own.backward(retain_graph=True)
        (encoder.detach() if bumps_version else encoder.data).add_(1)
        results += gradients(loss, probe)
    return results


@program
def branch_on_another_stream(scope, device):
    x, main, side = leaf(device), torch.accelerator.current_stream(), torch.Stream()
    with scope:
        y = x.sin() * 2
        side.wait_stream(main)
        with side:
            branch = (y * 3).sin().relu() * 2
        trunk = (y * 4).sin()
        main.wait_stream(side)
        loss = (trunk * branch).sin().sum() + y.sin().sum()
        del y, branch, trunk
    return gradients(loss, x)


@program
def whole_step_on_another_stream(scope, device):
    x, main, side = leaf(device), torch.accelerator.current_stream(), torch.Stream()
    side.wait_stream(main)
    with scope, side:
        y = (x.sin() * 2).sin().relu()
        loss = (y * 2).sin().sum()
        del y
    main.wait_stream(side)
    return gradients(loss, x)


@program
def cross_entropy_and_two_backwards(scope, device):
    x, target = leaf(device), torch.randint(64, (64,), device=device)
    with scope:
        loss = F.cross_entropy(x.sin() * 3, target)
        loss.backward(retain_graph=True)
    loss.backward()
    return [loss, x.grad]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", PROGRAMS)
def test_program_is_exact(device, name, mode):
    assert_exact(lambda scope: PROGRAMS[name](scope, device), mode, verify=mode == "min")


@pytest.mark.parametrize(
    ("name", "treatment"),
    [
        ("convolutional", "recomputed_bytes"),
        ("convolutional", "packed_bytes"),
        ("frozen_convolutional", "dropped_bytes"),
        ("dropouts", "packed_bytes"),
        ("noise_from_two_generators", "recomputed_bytes"),
        ("transformer_under_autocast", "recomputed_bytes"),
        ("there_and_back", "recomputed_bytes"),
        ("whole_step_on_another_stream", "recomputed_bytes"),
    ],
)
def test_program_saves_memory(device, name, treatment):
    scope = assert_exact(lambda scope: PROGRAMS[name](scope, device), "everything", runs=1)
    assert getattr(scope.stats(), treatment) > 0


def test_what_may_not_repeat_on_a_gpu_is_kept(device):
    x = leaf(device, 2, 8, 16, 16)

    def run(scope):
        with scope:
            y = x.sin()
            loss = y.cumsum(1).sin().sum()
        return gradients(loss, x)

    assert assert_exact(run, "everything").stats().recomputed_ops == 0


def test_a_dropped_graph_gives_back_every_byte(device):
    model, batch = small_convolutional(device)
    slimgrad.slim(model, "min")(batch)
    gc.collect()
    before = torch.accelerator.memory_allocated()
    gc.disable()
    try:
        model(batch)
        assert torch.accelerator.memory_allocated() == before
    finally:
        gc.enable()


def test_a_change_in_place_is_pytorchs_error(device):
    x = leaf(device)
    with slimgrad.Scope("min"):
        y = x.sin()
        loss = y.sin().sum()
        y.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_replay_that_differs_is_an_error_by_the_end_of_backward(device):
    @torch.library.custom_op("on_device::drifts", mutates_args=())
    def drifts(x: torch.Tensor) -> torch.Tensor:
        return x * next(factors)

    drifts.register_autograd(lambda ctx, grad: grad)
    factors, weight = itertools.count(1), nn.Parameter(leaf(device, 256, 256))
    with scope_for("everything"):
        loss = drifts(weight.sin()).cos().sum()
    with pytest.raises(RuntimeError, match="on_device::drifts gave other bits"):
        loss.backward()


def test_graph_that_the_devices_thread_builds_is_recomputed(device):
    def program(scope):
        weight = nn.Parameter(leaf(device, 256, 256))
        with scope:
            (slope,) = torch.autograd.grad(weight.sin().sin().sin().sum(), weight, create_graph=True)
            loss = slope.square().sum()
        return gradients(loss, weight)

    stats = assert_exact(program, "everything").stats()
    assert stats.recomputed_bytes > 2 * 256 * 256 * 4  # forward itself saves two tensors
