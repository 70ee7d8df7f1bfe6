import os
import signal

import pytest
import torch

os.environ.setdefault("PYTEST_DEBUG_TEMPROOT", "/var/tmp")  # /tmp may be in memory, where offloading is refused
os.environ.setdefault("KINETO_LOG_LEVEL", "6")
os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1")  # TRL would report each trainer that it builds
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job starts with Ctrl-C ignored


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the sweeps whole, not a seeded sample of them")


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture
def one_thread():
    """The profiler misses what a kernel's other threads allocate, and a budget counts that too."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
