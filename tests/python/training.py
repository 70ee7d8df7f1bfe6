"""A small network whose memory is mostly activations, and a comparison of whole runs under every kind of budget."""

import dataclasses
import runpy
from pathlib import Path

import torch
from exactness import differences
from support import peak_of
from torch import nn

import slimgrad

WIDTH = 64


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.body = nn.Sequential(nn.Linear(WIDTH, 3 * WIDTH), nn.GELU(), nn.Linear(3 * WIDTH, WIDTH), nn.Dropout(0.1))

    def forward(self, x):
        return x + self.body(self.norm(x))


class Tower(nn.Module):
    """Returns a loss. `route` lists the blocks to run, and may skip or repeat some."""

    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH))
        self.blocks = nn.ModuleList(Block() for _ in range(6))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x, route=range(6)):
        x = self.stem(x)
        for index in route:
            x = self.blocks[index](x)
        return self.head(x).float().square().mean()


def batch(rows=512):
    return torch.randn(rows, WIDTH)


def local(tensor):
    """This rank's part of it."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def slimmed(model, mode):
    """`mode` is a budget, "plain", "free" for no budget, or "everything" to force every possible eviction."""
    if mode != "plain":
        slimgrad.slim(model, None if mode in ("free", "everything") else mode)
    if mode == "everything":
        slimgrad.scope_of(model)._native.evict_everything()
    return model


def documented(snippet, function):
    """A function that a code block of the docs defines."""
    tool, names = runpy.run_path(str(Path(__file__).parents[2] / "tools/doc_snippets.py")), {}
    exec(tool["snippets"]("python")[snippet], names)
    return names[function]


@dataclasses.dataclass
class Run:
    """What a training run computed, and the peak of each step as PyTorch's profiler saw it."""

    tensors: list = dataclasses.field(default_factory=list)
    peaks: list = dataclasses.field(default_factory=list)

    def measure(self, step):
        results = []
        self.peaks.append(peak_of(lambda: results.append(step())))
        return results[0]

    def note(self, *tensors):
        self.tensors += [None if tensor is None else local(tensor).detach().clone() for tensor in tensors]

    def assert_same_as(self, plain, mode):
        assert plain.tensors, "there is nothing to compare"
        assert not (wrong := differences(plain.tensors, self.tensors)), f"{mode}: tensors {wrong} differ"

    def assert_within(self, limits, mode):
        pairs = list(zip(self.peaks, limits, strict=True))
        assert pairs and all(peak <= limit for peak, limit in pairs), f"{mode}: peaks and their limits are {pairs}"
