"""MKL must have chosen its vector kernels before several threads can call them at once."""

import subprocess
import sys

import pytest

# MKL reads this variable when it chooses, so the bits tell whether it has done so already.
SCRIPT = """
import hashlib, os, sys, torch
torch.set_num_threads(1)
if "slimgrad" in sys.argv:
    import slimgrad
if "mislead" in sys.argv:
    os.environ["MKL_VML_DEBUG_CPU_TYPE"] = "0"
x = torch.linspace(0.01, 3, 100_000, dtype=torch.float64)
results = torch.cat([function(each) for function in (torch.exp, torch.sin, torch.erf) for each in (x, x.float())])
print(hashlib.sha256(results.numpy()).hexdigest())
"""


def bits(*flags):
    return subprocess.run([sys.executable, "-c", SCRIPT, *flags], capture_output=True, check=True).stdout


def test_importing_settles_the_choice_and_changes_no_bits():
    expected = bits()
    if bits("mislead") == expected:
        pytest.skip("this PyTorch has no MKL, or its kernels can't be told apart")
    assert bits("slimgrad", "mislead") == expected
