"""Custom autograd functions and extensions' operators: which run twice, and which never do."""

import contextlib
import ctypes
import functools
import random

import numpy as np
import pytest
import torch
import torchvision
from exactness import MODES, assert_exact, never_replayed, scope_for
from numpy.random import rand
from support import peak_of

import slimgrad

N = 160
CALLS = []
COUNTER = torch.zeros(())
SCALE = 0.5


def by_pointer(values):
    """A new tensor that a kernel has written, as Triton's do."""
    result = torch.empty_like(values, memory_format=torch.contiguous_format)
    ctypes.memmove(result.data_ptr(), values.contiguous().data_ptr(), result.nbytes)
    return result


def function(forward):
    """Its backward is that of `x.sin()`, whatever `forward(ctx, x, *options)` computes."""

    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0].cos(), *[None] * (len(ctx.needs_input_grad) - 1)

    members = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type(forward.__name__, (torch.autograd.Function,), members).apply


def with_operators(ctx, x):
    CALLS.append(1)  # it needn't run twice: its operators are recorded
    ctx.save_for_backward(x)
    return x.sin()


def writes_by_pointer(ctx, x, scale=SCALE):
    ctx.save_for_backward(x)
    ctx.scale = scale
    return by_pointer(x.sin() * scale)


def reads_by_pointer(ctx, x):
    ctx.save_for_backward(x)
    result = torch.empty_like(x)
    np.sin(x.detach().numpy(), out=result.numpy())
    return result


def saves_its_own(ctx, x):
    ctx.save_for_backward(by_pointer(x * 2))
    return x.sin()


def draws(ctx, x):
    ctx.save_for_backward(x)
    return by_pointer(x.sin() + torch.randn_like(x) * torch.nn.functional.dropout(torch.ones_like(x)))


@torch.amp.custom_fwd(device_type="cpu")
def decorated(ctx, x):
    ctx.save_for_backward(x)
    return by_pointer(x.sin())


def appends(ctx, x):
    CALLS.append(1)
    return writes_by_pointer(ctx, x)


def counts_in_a_helper(ctx, x):
    ctx.save_for_backward(x)
    return by_pointer(counted(x))


def counted(x):
    counted.calls += 1
    return x.sin()


counted.calls = 0


def counts_in_a_tensor(ctx, x):
    COUNTER.add_(1)
    ctx.save_for_backward(x)
    return by_pointer(x.sin())


def counts_in_an_argument(ctx, x, counter):
    counter.numpy()[...] += 1
    ctx.save_for_backward(x)
    return by_pointer(x.sin())


def appends_to_an_argument(ctx, x, calls):
    calls.append(1)
    ctx.save_for_backward(x)
    return by_pointer(x.sin())


def draws_in_python(ctx, x):
    ctx.save_for_backward(x)
    return by_pointer(x.sin() * random.random())


def draws_in_numpy(ctx, x):
    ctx.save_for_backward(x)
    return by_pointer(x.sin() * np.random.rand())


def draws_from_an_imported_name(ctx, x):
    ctx.save_for_backward(x)
    return by_pointer(x.sin() * rand())


class Log:
    lines = CALLS

    @staticmethod
    def add():
        Log.lines.append(1)


def logs_in_a_class(ctx, x):
    Log.add()
    return writes_by_pointer(ctx, x)


def leaves_padding(ctx, x):
    result, padded = x.sin(), torch.empty(N + 1, N)
    padded.numpy()[:N] = x.detach().numpy()
    ctx.save_for_backward(x, padded)
    return result


def overwrites_its_input(ctx, x):
    result = by_pointer(x.sin())
    x.detach().numpy()[...] *= 2
    ctx.save_for_backward(x)
    return result


RECOMPUTED = [with_operators, writes_by_pointer, reads_by_pointer, saves_its_own, draws, decorated, leaves_padding]
NEVER_TWICE = [
    *(appends, counts_in_a_helper, counts_in_a_tensor, counts_in_an_argument, appends_to_an_argument),
    *(draws_in_python, draws_in_numpy, draws_from_an_imported_name, logs_in_a_class, overwrites_its_input),
]


def chain(scope, link, links=12):
    """The gradient, and every kind of state that a link may touch."""
    CALLS.clear()
    counted.calls = COUNTER.zero_().item()
    random.seed(0)
    np.random.seed(0)
    x = torch.randn(N, N, requires_grad=True)
    with scope:
        h = x
        for _ in range(links):
            h = link(h + 1).cos()
        loss = h.sum()
        del h
    loss.backward()
    return x.grad, torch.tensor([len(CALLS), counted.calls, COUNTER.item(), random.random(), np.random.rand()])


def link_of(forward):
    apply = function(forward)
    extra = {counts_in_an_argument: [COUNTER], appends_to_an_argument: [CALLS]}.get(forward, [])
    return lambda h: apply(h, *extra)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("forward", RECOMPUTED + NEVER_TWICE, ids=lambda forward: forward.__name__)
def test_function_is_exact_and_has_its_effects_once(forward, mode):
    scope = assert_exact(functools.partial(chain, link=link_of(forward)), mode)
    assert scope.stats().plain_saved_bytes >= 12 * N * N * 4
    if mode == "everything" and forward in RECOMPUTED:
        assert scope.stats().kept_bytes <= N * N * 4
    elif mode == "everything":
        assert "its code may have side effects" in scope.explain()


