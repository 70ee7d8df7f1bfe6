"""A slimmed model keeps its budget and runs its own weights, however it is called, patched or copied."""

import copy
import dataclasses
import gc
import pickle
import types
import weakref

import pytest
import torch
from exactness import differences, state_of
from support import peak_of
from torch import nn
from training import Tower, batch

import slimgrad
from slimgrad import _names

X = torch.linspace(-2, 2, 512 * 64).view(512, 64)


def small():
    return nn.Sequential(nn.Linear(64, 64), nn.GELU())


def pickled(model):
    return pickle.loads(pickle.dumps(model))


def with_copied_dict(module):
    """As learn2learn clones a module."""
    clone = module.__new__(type(module))
    clone.__dict__ = module.__dict__.copy()
    return clone


def through_parts(model, x):
    x = model.stem(x)
    for block in model.blocks:
        x = block(x)
    return model.head(x).square().mean()


def replace_forward(model):
    model.forward = types.MethodType(through_parts, model)
    return model


def add_blocks(model):
    model.blocks = Tower().blocks
    return lambda x: through_parts(model, x)


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy, pickled], ids=["itself", "deep", "pickled"])
@pytest.mark.parametrize(
    "make_call",
    [replace_forward, lambda model: replace_forward(model).forward, add_blocks],
    ids=["replaced", "replaced_and_direct", "added_parts"],
)
def test_budget_holds_without_the_slimmed_forward(make_call, duplicate):
    def run(budget):
        torch.manual_seed(0)
        model = duplicate(slimgrad.slim(Tower(), budget) if budget else Tower())
        call, x = make_call(model), batch()
        return max(peak_of(lambda: call(x).backward()) for _ in range(2)), model

    plain_peak, plain = run(None)
    peak, model = run(plain_peak // 2)
    assert peak <= plain_peak // 2
    assert differences(state_of(plain), state_of(model)) == []


def test_parts_leave_the_budget_with_unslim_and_with_the_model():
    model = slimgrad.slim(small(), 1000)
    layer = model[0]
    with pytest.raises(slimgrad.BudgetError):
        layer(X)
    copy.deepcopy(layer)(X)
    assert set(vars(slimgrad.unslim(model)[0])) == set(vars(small()[0]))
    layer(X)
    slimgrad.slim(model, 1000)
    del model
    layer(X)


def test_shared_part_is_bound_by_the_model_that_calls_it():
    shared = small()
    tight, loose = slimgrad.slim(nn.Sequential(shared), 1000), slimgrad.slim(nn.Sequential(shared), "1GiB")
    loose(X).sum().backward()
    with pytest.raises(slimgrad.BudgetError):
        tight(X)


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.copy, copy.deepcopy, pickled])
def test_deleted_model_is_freed_without_the_garbage_collector(duplicate):
    gc.disable()
    try:
        model = duplicate(slimgrad.slim(small()))
        model(X).sum().backward()
        weight, forward = weakref.ref(model[0].weight), model.forward
        del model
        assert weight() is None
    finally:
        gc.enable()
    with pytest.raises(ReferenceError, match="hold the model itself"):
        forward(X)


def test_shallow_copy_runs_as_itself_when_forward_is_called_directly():
    model = slimgrad.slim(nn.Dropout())
    clone = copy.copy(model).eval()
    assert torch.equal(clone.forward(X), X)
    assert not torch.equal(model.forward(X), X)
    assert slimgrad.scope_of(clone) is slimgrad.scope_of(model)
    del model
    assert torch.equal(clone(X), X)


def test_clone_of_the_dict_runs_as_itself_or_raises():
    class CallsForward(nn.Sequential):
        def forward(self, x):
            return self[0].forward(x)

    model = slimgrad.slim(nn.Dropout())
    assert torch.equal(CallsForward(with_copied_dict(model)).eval()(X), X)
    clone = with_copied_dict(model).eval()
    with pytest.raises(RuntimeError, match="can't tell the clone from the original"):
        clone.forward(X)
    assert torch.equal(clone(X), X)
    assert torch.equal(clone.forward(X), X)
    assert not torch.equal(model.forward(X), X)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("build", "duplicate"),
    [
        *((torch.fx.symbolic_trace, duplicate) for duplicate in (copy.copy, copy.deepcopy, pickled)),
        (torch.jit.script, copy.deepcopy),
        (lambda model: nn.utils.parametrizations.weight_norm(model[0]), copy.deepcopy),
    ],
)
def test_modules_that_copy_themselves_keep_the_budget(build, duplicate):
    model = slimgrad.slim(build(small()), 1000)
    clone = duplicate(model)
    with pytest.raises(slimgrad.BudgetError):
        clone(X)
    slimgrad.unslim(model)
    assert torch.equal(slimgrad.unslim(clone)(X), model(X))


def test_model_that_is_pickled_by_way_of_its_forward():
    model = slimgrad.slim(small(), 1000)
    forward, clone = pickled((model.forward, model))
    for call in (forward, clone, clone[0]):
        with pytest.raises(slimgrad.BudgetError):
            call(X)


def test_changing_the_signature_does_not_change_what_runs():
    from peft import LoraConfig, get_peft_model
    from peft.helpers import update_forward_signature

    model = slimgrad.slim(get_peft_model(small(), LoraConfig(target_modules=["0"])))
    model.get_base_model().register_forward_hook(lambda module, args, output: 2 * output)
    before = model(X)
    update_forward_signature(model)
    assert torch.equal(model(X), before)


def test_module_that_cannot_be_hashed():
    @dataclasses.dataclass
    class Loss(nn.Module):
        def __post_init__(self):
            super().__init__()

        def forward(self, x):
            return x.sin().sin().sum()

    loss, x = Loss(), X.clone().requires_grad_()
    with slimgrad.Scope():
        loss(x).backward()
    slimgrad.slim(loss)(x).backward()
    assert "sin in Loss" in slimgrad.scope_of(loss).explain()


def test_modules_made_in_forward_do_not_rename_the_model(monkeypatch):
    class Net(nn.ModuleList):
        def forward(self, x):
            for layer in self:
                x = nn.Sequential(nn.Tanh())(layer(x))
            return x

    model, named, walk = slimgrad.slim(Net(nn.Linear(64, 64) for _ in range(20))), [], _names.modules_under
    monkeypatch.setattr(_names, "modules_under", lambda root, prefix: named.append(root) or walk(root, prefix))
    model(X)
    assert len(named) == 20
    assert model not in named


def test_compiling_gives_the_graphs_of_a_plain_model():
    class Broken(nn.Linear):
        def forward(self, x):
            x = super().forward(x)
            torch._dynamo.graph_break()
            return x.sin()

    def run(slim):
        torch.manual_seed(0)
        torch.compiler.reset()
        model, graphs = nn.Sequential(*(Broken(64, 64) for _ in range(10)), small()), []
        model[-1][0].register_forward_hook(lambda module, args, output: 2 * output)
        compiled = torch.compile(slim(model), backend=lambda graph, _: graphs.append(graph) or graph)
        with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
            compiled(X).sum().backward()
        return model, len(graphs)

    (plain, plain_graphs), (model, graphs) = run(lambda model: model), run(lambda model: slimgrad.slim(model, "min"))
    assert graphs == plain_graphs
    assert differences(state_of(plain), state_of(model)) == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("strict", [False, True])
def test_export(strict):
    model = slimgrad.slim(small(), 1000)
    model[0].register_forward_hook(lambda module, args, output: 2 * output)
    exported = torch.export.export(model, (X,), strict=strict).module()
    assert torch.equal(exported(X), slimgrad.unslim(model)(X))
