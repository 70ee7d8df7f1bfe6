"""Whatever peak a checkpoint around each block reaches is met as a budget, exactly."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from exactness import state_of
from support import peak_of
from torch import nn
from torch.utils.checkpoint import checkpoint

import slimgrad

ROWS, WIDE = 256, 256
ORDER = torch.randperm(ROWS, generator=torch.Generator().manual_seed(0))
REPEATS = torch.randint(ROWS, (ROWS,), generator=torch.Generator().manual_seed(0))


class Tagged(torch.Tensor):
    """Carries an attribute through every function, as MONAI's MetaTensor does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, Tagged):
            result.meta = {"made by": function}
        return result


def in_halves(h):
    out = torch.empty_like(h)
    out[:, ::2], out[:, 1::2] = h[:, : WIDE // 2].sin(), h[:, WIDE // 2 :].tanh()
    return out


def scaled_without_grad(h):
    with torch.no_grad():
        scale = h.abs().add(1).rsqrt()
    return h * scale


def rotated(h):
    pairs = torch.view_as_complex(h.view(ROWS, -1, 2))
    return torch.view_as_real(pairs * torch.polar(torch.ones(WIDE // 2), torch.arange(WIDE / 2))).flatten(1).tanh()


MIDDLES = {
    "sort": lambda h: h.sort().values.tanh(),
    "top-k": lambda h: torch.zeros_like(h).scatter(1, *reversed(h.topk(64))).tanh(),
    "scan": lambda h: (h.cumsum(1) / 16).tanh(),
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h) * 0.5).tanh(),
    "index_add_": lambda h: torch.zeros_like(h).index_add_(0, REPEATS, h[REPEATS]).tanh(),
    "a permutation undone": lambda h: torch.empty_like(h).index_copy_(0, ORDER, h[ORDER]).tanh(),
    "masked assignment": lambda h: h.index_put((h < -1,), torch.zeros(())).tanh(),
    "filled in halves": in_halves,
    "randn_like": lambda h: (h + torch.randn_like(h)).tanh(),
    "bernoulli": lambda h: (h * torch.bernoulli(h.detach().sigmoid())).tanh(),
    "special": lambda h: F.logsigmoid(torch.special.ndtr(h)),
    "no_grad": scaled_without_grad,
    "complex": rotated,
}
SETUPS = ["autocast, frozen", "weight norm", "merged weights", "subclass"]


class Model(nn.Module):
    def __init__(self, case):
        super().__init__()
        width = 128 if case in SETUPS else 32
        self.case, self.call = case, lambda block, *arguments: block(*arguments)
        self.first = nn.Linear(32, width)
        self.ups = nn.ModuleList(nn.Linear(width, WIDE) for _ in range(12))
        self.downs = nn.ModuleList(nn.Linear(WIDE, width) for _ in range(12))
        self.low_rank = nn.Parameter(torch.randn(WIDE + width, 2) / 10)
        if case in ("autocast, frozen", "merged weights"):
            self.ups.requires_grad_(False), self.downs.requires_grad_(False)
        for layer in self.ups if case == "weight norm" else []:
            nn.utils.parametrizations.weight_norm(layer)

    def block(self, x, up, down):
        if self.case == "merged weights":
            return x + down(F.linear(x, up.weight + self.low_rank[:WIDE] @ self.low_rank[WIDE:].t()).tanh())
        return x + 0.1 * down(MIDDLES.get(self.case, F.gelu)(up(x)))

    def forward(self, x):
        with torch.autocast("cpu", torch.bfloat16, enabled=self.case == "autocast, frozen"):
            x = self.first(x.as_subclass(Tagged) if self.case == "subclass" else x)
            for up, down in zip(self.ups, self.downs, strict=True):
                x = self.call(self.block, x, up, down)
            return x.float().square().mean()


def checkpointed(block, *arguments):
    return checkpoint(block, *arguments, use_reentrant=False)


def measure(model, x, steps=2):
    """The highest peak, with gradients that exist already, and those of the last step."""
    peaks = []
    for _ in range(steps):
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None
        torch.manual_seed(1)
        peaks.append(peak_of(lambda: model(x).backward()))
    return max(peaks), [tensor for tensor in state_of(model) if tensor is not None]


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize("case", [*MIDDLES, *SETUPS])
def test_checkpoints_peak_is_met(case):
    model, x = Model(case), torch.randn(ROWS, 32)
    direct, (plain_peak, expected) = model.call, measure(model, x, 1)
    model.call = checkpointed
    budget, _ = measure(model, x, 1)
    assert budget < 0.6 * plain_peak
    model.call = direct
    peak, actual = measure(slimgrad.slim(model, budget), x)
    assert peak <= budget
    assert all(map(torch.equal, expected, actual))


CHECKPOINTS = {
    "torch": checkpointed,
    "reentrant": lambda block, *arguments: checkpoint(block, *arguments, use_reentrant=True),
    "slimgrad": lambda block, *arguments: slimgrad.checkpoint(block)(*arguments),
}


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_model_with_checkpoints_gets_smaller_and_never_larger(kind):
    model, x = Model("subclass"), torch.randn(4 * ROWS, 32)
    model.case, model.call = "gelu", CHECKPOINTS[kind]
    alone, expected = measure(model, x)
    for budget, most in [(None, alone), (alone, alone), (int(0.8 * alone),) * 2, ("min", 0.8 * alone)]:
        peak, actual = measure(slimgrad.slim(model, budget), x)
        assert peak <= most, budget
        assert all(map(torch.equal, expected, actual))


@pytest.mark.filterwarnings("error:slimgrad")
def test_budget_foresees_the_second_run_of_a_checkpoint():
    block = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(WIDE, WIDE), nn.Tanh())))
    x = torch.randn(4 * ROWS, WIDE, requires_grad=True)

    def step(budget):
        with slimgrad.Scope(budget):
            loss = checkpointed(block, x * 2).sum()
        loss.backward()

    with pytest.raises(slimgrad.BudgetError) as refused:
        step(12 * x.nbytes)  # enough for forward, and for any one operator
    assert peak_of(lambda: step(refused.value.needed_bytes)) <= refused.value.needed_bytes


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize("order", [1, 2])
def test_graph_that_backward_builds_is_made_smaller(order):
    model = nn.Sequential(nn.Linear(2, 64), *(m for _ in range(8) for m in (nn.Tanh(), nn.Linear(64, 64))))
    points = torch.rand(2048, 2)

    def step(scope):
        with scope:
            x = points.clone().requires_grad_()
            u = model(x)
            for _ in range(order):
                (u,) = torch.autograd.grad(u[:, 0].sum(), x, create_graph=True)
            loss = u.square().mean()
        return torch.autograd.grad(loss, model[0].weight)[0]

    budget = int(0.6 * peak_of(lambda: step(contextlib.nullcontext())))
    scope = slimgrad.Scope(budget)
    assert max(peak_of(lambda: step(scope)) for _ in range(2)) <= budget
    assert torch.equal(step(scope), step(contextlib.nullcontext()))
