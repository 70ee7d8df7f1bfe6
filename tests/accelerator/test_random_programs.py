"""The programs of tests/python/random_programs.py, on the accelerator. SLIMGRAD_TEST_PROGRAMS says how many."""

import os

import pytest
import random_programs
import torch

# NumPy can't reach the device. There, a write to a saved tensor from outside the scope is outside the promise, so the
# programs also make their first tensor inside it.
LEFT_OUT = ["write_numpy", "write_weight"]


@pytest.mark.filterwarnings("ignore")
def test_random_programs_are_exact(device, monkeypatch):
    class Machine(random_programs.Machine):
        def __init__(self):
            super().__init__()
            for leaves in (self.weights, self.kernels):
                leaves[:] = [leaf.detach().to(device).requires_grad_(leaf.requires_grad) for leaf in leaves]
            self.bias = self.bias.to(device)
            self.array = self.bias.data
            self.running = tuple(statistic.to(device) for statistic in self.running)
            self.generator = torch.Generator(device).manual_seed(1)

    def in_bfloat16(m, a, b):
        with torch.autocast(device.type, torch.bfloat16):
            return (m.pick(a) @ m.weights[b % 3]).tanh().float()

    def noise(m, a, b):
        return m.pick(a) * torch.empty_like(m.weights[2]).normal_(generator=m.generator)

    def fft(m, a, b):  # the test accelerator can't copy a lazily conjugated tensor
        return torch.fft.irfft(torch.fft.rfft(m.pick(a)))

    def begin(m, a, b):
        m.tensors = [m.weights[0] * 1]

    def execute(forward, meddling, scope, on_device=random_programs.execute):
        results = on_device([("begin", 0, 0), *forward], meddling, scope)
        return [None if tensor is None else tensor.detach().cpu() for tensor in results]

    replaced = {"begin": begin, "autocast": in_bfloat16, "noise": noise, "fft": fft}
    replaced |= dict.fromkeys(LEFT_OUT, lambda m, a, b: None)
    monkeypatch.setattr(random_programs, "INSTRUCTIONS", random_programs.INSTRUCTIONS | replaced)
    monkeypatch.setattr(random_programs, "Machine", Machine)
    monkeypatch.setattr(random_programs, "execute", execute)
    assert random_programs.first_failure(range(int(os.environ.get("SLIMGRAD_TEST_PROGRAMS", 50)))) is None
