"""Counting the accelerator's bytes, and comparing bits on it."""

import contextlib
import gc

import backend
import torch
from exactness import differences, scope_for


def peak_of(step):
    """The most bytes that `step()` holds above its start, by the device's allocator."""
    gc.collect()
    gc.disable()
    try:
        start = torch.accelerator.memory_allocated()
        torch.accelerator.reset_peak_memory_stats()
        step()
        return torch.accelerator.max_memory_allocated() - start
    finally:
        gc.enable()


@contextlib.contextmanager
def only_free(device, free_bytes):
    """Leaves the device that much memory beside what is allocated now."""
    gc.collect()
    torch.accelerator.empty_cache()
    if device.type == backend.NAME:
        before = torch.ops.testdev.set_capacity(torch.accelerator.memory_allocated() + free_bytes)
        try:
            yield
        finally:
            torch.ops.testdev.set_capacity(before)
    else:
        ballast = torch.empty(torch.accelerator.get_memory_info()[0] - free_bytes, dtype=torch.uint8, device=device)
        try:
            yield
        finally:
            del ballast
            torch.accelerator.empty_cache()


def outcome(program, scope):
    """The tensors that `program(scope)` returns, on the CPU, and the random states that it leaves."""
    torch.manual_seed(0)
    results = program(scope)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    states = [torch.get_rng_state(), torch.get_device_module().get_rng_state()]
    return [None if result is None else result.detach().cpu() for result in results] + states


def assert_exact(program, mode, runs=2, **options):
    """`mode` is as for `scope_for`. The second run follows a plan. Returns the scope."""
    expected = outcome(program, contextlib.nullcontext())
    assert any(tensor is not None for tensor in expected[:-2]), "the program returns nothing to compare"
    assert not any(tensor.isnan().any() for tensor in expected if tensor is not None), "NaNs would hide a difference"
    scope = scope_for(mode, **options)
    for run in range(runs):
        assert differences(expected, outcome(program, scope)) == [], f"run {run}"
    return scope
