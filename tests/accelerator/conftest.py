"""Tests that run on an accelerator: the test accelerator in device/, or the one that SLIMGRAD_TEST_DEVICE names.

    python -m pytest tests/accelerator                              # SLIMGRAD_BUILD_DIR, unless it is build/release
    SLIMGRAD_TEST_DEVICE=cuda python -m pytest tests/accelerator

To write one, take the `device` fixture, speak only through `torch.accelerator`, `torch.Stream` and `torch.Event`, and
measure with on_device.py. Take `testdev` too if the test needs the test accelerator itself; elsewhere it is skipped.

On the test accelerator, a non-blocking copy to or from pinned memory happens only when something waits for it. New and
freed memory holds NaNs, and a test fails if a stream used memory without waiting for whichever wrote or allocated it.
"""

import gc
import os
import sys
from pathlib import Path

import pytest
import torch

os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/var/tmp")  # /tmp may be in memory, where offloading is refused
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # which deterministic algorithms ask for

sys.path.insert(0, str(Path(__file__).parent))
import backend

DEVICE_TYPE = os.environ.get("SLIMGRAD_TEST_DEVICE") or backend.NAME
if DEVICE_TYPE == backend.NAME:
    backend.load()
torch.backends.cudnn.deterministic = True  # or plain PyTorch wouldn't repeat itself


@pytest.fixture(autouse=True, scope="session")
def quick_collections():
    """Each measurement begins with one, which needn't look through all that PyTorch has imported."""
    gc.freeze()


@pytest.fixture(autouse=True)
def device():
    found = torch.accelerator.current_accelerator(check_available=True)
    if DEVICE_TYPE != backend.NAME and (found is None or found.type != DEVICE_TYPE):
        pytest.skip(f"this machine has no {DEVICE_TYPE} device that torch {torch.__version__} can use")
    torch.manual_seed(0)
    yield torch.device(DEVICE_TYPE, torch.accelerator.current_device_index())
    torch.accelerator.synchronize()
    if DEVICE_TYPE == backend.NAME:
        assert torch.ops.testdev.take_races() == 0, "a stream used memory without waiting for another"


@pytest.fixture
def testdev(device):
    """The controls in device/device.h."""
    if device.type != backend.NAME:
        pytest.skip("needs the test accelerator")
    return torch.ops.testdev
