"""Paging under DDP, whose buckets are paged too."""

import tempfile

import pytest
import torch
from paging_support import digest, limit_with, mlp, peak_bytes, train
from torch.nn.parallel import DistributedDataParallel
from two_ranks import on_two_ranks

import slimgrad


@pytest.mark.parametrize("as_views", [False, True])
@on_two_ranks
def test_ddp(as_views):
    def run(model):
        wrapped = DistributedDataParallel(model, gradient_as_bucket_view=as_views, bucket_cap_mb=8)
        torch.manual_seed(torch.distributed.get_rank())
        train(wrapped, torch.optim.AdamW(model.parameters()), steps=2)
        return model

    expected = digest(run(mlp(depth=12)).parameters())
    with tempfile.TemporaryDirectory(dir="/var/tmp") as folder:
        limit = limit_with(120)
        model = run(slimgrad.slim(mlp(depth=12), limit=limit, offload=folder))
        assert peak_bytes() <= limit, peak_bytes() - limit
        assert digest(model.parameters()) == expected
        assert slimgrad.scope_of(model).stats().paged_bytes > 0
