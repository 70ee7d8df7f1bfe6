"""Random models and training loops, for the properties of a budget that is given as a number."""

import contextlib
import functools
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from support import peak_of
from torch import nn

import slimgrad

WIDTH = 64


def image(h):
    return h.reshape(-1, 16, 16, 16)


def attention(h):
    return F.scaled_dot_product_attention(*[h.reshape(1, 2, -1, 32)] * 3).reshape(h.shape)


def neighbours(h, reduction):
    edges = torch.arange(3 * len(h), device=h.device)
    sources, targets = edges * 7 % len(h), edges % len(h)
    return torch.zeros_like(h).scatter_reduce(0, targets[:, None].expand(-1, h.shape[1]), h[sources], reduction)


def assigned(h):
    h = h * 1
    h[:, ::2] = h[:, 1::2] * 2
    return h.tanh()


MIXERS = {
    "gelu": F.gelu,
    "relu": F.relu,
    "gated": lambda h: F.silu(h) * h.roll(1, 1),
    "dropout": lambda h: F.dropout(h.tanh(), 0.2),
    "norm": lambda h: F.layer_norm(h, h.shape[1:]),
    "rms": lambda h: h * h.pow(2).mean(-1, keepdim=True).add(1e-6).rsqrt(),
    "batch_norm": lambda h: F.batch_norm(h, None, None, training=True),
    "softmax": lambda h: h.softmax(1),
    "attention": attention,
    "convolution": lambda h: F.conv2d(image(h), h.new_full((16, 16, 3, 3), 0.01), padding=1).reshape(h.shape),
    "pool": lambda h: F.max_pool2d(image(h), 3, 1, 1).reshape(h.shape),
    "circular": lambda h: F.pad(h[None, :, 1:-1], (1, 1), "circular")[0].tanh(),
    "assigned": assigned,
    "maximum": functools.partial(neighbours, reduction="amax"),
    "scan": lambda h: h.logcumsumexp(1),
    "fft": lambda h: torch.fft.irfft(torch.fft.rfft(h) * 0.5),
    "sort": lambda h: h.sort().values,
    "quotient": lambda h: h / (1 + h.abs()),
    "special": lambda h: torch.lgamma(h.abs() + 1).clamp(max=3),
    "normalize": F.normalize,
    "transposed": lambda h: h.t().sin().t(),
}


def rotated(h):
    first, second = h.chunk(2, 1)
    return h * 0.5 + torch.cat([-second, first], 1) * h.sigmoid()


def largest(h):
    values, indices = h.topk(8)
    return torch.zeros_like(h).scatter(1, indices, values.softmax(1))


# `generate` leaves these out, so that its seeds keep their programs. A replay of one holds several tensors at once.
BRANCHING_MIXERS = {
    "rotated": rotated,
    "largest": largest,
    "unbound": lambda h: torch.stack([part.tanh() for part in h.reshape(4, -1, h.shape[1]).unbind()]).reshape(h.shape),
}


class Model(nn.Module):
    def __init__(self, mixers, growth, has_loss):
        super().__init__()
        self.mixers, self.has_loss = mixers, has_loss
        self.ups = nn.ModuleList(nn.Linear(WIDTH, growth * WIDTH) for _ in mixers)
        self.downs = nn.ModuleList(nn.Linear(growth * WIDTH, WIDTH) for _ in mixers)

    def forward(self, x):
        for mixer, up, down in zip(self.mixers, self.ups, self.downs, strict=True):
            x = x + down((MIXERS | BRANCHING_MIXERS)[mixer](up(x)))
        return x.square().mean() if self.has_loss else x


class Program(NamedTuple):
    mixers: list
    growth: int
    rows: list  # of each step's batch
    loop: str
    keeps_gradients: bool
    device: str = "cpu"
    peak_of: Callable = peak_of

    def peaks(self, budget="plain"):
        """Of each step. The steps of one run share a model and a scope."""
        torch.manual_seed(0)
        model = Model(self.mixers, self.growth, has_loss=self.loop != "several losses").to(self.device)
        scope = contextlib.nullcontext() if budget == "plain" else slimgrad.Scope(budget)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter) if self.keeps_gradients else None
        peaks = []
        for rows in self.rows:
            model.zero_grad(set_to_none=not self.keeps_gradients)
            batch = torch.randn(rows, WIDTH).to(self.device)
            peaks.append(self.peak_of(functools.partial(LOOPS[self.loop], model, batch, scope)))
        return peaks


def one_loss(model, x, scope):
    with scope:
        loss = model(x)
    loss.backward()


def two_calls(model, x, scope):
    with scope:
        loss = model(x) + model(x * 2)
    loss.backward()


def several_losses(model, x, scope):
    with scope:
        losses = [part.square().mean() for part in model(x).chunk(2)]
    losses[0].backward(retain_graph=True)
    losses[1].backward()


def under_autocast(model, x, scope):
    with scope, torch.autocast(x.device.type, torch.bfloat16):
        loss = model(x)
    loss.backward()


LOOPS = {"one loss": one_loss, "two calls": two_calls, "several losses": several_losses, "autocast": under_autocast}


def generate(seed):
    """The first batch is the largest, so that `needed_bytes` speaks for all."""
    rng = random.Random(seed)
    loop = rng.choice([*LOOPS, "one loss"])
    kinds = rng.sample([name for name in MIXERS if loop != "autocast" or name != "fft"], rng.randrange(1, 4))
    rows = 64 * rng.randrange(3, 9)
    return Program(
        mixers=[rng.choice(kinds) for _ in range(rng.randrange(1, 10))],
        growth=rng.choice([1, 2, 4]),
        rows=[rows, rng.choice([rows, rows - 64]), rows],
        loop=loop,
        keeps_gradients=rng.random() < 0.5,
    )
