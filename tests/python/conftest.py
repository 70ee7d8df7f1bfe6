import os

import pytest
import torch

os.environ.setdefault("KINETO_LOG_LEVEL", "6")


def pytest_addoption(parser):
    parser.addoption("--full", action="store_true", help="run the sweeps whole, not a seeded sample of them")


@pytest.fixture
def full(request):
    return request.config.getoption("--full")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
