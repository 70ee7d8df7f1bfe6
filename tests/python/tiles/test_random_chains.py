"""Random chains of views, writes and operators on a wide tensor, in float64, under random budgets."""

import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import slimgrad

pytestmark = pytest.mark.filterwarnings("ignore:slimgrad")


def other_shape(draw, x):
    sizes, left = [], x.numel()
    for _ in range(draw.randrange(4)):
        sizes.append(draw.choice([size for size in range(1, 40) if left % size == 0]))
        left //= sizes[-1]
    sizes.insert(draw.randint(0, len(sizes)), left)
    return sizes


def sliced(draw, x):
    dim = draw.randrange(x.dim())
    return x[(slice(None),) * dim + (slice(draw.randrange(x.size(dim) // 2 + 1), None, draw.choice([1, 1, 2])),)]


def operand(draw, x, leaves):
    leaves.append(torch.randn([draw.choice([1, size]) for size in x.shape[1:]], dtype=x.dtype, requires_grad=True))
    return leaves[-1]


def written(draw, x, leaves):
    y = x + 1
    view = y.view(-1) if y.is_contiguous() and draw.random() < 0.5 else sliced(draw, y)
    draw.choice([y, view]).mul_(0.5)
    return draw.choice([y, view])


def hooked(draw, x, leaves):
    if x.grad_fn is not None:  # asking renews a written view's history, without which PyTorch crashes here
        x.register_hook(lambda gradient: 2 * gradient)
    return x


def unrecorded(draw, x, leaves):
    with torch.no_grad():
        return x.cos()


STEPS = [
    lambda draw, x, leaves: x.reshape(other_shape(draw, x)),
    lambda draw, x, leaves: x.permute(draw.sample(range(x.dim()), x.dim())),
    lambda draw, x, leaves: sliced(draw, x),
    lambda draw, x, leaves: draw.choice(x.chunk(2, draw.randrange(x.dim()))),
    lambda draw, x, leaves: x.expand(2, *x.shape) if x.numel() < 10**5 else x,
    lambda draw, x, leaves: x.contiguous(),
    lambda draw, x, leaves: x.tanh() * x,
    lambda draw, x, leaves: x * operand(draw, x, leaves),
    lambda draw, x, leaves: x + x.detach().sin(),
    lambda draw, x, leaves: x - unrecorded(draw, x, leaves),
    lambda draw, x, leaves: x.log_softmax(draw.randrange(x.dim())),
    lambda draw, x, leaves: x - x.mean(draw.randrange(x.dim()), keepdim=True),
    lambda draw, x, leaves: F.dropout(x, 0.3),
    lambda draw, x, leaves: x[torch.arange(len(x)) % 7 != 3],
    lambda draw, x, leaves: torch.cat([x, x.sin()], -1) if x.numel() < 10**5 else x,
    written,
    hooked,
]
ENDS = [
    lambda draw, x: x.square().mean(),
    lambda draw, x: x.logsumexp(draw.randrange(x.dim())),
    lambda draw, x: x @ torch.randn(x.size(-1), 2, dtype=x.dtype),
    lambda draw, x: x.gather(-1, torch.randint(x.size(-1), (*x.shape[:-1], 1))),
    lambda draw, x: x.flip(0),  # which has no rule
]


def outcome(seed, scope):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    leaves = [torch.randn(size, dtype=torch.double, requires_grad=True) for size in ((3, 40, 4), (360, 4))]
    with scope:
        tensors = [draw.choice([F.linear, lambda x, w: x @ w.T.expand(3, 4, 360)])(*leaves)]
        for _ in range(draw.randrange(7)):
            tensors.append(draw.choice(STEPS)(draw, draw.choice(tensors[-2:]), leaves))
        results = [draw.choice(ENDS)(draw, tensor) for tensor in (tensors[-1], draw.choice(tensors))]
    sum(result.sin().sum() for result in results).backward()
    return results, draw.choice(tensors), [leaf.grad for leaf in leaves], torch.get_rng_state()


@pytest.mark.parametrize("first", range(0, 200, 50))
def test_random_chains(first, request):
    tiled = 0
    scale = 20 if request.config.getoption("--full") else 1
    seeds = range(scale * first, scale * (first + 50))
    for seed in seeds:
        scope = slimgrad.Scope(random.Random(seed).randrange(200_000, 1_500_000), exact=False, on_overflow="warn")
        found, expected = outcome(seed, scope), outcome(seed, slimgrad.paused())
        assert_close(found, expected, rtol=1e-7, atol=1e-7, msg=lambda text, seed=seed: f"seed {seed}: {text}")
        tiled += scope.stats().tiled_bytes > 0
    assert tiled > len(seeds) / 10
