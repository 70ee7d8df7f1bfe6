"""Tiles on an accelerator."""

import pytest
import torch
from on_device import peak_of
from tiled_programs import BUDGET, PROGRAMS, Layers, check_program, results_of

import slimgrad

pytestmark = pytest.mark.filterwarnings("ignore:slimgrad")
NAMES = "shifted", "smoothed_and_weighted", "tied", "distilled", "gated_mlp", "attention", "graph_convolution"


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "autocast"])
@pytest.mark.parametrize("name", NAMES)
def test_tiles_are_as_precise_as_plain_pytorch(device, name, precision):
    dtype = torch.bfloat16 if precision == "bfloat16" else torch.float32
    assert check_program(PROGRAMS[name], dtype, device, autocast=precision == "autocast").tiled_bytes > 0


@pytest.mark.parametrize("name", NAMES)
def test_the_budget_holds_in_first_and_in_repeated_steps(device, name):
    model, scope = Layers().to(device), slimgrad.Scope(3 * BUDGET // 2, exact=False)
    results_of(model, PROGRAMS[name])  # so that libraries have their workspaces
    for _ in range(4):
        assert peak_of(lambda: results_of(model, PROGRAMS[name], scope)) <= 3 * BUDGET // 2


def test_dropout_has_the_devices_own_numbers(device):
    model, program = Layers().to(device), PROGRAMS["mlp_with_dropout"]
    tiled = results_of(model, program, slimgrad.Scope(BUDGET, exact=False, on_overflow="warn"))
    torch.testing.assert_close(tiled, results_of(model, program))


def test_a_convolution_in_slabs(device):
    model = Layers()
    model.volume, model.layer = torch.nn.Parameter(torch.randn(1, 4, 200, 200)), torch.nn.Conv2d(4, 4, 3, padding=1)
    assert check_program(lambda m: m.layer(m.volume), device=device, model=model).tiled_bytes > 0
