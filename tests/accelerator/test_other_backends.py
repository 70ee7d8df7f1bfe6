"""Accelerators that are less like CUDA than the test accelerator is."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from on_device import assert_exact

import slimgrad

# A device's kernels are tried out once a process.
POOLING_THAT_READS_ITS_INPUT = """
import backend, os, slimgrad, torch

backend.load()
library = torch.library.Library("aten", "IMPL")

def backward(gradient, x, *options):
    indices = torch.ops.aten.max_pool2d_with_indices(x.cpu(), *options[:-1])[1]
    return torch.ops.aten.max_pool2d_with_indices_backward(gradient.cpu(), x.cpu(), *options[:-1], indices).to(x.device)

library.impl("max_pool2d_with_indices_backward", backward, "PrivateUse1", allow_override=True)
x = -torch.arange(2048.0, device="testdev").view(2, 4, 16, 16).requires_grad_()
loss = lambda: torch.max_pool2d(x * 2, 2).sum()
with slimgrad.Scope() as scope:
    scoped = loss()
assert torch.equal(*(torch.autograd.grad(y, x)[0] for y in (scoped, loss())))
assert scope.stats().dropped_bytes == scope.stats().packed_bytes == 0 < scope.stats().plain_saved_bytes
os._exit(0)  # so soon after a backward, PyTorch's device thread may race with the interpreter's exit
"""


def test_nothing_is_dropped_where_a_backward_reads_more(testdev):
    folder = Path(__file__).parent
    paths = [str(folder), str(Path(slimgrad.__file__).parents[1])]
    script = f"import sys; sys.path[:0] = {paths}{POOLING_THAT_READS_ITS_INPUT}"
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


def test_without_statistics_only_a_budget_is_refused(device, testdev):
    def program(scope):
        x = torch.randn(64, 64, device=device, requires_grad=True)
        with scope:
            loss = (x.relu() * 2).sum()
        return torch.autograd.grad(loss, x)

    testdev.set_statistics(False)
    try:
        assert assert_exact(program, "free").stats().packed_bytes > 0
        for options in ({"budget": "1MiB"}, {"limit": "auto"}):
            with pytest.raises(NotImplementedError, match="keeps no statistics"):
                program(slimgrad.Scope(**options))
    finally:
        testdev.set_statistics(True)