@pytest.mark.parametrize("forward", RECOMPUTED, ids=lambda forward: forward.__name__)
def test_function_meets_half_of_plains_peak(forward):
    link = link_of(forward)
    budget = peak_of(lambda: chain(contextlib.nullcontext(), link, 24)) // 2
    scope = slimgrad.Scope(budget)
    assert peak_of(lambda: chain(scope, link, 24)) <= budget + N * N * 4  # with the leaf


def test_what_a_function_with_effects_saves_is_offloaded(tmp_path):
    scope = slimgrad.Scope(12 * N * N * 4, offload=tmp_path)
    expected, actual = (torch.manual_seed(0) and chain(s, link_of(appends), 24) for s in (slimgrad.paused(), scope))
    assert all(map(torch.equal, expected, actual))
    assert scope.stats().offloaded_bytes > 0
    assert scope.stats().over_budget_bytes == 0


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("way", ["operator", "pointer"])
def test_backward_overwrites_what_it_saved_while_replays_still_need_it(way, mode):
    class Gate(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            (x,) = ctx.saved_tensors
            if way == "operator":
                return x.cos_().mul_(grad)
            x.detach().numpy()[...] = (x.cos() * grad).numpy()
            return x

    def program(scope):
        x = torch.randn(N, N, requires_grad=True)
        with scope:
            h = never_replayed(x)
            loss = (h * 3).sin().sum() + Gate.apply(h).square().sum()
            del h
        loss.backward()
        return x.grad

    assert_exact(program, mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("holder", ["program", "retained graph"])
@pytest.mark.parametrize("has_graph", [False, True])
def test_saved_tensor_that_backward_returns_does_not_become_a_leafs_grad(has_graph, holder, mode):
    class WithGradient(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, gradient):
            ctx.save_for_backward(gradient)
            return x.sum()

        @staticmethod
        def backward(ctx, grad):
            return ctx.saved_tensors[0], None

    def program(scope):
        x, other = torch.randn(N, N, requires_grad=True), torch.nn.Parameter(torch.randn(N, N), has_graph)
        with scope:
            gradient = other + 1
            first, second = (WithGradient.apply(x + 0, gradient) for _ in range(2))
        if holder == "retained graph":
            gradient, second = other, first
        for loss in first, second:
            loss.backward(retain_graph=first is second)
        return x.grad, gradient

    assert_exact(program, mode)


def test_saved_tensors_keep_their_attributes_and_version_checks():
    class Scaled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight, other):
            ctx.save_for_backward(x, weight, other)
            return x * weight

        @staticmethod
        def backward(ctx, grad):
            x, weight, _ = ctx.saved_tensors
            return grad * x.scale * weight.scale, None, None

    x, weight = torch.ones(N, N, requires_grad=True), torch.nn.Parameter(torch.ones(N, N))
    weight.scale = 2
    with scope_for("everything"):
        h, other = x * 1, x * 2
        h.scale = 3
        loss = Scaled.apply(h, weight, other).sum()
    assert torch.equal(torch.autograd.grad(loss, x, retain_graph=True)[0], torch.full((N, N), 6.0))
    other.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_function_that_turns_out_different_is_an_error(monkeypatch):
    def reads_a_global(ctx, x):
        ctx.save_for_backward(x)
        return by_pointer(x.sin() * SCALE)

    with scope_for("everything"):
        loss = function(reads_a_global)(torch.randn(N, N, requires_grad=True) + 1).cos().sum()
    monkeypatch.setitem(globals(), "SCALE", 0.25)
    with pytest.raises(RuntimeError, match="slimgrad: reads_a_global gave other bits"):
        loss.backward()


def extension(name, kernel, effect=False):
    operator = torch.library.custom_op(f"custom_code::{name}", kernel, mutates_args=(), schema="(Tensor x) -> Tensor")
    operator.register_autograd(lambda ctx, grad: grad)
    if effect:
        operator.register_effect(torch.library.EffectType.ORDERED)
    return operator


BOXES = torch.tensor([[0, 1.0, 2, 100, 125]])
REPLAYED_EXTENSIONS = {
    "by pointer": extension("by_pointer", lambda x: by_pointer(x)),
    "draws": extension("draws", lambda x: x + torch.rand(N, N)),
    "roi_align": lambda h: torchvision.ops.roi_align(h[None, None], BOXES, N)[0, 0],
}
KEPT_EXTENSIONS = {
    "ordered effect": extension("logs", lambda x: CALLS.append(1) or x * 2, effect=True),
    "writes a global tensor": extension("counts", lambda x: x + COUNTER.add_(1)),
    "writes its input": extension("scales", lambda x: torch.from_numpy(np.negative(x.numpy(), out=x.numpy())) * 2),
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", REPLAYED_EXTENSIONS | KEPT_EXTENSIONS)
def test_extension_is_replayed_only_if_it_just_computes(name, mode):
    scope = assert_exact(functools.partial(chain, link=(REPLAYED_EXTENSIONS | KEPT_EXTENSIONS)[name], links=4), mode)
    if mode == "everything":
        assert (scope.stats().kept_bytes <= N * N * 4) == (name in REPLAYED_EXTENSIONS)


def test_extension_that_does_not_repeat_is_an_error():
    drifts = extension("drifts", lambda x: x * random.random())
    with pytest.raises(RuntimeError, match="slimgrad: custom_code::drifts gave other bits"):
        chain(scope_for("everything"), drifts, links=2)
