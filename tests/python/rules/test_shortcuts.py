"""Replays that skip work."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from exactness import assert_exact, scope_for

import slimgrad

LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "strided": lambda x: x.transpose(2, 3),
    "flat": lambda x: x.flatten(0, 2)[:, :1].expand(-1, x.shape[1]).contiguous(),
    "one pixel": lambda x: x[:, :, :1, :1].contiguous(),
}
TYPES = [(torch.float32,) * 2, (torch.float64,) * 2, (torch.bfloat16,) * 2, (torch.bfloat16, torch.float32)]
NORMS = 8


def normalise(scope, x, weight, bias):
    with scope:
        h = x * 3 + 1
        for _ in range(NORMS):
            h = F.batch_norm(h, None, None, weight, bias, training=True).sin()
        loss = h.sum()
        del h
    return torch.autograd.grad(loss, x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("dtype", "weight_dtype"), TYPES)
def test_batch_norm_replayed_from_its_statistics_has_the_same_bits(layout, dtype, weight_dtype):
    for channels, affine in itertools.product((3, 37), (True, False)):

        def program(scope, channels=channels, affine=affine):
            x = LAYOUTS[layout](torch.randn(257, channels, 3, 5, dtype=dtype)).requires_grad_()
            parameters = torch.randn(2, channels, dtype=weight_dtype) if affine else (None, None)
            return normalise(scope, x, *parameters)

        assert assert_exact(program, "min").stats().recomputed_ops >= NORMS // 2


def training_flags(step):
    """Of each batch norm that runs. A replay from the statistics runs as in evaluation."""
    with torch.profiler.profile(record_shapes=True) as run:
        step()
    return [event.concrete_inputs[5] for event in run.events() if event.name == "aten::native_batch_norm"]


@pytest.mark.parametrize("channels", [8, 512])
def test_batch_norm_statistics_are_not_computed_again(channels):
    x, scope = torch.randn(8, channels, 16, 16, requires_grad=True), slimgrad.Scope("min")
    normalise(scope, x, None, None)
    training = training_flags(lambda: normalise(scope, x, None, None))
    assert training.count(True) == NORMS
    assert training.count(False) >= NORMS // 2


def test_without_a_budget_a_batch_norms_statistics_are_kept_for_its_replay():
    block = [torch.nn.Conv2d(512, 512, 1), torch.nn.BatchNorm2d(512), torch.nn.ReLU()]
    model = slimgrad.slim(torch.nn.Sequential(*block * 4))
    training = training_flags(lambda: model(torch.randn(4, 512, 16, 16)).sum().backward())
    assert training.count(True) == 4
    assert training.count(False) >= 2


ACTIVATIONS = [F.hardsigmoid, F.hardswish, F.relu6, F.mish, F.silu]


def activate(scope, x, activation, part=lambda h: h):
    """Backward needs both what the activation overwrites and its result."""
    with scope:
        h = x.sin() * 3
        activation(part(h), inplace=True)
        loss = h.sin().sum()
        del h
    return torch.autograd.grad(loss, x)


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_in_place_activation_replayed_into_other_memory_has_the_same_bits(activation, dtype):
    parts = [lambda h: h, lambda h: h.transpose(0, -1), lambda h: h[1:], lambda h: h[::2]]
    for layout, part in itertools.product(LAYOUTS.values(), parts):

        def program(scope, layout=layout, part=part):
            return activate(scope, layout(torch.randn(257, 37, 3, 5, dtype=dtype)).requires_grad_(), activation, part)

        assert assert_exact(program, "everything").stats().recomputed_ops >= 2


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_an_in_place_activations_replay_makes_no_copy_of_its_input(activation):
    x, scope = torch.randn(256, 256, requires_grad=True), scope_for("everything")
    with torch.profiler.profile(record_shapes=True) as run:
        activate(scope, x, activation)
    assert scope.stats().recomputed_bytes == 2 * x.nbytes
    assert [x.nbytes] not in [event.input_shapes[0] for event in run.events() if event.name == "aten::clone"]
