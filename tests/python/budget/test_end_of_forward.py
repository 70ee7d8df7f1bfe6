"""What a first step's budget is judged on: what the program holds in backward, and how many backwards come."""

import contextlib
import types
import weakref

import pytest
import random_loops
import torch
import torch.nn.functional as F
from support import peak_of, same_bits
from torch import nn

import slimgrad

pytestmark = [pytest.mark.filterwarnings("error:slimgrad"), pytest.mark.usefixtures("one_thread")]


class Blocks(nn.Module):
    def __init__(self, finish=lambda h: h):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.Sequential(
            *(nn.Sequential(nn.Linear(64, 256), nn.GELU(), nn.Linear(256, 64)) for _ in range(4))
        )
        self.finish = finish

    def forward(self, x):
        return self.finish(self.blocks(x))


X = torch.randn(256, 64, generator=torch.Generator().manual_seed(0))


def chained(model):
    model(X).mean().backward()


def into_a_loss(model):
    loss = F.l1_loss(model(X), X)
    loss.backward()


def loss_of_an_object(model):
    loss = model(X).loss
    loss.backward()


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(X)
    loss.backward()


def held(model):
    out = model(X)
    out.mean().backward()


def held_as_a_view(model):
    out = model(X).view(-1)
    out.mean().backward()


def held_beside_a_sum(model):
    out, total = model(X), X.sum()
    (out.mean() / total).backward()


def summed_outside(model):
    sum(model(X)).backward()


def with_a_cache(h):
    return types.SimpleNamespace(loss=h.mean(), cache=[types.SimpleNamespace(keys=h * 2)])


LOOPS = {
    chained: lambda h: h,
    into_a_loss: lambda h: h,
    loss_of_an_object: with_a_cache,
    under_autocast: torch.mean,
    held: lambda h: h,
    held_as_a_view: lambda h: h,
    held_beside_a_sum: lambda h: h,
    summed_outside: lambda h: (h[0].mean(), h[1].mean()),
}


def peaks(loop, budget):
    model = slimgrad.slim(Blocks(LOOPS[loop]), budget)
    return [model.zero_grad() or peak_of(lambda: loop(model)) for _ in range(2)]


@pytest.mark.parametrize("loop", LOOPS)
def test_what_a_planned_min_step_reaches_is_accepted_for_a_first_step(loop):
    least = peaks(loop, "min")[-1]
    assert max(peaks(loop, least)) <= least


@pytest.mark.parametrize("loop", LOOPS)
def test_less_than_that_is_met_or_refused(loop):
    least = peaks(loop, "min")[-1]
    for budget in (int(share * least) for share in (0.9, 0.93, 0.96, 0.99)):
        with contextlib.suppress(slimgrad.BudgetError):
            assert max(peaks(loop, budget)) <= budget


def test_a_refusal_does_not_keep_the_result():
    results = []
    model = slimgrad.slim(Blocks(lambda h: results.append(weakref.ref(h)) or h), "1KiB")
    with pytest.raises(slimgrad.BudgetError) as refusal:
        chained(model)
    assert refusal.value.__traceback__ is not None
    assert results[0]() is None


def test_a_probe_does_not_read_a_weight_that_has_been_sharded_since():
    x, weight = torch.randn(4, 16, 32, 32, requires_grad=True), torch.randn(16, 16, 3, 3, requires_grad=True)
    plain = peak_of(lambda: torch.autograd.grad(F.conv2d(x, weight).mean(), (x, weight)))
    expected, values = torch.autograd.grad(F.conv2d(x, weight).mean(), x)[0], weight.detach().clone()
    with slimgrad.Scope(2 * plain):
        h = F.conv2d(x, weight)
        weight.untyped_storage().resize_(0)
        loss = h.mean()
    weight.untyped_storage().resize_(values.nbytes)
    weight.data.copy_(values)
    assert same_bits(torch.autograd.grad(loss, x)[0], expected)


def test_losses_that_a_block_leaves_apart_are_refused_with_the_way_out():
    model = Blocks()

    def step(budget):
        with slimgrad.Scope(budget):
            losses = [part.square().mean() for part in model(X).chunk(2)]
        while losses:
            losses.pop().backward(retain_graph=bool(losses))

    with pytest.raises(slimgrad.BudgetError, match=r"2 losses.*sum them inside the scope") as refusal:
        step("1KiB")
    assert peak_of(lambda: step(refusal.value.needed_bytes)) <= refusal.value.needed_bytes


@pytest.mark.parametrize("mixers", [["pool", "pool", "norm", "pool", "pool"], ["sort"] * 4, ["relu"] * 9])
@pytest.mark.parametrize("loop", ["one loss", "two calls", "autocast", "several losses"])
def test_a_first_step_at_the_least_budget_has_plains_gradients(mixers, loop):
    def gradients(scope):
        torch.manual_seed(0)
        model = random_loops.Model(mixers, growth=4, has_loss=loop != "several losses")
        random_loops.LOOPS[loop](model, X, scope)
        return [parameter.grad for parameter in model.parameters()]

    with pytest.raises(slimgrad.BudgetError) as refusal:
        gradients(slimgrad.Scope("1KiB"))
    found = gradients(slimgrad.Scope(refusal.value.needed_bytes))
    assert all(map(same_bits, found, gradients(contextlib.nullcontext())))
