import gc

import pytest
import torch
from paging_support import mlp, train

import slimgrad


@pytest.fixture(autouse=True, scope="module")
def warmed_up():
    """Imports and thread pools take memory once. Collections needn't look through all that has been imported."""
    model = slimgrad.slim(mlp(2), "min")
    train(model, torch.optim.AdamW(model.parameters()))
    del model
    gc.collect()
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture(autouse=True)
def cleaned_up():
    yield
    gc.collect()  # a scope that lingers would hold its limit over the next test
