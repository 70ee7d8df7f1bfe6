"""Entering and leaving a scope in unusual ways, and what a refused forward leaves behind."""

import contextlib
import gc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from exactness import state_of
from support import resident_bytes
from torch import nn

import slimgrad


def is_in_scope():
    return F.dropout(torch.randn(64, 64, requires_grad=True)).grad_fn.name() != "MulBackward0"


@pytest.mark.parametrize("block", ["scope", "inner scope", "paused"])
def test_block_is_left_on_another_thread(block):
    def steps():
        with slimgrad.paused() if block == "paused" else slimgrad.Scope("1GiB"):
            yield torch.randn(64, 64, requires_grad=True).sin().sum()

    outer, stream = contextlib.ExitStack(), steps()
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        if block != "scope":
            first.submit(outer.enter_context, slimgrad.Scope()).result()
        loss = first.submit(next, stream).result()
        assert first.submit(is_in_scope).result() == (block != "paused")
        second.submit(list, stream).result()
        gc.collect()
        assert not second.submit(is_in_scope).result()
        assert first.submit(is_in_scope).result() == (block != "scope")
        first.submit(outer.close).result()
        first.submit(loss.backward).result()
        assert not first.submit(is_in_scope).result()


@pytest.mark.parametrize("entries", ["one for each call", "one for all"])
def test_forwards_without_backward_take_no_more_and_more_memory(entries):
    model = nn.Sequential(*(nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.GELU()) for _ in range(12)))
    scope, x, held = slimgrad.Scope("1GiB"), torch.randn(64, 32), [None]

    def calls(count):
        for _ in range(count):
            with scope if entries == "one for each call" else contextlib.nullcontext():
                held[0] = model(x)

    with scope if entries == "one for all" else contextlib.nullcontext():
        calls(300)
        before = resident_bytes()
        calls(600)
        assert resident_bytes() - before < 16 * 2**20


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.utils.spectral_norm(nn.Linear(64, 256)), nn.BatchNorm1d(256)
        self.instance = nn.InstanceNorm1d(16, track_running_stats=True)
        self.generator = torch.Generator().manual_seed(5)
        self.register_buffer("queue", torch.zeros(1024, 256))
        self.register_buffer("average", torch.zeros(256))

    def forward(self, x):
        h = F.dropout(self.norm(self.first(x.mul_(2))))
        h = self.instance(h.view(-1, 16, 16)).view_as(h) + torch.randn(h.shape, generator=self.generator)
        with torch.no_grad():
            self.queue.copy_(torch.cat([h, self.queue[: -len(h)]]))
            self.average.data = self.average.lerp(h.mean(0), 0.1)
        return (h * self.average.clone() + torch.rand_like(h)).square().mean()


@pytest.mark.parametrize("penalty", [False, True])
def test_refused_forward_leaves_no_trace(penalty):
    def trained(budgets):
        torch.manual_seed(0)
        model, x = Stateful(), torch.randn(256, 64)
        for budget in budgets:
            with contextlib.suppress(slimgrad.BudgetError), slimgrad.Scope(budget) if budget else slimgrad.paused():
                loss = model(x)
                if penalty:
                    loss = loss + torch.autograd.grad(loss, model.norm.weight, create_graph=True)[0].sum()
        loss.backward()
        return x, *state_of(model), model.generator.get_state(), torch.get_rng_state()

    assert all(map(torch.equal, trained([None]), trained(["1KiB", "2KiB", "1GiB"])))


def test_refusal_says_what_was_too_large_to_undo():
    table = torch.zeros(9 * 2**20)
    with pytest.raises(slimgrad.BudgetError, match="also wrote 36 MiB of older tensors"), slimgrad.Scope("1KiB"):
        table.add_(1)
        loss = torch.randn(64, 64, requires_grad=True).sin().sum()
    assert loss.requires_grad


def test_kernel_of_an_extension_may_use_function_transforms():
    @torch.library.custom_op("entries::slope", mutates_args=())
    def slope(x: torch.Tensor) -> torch.Tensor:
        return torch.func.grad(lambda z: z.sin().sum())(x)

    slope.register_autograd(
        lambda ctx, grad: -grad * ctx.saved_tensors[0].sin(),
        setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[0]),
    )
    x = torch.randn(64, 64, requires_grad=True)
    (expected,) = torch.autograd.grad(slope(x * 2).square().sum(), x)
    with slimgrad.Scope("min"):
        loss = slope(x * 2).square().sum()
    assert torch.equal(torch.autograd.grad(loss, x)[0], expected)
