"""A bad argument is refused in words that name the call."""

import pytest
from torch import nn

import slimgrad


@pytest.mark.parametrize(
    "call",
    [
        "unslim(None)",
        "scope_of(None)",
        "slim(layer, buget=1)",
        "Scope(verify='no')",
        "skip_init(layer)",
        "get_module_device(None)",
        "get_module_dtype(None)",
        "convert_to_memory_saving(layer, relu='no')",
        "checkpoint_sequential([layer] * 3, 1.5)",
        "checkpoint_sequential([1, 2], 1)",
        "CheckpointedLayer(layer, 0, 'all')",
        "CheckpointedLayer(layer, 1.5)",
        "CheckpointedSequential(layer)",
        "CheckpointedSequential([], 'all')",
        "iterations.Train(None, layer, [])",
        "iterations.Train(len, None, [])",
        "iterations.Eval(len, layer, 3)",
        "accumulators.Sum()(layer)",
    ],
)
def test_wrong_type(call):
    with pytest.raises(TypeError, match=rf"^slimgrad\.{call.partition('(')[0]}\b"):
        eval(f"slimgrad.{call}", {"slimgrad": slimgrad, "layer": nn.Linear(2, 2)})


@pytest.mark.parametrize("offload", ["none", "False", "auto", "CUDA", "cuda:1", "cpu:0", " ", "", "0", "a\0b"])
def test_offload_makes_no_folder_of_a_device_or_a_switch(offload, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="no place to offload to"):
        slimgrad.Scope("min", offload=offload)
    assert list(tmp_path.iterdir()) == []
