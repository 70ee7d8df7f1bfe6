"""Models that earlier releases pickled.

To add this release's: PYTHONPATH=tests/python python tests/python/stored/test_stored.py
"""

import io
import pickletools
import zipfile
from pathlib import Path

import pytest
import torch
from stored_step import Score
from torch import nn

import slimgrad

HERE = Path(__file__).parent
RELEASE = "0.1"


def model_with_everything():
    torch.manual_seed(0)
    layers = nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(), nn.Flatten()
    model = nn.Sequential(
        slimgrad.AutoDeviceModule(slimgrad.convert_to_memory_saving(nn.Sequential(*layers)), "cpu"),
        slimgrad.CheckpointedSequential([nn.Linear(8, 4), nn.Tanh()], slimgrad.CheckpointConfig.selective([1])),
        slimgrad.slim(nn.Linear(4, 4), "1GiB", offload="cpu"),
    )
    model.extras = [
        slimgrad.checkpoint(model[2], reentrant=True),
        slimgrad.checkpoint_sequential([model[2], torch.sin], 2),
        slimgrad.device.CPU() ** slimgrad.device.Device(torch.float64),
    ]
    step = Score(torch.sum, "cpu") ** slimgrad.Select(score=0) ** slimgrad.accumulators.Mean()
    step **= slimgrad.callbacks.Logger("mean", "WARNING")
    model.validation = slimgrad.iterations.Eval(step, nn.ReLU(), torch.arange(6.0).view(3, 2))
    model.branches = [
        model.validation ** slimgrad.Select(score=0) ** accumulator()
        for accumulator in (slimgrad.accumulators.List, slimgrad.accumulators.Sum)
    ]
    return slimgrad.slim(model, "min", verify=True)


def train_once(model):
    torch.manual_seed(1)
    result = model(torch.randn(3, 1, 6, 6))
    for extra in model.extras:
        result = extra(result)
    result.sum().backward()
    return [result, *(weight.grad for weight in model.parameters()), *model.buffers()]


@pytest.mark.parametrize("file", sorted(HERE.glob("*.pt")), ids=lambda file: file.stem)
def test_stored_model_opens_whole(file):
    stored, fresh = torch.load(file, weights_only=False), model_with_everything()
    fresh.load_state_dict(stored.state_dict())
    assert repr(stored) == repr(fresh)
    assert repr(slimgrad.scope_of(stored)) == "Scope(budget='min', verify=True)"
    assert repr(slimgrad.scope_of(stored[2])) == "Scope(budget='1GiB', offload='cpu')"
    assert all(torch.equal(a, b) for a, b in zip(train_once(stored), train_once(fresh), strict=True))
    assert stored[1].get_stats() == fresh[1].get_stats()


@pytest.mark.parametrize("file", sorted(HERE.glob("*.pt")), ids=lambda file: file.stem)
def test_stored_pipes_run(file, caplog):
    stored = torch.load(file, weights_only=False)
    assert list(stored.branches[0]()) == [(1,), (5,), (9,)]
    assert [branch.chain.stages[-1].calculate() for branch in stored.branches] == [[1, 5, 9], 15]
    assert caplog.messages == ["mean: tensor(5.)"]


def test_pickle_has_no_private_names_but_the_documented_ones():
    torch.save(model_with_everything(), file := io.BytesIO())
    pickled = zipfile.ZipFile(file).read("archive/data.pkl")
    names = {name.replace(" ", ".") for code, name, _ in pickletools.genops(pickled) if code.name == "GLOBAL"}
    assert {name for name in names if name.startswith("slimgrad") and "._" in name} == {
        "slimgrad._slim.SlimForward",
        "slimgrad._scope._load_scope",
        "slimgrad._pipes.Chain",
        "slimgrad._pipes.Branch",
    }
    assert (HERE / f"{RELEASE}.pt").exists()


if __name__ == "__main__":
    torch.save(model_with_everything(), HERE / f"{RELEASE}.pt")
