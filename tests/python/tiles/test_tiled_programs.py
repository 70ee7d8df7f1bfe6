"""Heads, MLPs, attention, graphs and convolutions in tiles."""

import pytest
import torch
from tiled_programs import BUDGET, PROGRAMS, Layers, check_program, results_of
from torch import nn

import slimgrad

pytestmark = pytest.mark.filterwarnings("ignore:slimgrad")


@pytest.mark.parametrize("name", PROGRAMS)
def test_no_wide_tensor_is_whole(name):
    budget = 3 * BUDGET // 2
    stats = check_program(PROGRAMS[name], budget=budget)
    assert stats.peak_bytes <= budget < stats.tiled_bytes


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
@pytest.mark.parametrize("name", PROGRAMS)
def test_16_bits_keep_the_budget_and_lose_no_more_than_in_plain_pytorch(name, autocast):
    dtype = torch.float32 if autocast else torch.bfloat16
    stats = check_program(PROGRAMS[name], dtype, autocast=autocast)
    assert stats.peak_bytes <= BUDGET and stats.tiled_bytes > 0


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_budget_with_room_uses_no_tiles_and_gives_plains_bits(name):
    model, scope = Layers(), slimgrad.Scope(30 * BUDGET, exact=False)
    plain, ours = results_of(model, PROGRAMS[name]), results_of(model, PROGRAMS[name], scope)
    assert scope.stats().tiled_bytes == 0
    repeats = name != "edge_network"  # the backward of `x[index]` adds in whichever order its threads arrive
    assert not repeats or all(torch.equal(ours[key], plain[key]) for key in plain)


@pytest.mark.parametrize("budget", [2 * BUDGET, "min"])
@pytest.mark.parametrize("name", ["soft_capped", "gated_mlp", "attention_with_dropout", "graph_convolution"])
def test_every_step_and_every_scope_gives_the_same_bits(name, budget):
    model, scope = Layers(), slimgrad.Scope(budget, exact=False)
    first = results_of(model, PROGRAMS[name], scope)
    assert scope.stats().tiled_bytes > 0
    for again in (scope, scope, slimgrad.Scope(budget, exact=False)):
        later = results_of(model, PROGRAMS[name], again)
        assert all(torch.equal(later[key], first[key]) for key in first)


class Convolved(nn.Module):
    def __init__(self, layer, *sizes):
        super().__init__()
        self.layer, self.bias = layer, nn.Parameter(torch.randn(sizes))

    def forward(self, program):
        return program(self)


CONVOLUTIONS = {
    "samples": lambda: Convolved(nn.Conv2d(8, 8, 3, padding=1), 17, 8, 32, 32),
    "slabs": lambda: Convolved(nn.Conv3d(8, 8, 3, padding=1, bias=False), 1, 8, 26, 25, 27),
    "strided": lambda: Convolved(nn.Conv2d(8, 16, (5, 4), (2, 3), (3, 1), groups=2), 2, 8, 101, 99),
    "dilated": lambda: Convolved(nn.Conv1d(8, 8, 4, dilation=3, padding=2), 1, 8, 17_001),
    "transposed": lambda: Convolved(nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1), 16, 8, 24, 24),
    "frozen": lambda: Convolved(nn.Conv2d(8, 8, 3).requires_grad_(False), 1, 8, 130, 130),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolutions_run_by_sample_and_by_slab(name, dtype):
    torch.manual_seed(0)
    assert check_program(lambda m: m.layer(m.bias), dtype, model=CONVOLUTIONS[name]()).tiled_bytes > 0


def test_a_convolution_in_tiles_is_replayed_to_the_same_bits():
    model = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.Tanh())))
    x, scope = torch.randn(32, 8, 48, 48), slimgrad.Scope("min", exact=False, verify=True)
    expected = torch.autograd.grad(model(x).square().mean(), model[0].weight)
    with scope:
        loss = model(x).square().mean()
    torch.testing.assert_close(torch.autograd.grad(loss, model[0].weight), expected)
    assert scope.stats().tiled_bytes > 0 and scope.stats().recomputed_ops > 4
