"""`slim` leaves a model as it is, and there are ways out."""

import copy
import inspect
import io
import pickle

import numpy as np
import pytest
import torch
from exactness import differences, never_replayed, scope_for, state_of
from support import peak_of
from torch import nn

import slimgrad


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(*(layer for _ in range(8) for layer in (nn.Linear(64, 64), nn.GELU())))

    def forward(self, x, scale=1.0, *, shift=0.0):
        return self.body(x) * scale + shift


X = torch.linspace(-2, 2, 512 * 64).view(512, 64)


def recomputed_by(model, run=None):
    (run or model)(X).sum().backward()
    return slimgrad.scope_of(model).stats().recomputed_bytes


def test_model_looks_the_same():
    model, plain = Net(), Net()
    assert slimgrad.slim(model, "min") is model
    assert type(model) is Net
    assert repr(model) == repr(plain)
    assert inspect.signature(model.forward) == inspect.signature(plain.forward)
    plain.load_state_dict(model.state_dict(), strict=True)
    assert torch.equal(model(X, 2.0, shift=1.0), plain(X, 2.0, shift=1.0))


def test_direct_call_of_forward_counts():
    model = slimgrad.slim(Net(), "min")
    assert recomputed_by(model, model.forward) > 0


def test_one_child_of_a_sequential():
    plain, model = nn.Sequential(Net(), Net()), nn.Sequential(slimgrad.slim(Net(), "min"), Net())
    model.load_state_dict(plain.state_dict(), strict=True)
    plain.load_state_dict(model.state_dict(), strict=True)
    assert recomputed_by(model) > 0
    plain(X).sum().backward()
    assert differences(state_of(plain), state_of(model)) == []


def through_torch_save(model):
    buffer = io.BytesIO()
    torch.save(model, buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), through_torch_save])
def test_copy_runs_its_own_weights_in_its_own_scope(duplicate):
    model = slimgrad.slim(nn.Sequential(*Net().body), "min")
    recomputed_by(model)
    other = duplicate(model)
    assert slimgrad.scope_of(other) is not slimgrad.scope_of(model)
    assert repr(slimgrad.scope_of(other)) == "Scope(budget='min')"
    nn.init.zeros_(other[-2].weight)
    assert not torch.equal(other(X), model(X))
    assert recomputed_by(other) > 0


