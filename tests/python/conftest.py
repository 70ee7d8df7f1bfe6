import os

import pytest
import torch

os.environ.setdefault("KINETO_LOG_LEVEL", "6")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
