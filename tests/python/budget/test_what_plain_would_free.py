"""Copies of inputs and probes take memory that plain PyTorch doesn't need. Neither may cost a step its budget."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import peak_of

import slimgrad

pytestmark = [pytest.mark.filterwarnings("error:slimgrad"), pytest.mark.usefixtures("one_thread")]

PLAIN = contextlib.nullcontext()


def cast_batch(scope, dtype):
    """Its peak is in forward, after a cast of an input that autograd doesn't save."""
    x, weight = torch.randn(128, 64), torch.randn(128, 64, dtype=dtype, requires_grad=True)

    def step():
        with scope:
            h = x.to(dtype) * weight
            loss = h.sum() + torch.ones(2**18, dtype=dtype).sum()
            del h
        loss.backward()

    return peak_of(step)


@pytest.mark.parametrize("budget", ["min", "8MiB"])
def test_an_input_is_not_copied_to_replay_a_smaller_result(budget):
    assert cast_batch(slimgrad.Scope(budget), torch.float16) <= cast_batch(PLAIN, torch.float16)


def test_a_planned_step_with_room_drops_the_copy_of_its_first_input():
    scope = slimgrad.Scope("8MiB")
    cast_batch(scope, torch.float64)
    assert cast_batch(scope, torch.float64) <= cast_batch(PLAIN, torch.float64)


def wide_workspace(scope):
    """In float64, a convolution unfolds its input. The loss's probe is short of room by what `held` takes."""
    x, kernel = torch.randn(4, 16, 16, 16, dtype=torch.float64), torch.randn(16, 16, 3, 3, dtype=torch.float64)
    gain, head = (torch.randn(size, dtype=torch.float64, requires_grad=True) for size in ((), (16, 28)))

    def step():
        with scope:
            h = F.conv2d(x * gain, kernel, padding=1) @ head
            held = torch.ones(2**16)
            loss = h.square().mean()
            del h, held
        loss.backward()

    return peak_of(step)


def test_a_probe_does_not_evict_what_has_no_room_to_come_back():
    least = wide_workspace(slimgrad.Scope("min"))
    assert wide_workspace(slimgrad.Scope(least)) <= least