@pytest.mark.parametrize("duplicate", [copy.copy, nn.Module._replicate_for_data_parallel])
def test_shallow_copy_runs_as_itself(duplicate):
    model = slimgrad.slim(nn.Dropout())
    assert torch.equal(duplicate(model).eval()(X), X)
    assert not torch.equal(model(X), X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has no torch.jit.trace")
def test_traced_model():
    model = Net().body
    traced = slimgrad.slim(torch.jit.trace(model, X), "min")
    assert torch.equal(traced(X), model(X))
    assert recomputed_by(traced) > 0


def test_pickled_model_refers_only_to_these_names():
    # They are a stored format: see docs/dev/architecture.md.
    data = pickle.dumps(slimgrad.slim(nn.Identity(), "1GiB"), protocol=0)
    assert b"cslimgrad._slim\nSlimForward\n" in data
    assert b"cslimgrad\nScope\n" in data
    assert set(pickle.loads(data).forward.__getstate__()) == {"model", "scope", "replaced"}


def test_second_call_replaces_the_options_and_unslim_undoes_it():
    model = Net()
    before = set(vars(model))
    assert recomputed_by(slimgrad.slim(model, "min")) > 0
    assert recomputed_by(slimgrad.slim(model, "1GiB")) == 0
    with pytest.raises(ValueError, match="not a size"):
        slimgrad.slim(model, "lots")
    assert repr(slimgrad.scope_of(model)) == "Scope(budget='1GiB')"
    assert slimgrad.unslim(slimgrad.unslim(model)) is model
    assert set(vars(model)) == before
    with pytest.raises(ValueError, match="not slimmed"):
        slimgrad.scope_of(model)


def test_forward_that_someone_else_has_replaced():
    model = Net()
    first = model.forward = lambda x: model.body(x) + 1
    slimgrad.slim(model, "min")
    assert slimgrad.unslim(model).forward is first

    inner = slimgrad.slim(model, 1000).forward
    model.forward = lambda x: inner(x) * 2
    assert torch.equal(slimgrad.unslim(model)(X), (model.body(X) + 1) * 2)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode_it_does_nothing(mode):
    model = slimgrad.slim(Net(), 1000)
    with mode():
        assert torch.equal(model(X), model.body(X))
    assert slimgrad.scope_of(model).stats().peak_bytes == 0


def test_bad_arguments():
    with pytest.raises(TypeError, match="Module, not function"):
        slimgrad.slim(lambda x: x)
    with pytest.raises(TypeError, match="buget"):
        slimgrad.slim(Net(), buget="1GiB")
    with pytest.raises(TypeError, match="not list"):
        slimgrad.keep([X])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("order", ["before", "after"])
def test_peft_in_either_order(order):
    from peft import LoraConfig, get_peft_model

    def build(slim):
        torch.manual_seed(0)
        model = slim(Net()) if order == "before" else Net()
        model = get_peft_model(model, LoraConfig(target_modules=r"body\.\d*[02468]", init_lora_weights=False))
        return slim(model) if order == "after" else model

    plain, model = build(lambda m: m), build(lambda m: slimgrad.slim(m, "min"))
    assert peak_of(lambda: model(X).sum().backward()) < 0.6 * peak_of(lambda: plain(X).sum().backward())
    assert differences(state_of(plain), state_of(model)) == []


def test_explain_names_each_tensor_its_fate_and_why():
    model, scope = Net(), slimgrad.Scope("min")
    assert "No step" in scope.explain()
    with scope:
        loss = never_replayed(model(X)).sin().relu().sum()
    loss.backward()
    rows = [" ".join(line.split()) for line in scope.explain().splitlines()]
    assert len(rows) == 1 + 15 + 2
    assert any(row.startswith("gelu in body.3 Float[512, 64] 128 KiB") for row in rows)
    assert any(row.endswith("recomputed its room was needed") for row in rows)
    assert rows[-2].startswith("index_put Float[512, 64] 128 KiB kept its indices may repeat")
    assert rows[-1] == "relu Float[512, 64] 128 KiB packed backward reads only its sign"


def test_shared_module_that_is_not_registered_is_named_after_each_caller():
    shared = nn.Sequential(nn.Tanh())

    class Block(nn.Module):
        def forward(self, x):
            return shared(x)

    model = slimgrad.slim(nn.Sequential(nn.Linear(64, 64), Block(), Block()))
    model(X).sum().backward()
    places = [line.split()[2] for line in slimgrad.scope_of(model).explain().splitlines()[1:]]
    assert places == ["1.Sequential.0", "2.Sequential.0"]


def test_keep_and_paused():
    x = X.clone().requires_grad_()

    def recomputed(middle):
        with scope_for("everything") as scope:
            loss = middle(x.sin()).sin().sum()
        loss.backward()
        return scope.stats().recomputed_bytes

    def in_pause(h):
        with slimgrad.paused():
            return h * 2

    assert recomputed(lambda h: h * 2) == X.nbytes
    assert recomputed(lambda h: slimgrad.keep(h * 2)) == 0
    assert recomputed(in_pause) == 0
    assert slimgrad.keep(x) is x


def test_disabled_by_the_environment(monkeypatch):
    plain, model = Net(), slimgrad.slim(Net(), 1000)
    monkeypatch.setenv("SLIMGRAD_DISABLE", "1")
    assert peak_of(lambda: model(X).sum().backward()) == peak_of(lambda: plain(X).sum().backward())
    monkeypatch.setenv("SLIMGRAD_DISABLE", "0")
    with pytest.raises(slimgrad.BudgetError):
        model(X)


def test_verify_names_the_operator_that_differs():
    array = np.ones((64, 64), np.float32)
    weight, x = nn.Parameter(torch.from_numpy(array)), X.clone().requires_grad_()
    with scope_for("everything", verify=True):
        loss = (x.sin() @ weight).mul(2).sin().sum()
    array += 1  # a saved tensor, changed where nothing can see it
    with pytest.raises(RuntimeError, match="slimgrad: mm gave other bits"):
        loss.backward()
