"""Running a program with and without checkpoints."""

import pytest
import torch
from support import same_bits
from torch import nn

from slimgrad import checkpoint

both_modes = pytest.mark.parametrize("reentrant", [False, True])


def leaf(*sizes, dtype=torch.float32):
    return torch.randn(*sizes, dtype=dtype, requires_grad=True)


def mlp(width=8):
    return nn.Sequential(nn.Linear(width, 2 * width), nn.Tanh(), nn.Linear(2 * width, width))


def plain(f):
    return f


def assert_as_plain(program, reentrant):
    """`program(wrap)` returns tensors and modules, which must be the same whether or not `wrap` checkpoints."""

    def outcome(wrap):
        torch.manual_seed(0)
        tensors, modules = program(wrap)
        buffers = [buffer for module in modules for buffer in module.buffers()]
        gradients = [parameter.grad for module in modules for parameter in module.parameters()]
        return [*tensors, *buffers, torch.get_rng_state()], gradients

    expected, expected_gradients = outcome(plain)
    actual, gradients = outcome(lambda f: checkpoint(f, reentrant))
    if reentrant:
        expected_gradients = [None] * len(gradients)
    for index, (a, b) in enumerate(zip(actual + gradients, expected + expected_gradients, strict=True)):
        assert same_bits(a, b), f"result {index}: {a} is not {b}"
