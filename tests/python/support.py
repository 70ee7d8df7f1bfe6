"""What the tests share: counting bytes, and comparing bits."""

import gc
import mmap
from pathlib import Path

import torch


def memory_of(step):
    """The peak and the final tensor bytes of `step()`, above its start, as PyTorch's profiler sees them."""
    collecting = gc.isenabled()
    gc.disable()  # garbage from an earlier run would count as freed
    try:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as run:
            step()
    finally:
        if collecting:
            gc.enable()
    events = [event for event in run.profiler.kineto_results.events() if event.name() == "[memory]"]
    live = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        live += event.nbytes()
        peak = max(peak, live)
    return peak, live


def peak_of(step):
    return memory_of(step)[0]


def resident_bytes():
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def same_bits(a, b):
    """`torch.equal`, except that it tells zero from minus zero and takes NaN to equal NaN."""
    if a is None or b is None:
        return a is b
    if a.dtype != b.dtype or a.shape != b.shape or a.layout != b.layout:
        return False
    a, b = (x.detach().to_dense().resolve_conj().resolve_neg() for x in (a, b))
    if a.is_complex():
        a, b = torch.view_as_real(a), torch.view_as_real(b)
    if not a.is_floating_point():
        return torch.equal(a, b)
    a, b = a.double(), b.double()
    nan = a.isnan()
    return torch.equal(nan, b.isnan()) and torch.equal(a[~nan].view(torch.int64), b[~nan].view(torch.int64))
