"""Public models with CUDA's kernels: exact, and within a checkpoint's peak. On a GPU they have their real sizes."""

import sys
from pathlib import Path

import cuda_kernels
import pytest
import torch
from on_device import peak_of

import slimgrad

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
import tasks

pytestmark = pytest.mark.filterwarnings("error:slimgrad")


@pytest.fixture
def repeatable(device):
    """Without this, attention's backward on CUDA doesn't repeat itself."""
    torch.use_deterministic_algorithms(device.type == "cuda")
    with cuda_kernels.as_on_cuda(device):
        yield
    torch.use_deterministic_algorithms(False)


@pytest.mark.parametrize("name", tasks.accelerator_tasks(is_rehearsal=True))
def test_a_checkpoints_peak_is_met_exactly(device, repeatable, name):
    with torch.device(device):
        task = tasks.accelerator_tasks(is_rehearsal=device.type == "testdev")[name]()
    expected = tasks.gradients_of_step(task, task.plain)
    assert expected.isfinite().all()
    assert expected.count_nonzero() > len(expected) // 4
    assert torch.equal(expected, tasks.gradients_of_step(task, task.plain)), "plain PyTorch doesn't repeat itself"

    def run(forward):
        task.model.zero_grad(set_to_none=False)
        torch.manual_seed(0)
        peak = peak_of(lambda: forward().backward())
        return peak, torch.cat([p.grad.flatten().cpu() for p in task.model.parameters() if p.grad is not None])

    plain, blocks = run(task.plain)[0], run(task.checkpointed())[0]
    for budget, most_bytes, steps in ((None, 0.95 * plain, 1), (blocks, blocks, 3), ("min", blocks, 1)):
        forward = task.within(slimgrad.Scope(budget))
        for step in range(steps):
            peak, gradients = run(forward)
            assert peak <= most_bytes, (budget, step)
            assert torch.equal(expected, gradients), (budget, step)
