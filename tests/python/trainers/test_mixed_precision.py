"""bf16 autocast, by hand and through Accelerate, which wraps `forward` and unwraps it again."""

import copy
import inspect
import pickle

import pytest
import torch
from accelerate import Accelerator, find_executable_batch_size
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from accelerate.state import AcceleratorState
from support import peak_of
from training import WIDTH, Run, Tower, batch, slimmed

import slimgrad


def train(model, forward=None):
    torch.manual_seed(1)
    optimizer, run = torch.optim.AdamW(model.parameters(), lr=1e-2), Run()
    for _ in range(3):
        x = batch()
        optimizer.zero_grad()
        run.measure(lambda x=x: (forward or model)(x).backward())
        run.note(*(parameter.grad for parameter in model.parameters()))
        optimizer.step()
    run.note(*model.state_dict().values(), torch.get_rng_state())
    return run


def tower():
    torch.manual_seed(0)
    return Tower()


def product_workspace():
    """A CPU without bfloat16 instructions sums a product in a float32 buffer, which no budget can shrink."""
    x, weight = batch().bfloat16(), torch.ones(WIDTH, 3 * WIDTH).bfloat16()
    return peak_of(lambda: x @ weight) - (x @ weight).nbytes


def assert_exact_and_within(run, plain, share, fixed_bytes=0):
    run.assert_same_as(plain, share)
    run.assert_within([share * (peak - fixed_bytes) + fixed_bytes for peak in plain.peaks], share)


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize("cache", [True, False])
def test_autocast(cache):
    def run_in(mode):
        model = slimmed(tower(), mode)
        return train(model, torch.autocast("cpu", torch.bfloat16, cache_enabled=cache)(model.__call__))

    plain = run_in("plain")
    for mode, share in {"free": 0.9, int(0.7 * min(plain.peaks)): 0.7}.items():
        assert_exact_and_within(run_in(mode), plain, share)
    assert_exact_and_within(run_in("min"), plain, 0.55, product_workspace())
    run_in("everything").assert_same_as(plain, "everything")


@pytest.fixture
def accelerator():
    AcceleratorState._reset_state(reset_partial_state=True)
    yield Accelerator(mixed_precision="bf16", cpu=True)
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.fixture(params=["slim_first", "prepare_first"])
def prepared(request, accelerator):
    if request.param == "slim_first":
        return accelerator.prepare(slimmed(tower(), "min"))
    return slimmed(accelerator.prepare(tower()), "min")


def test_prepared_model(accelerator, prepared):
    plain = accelerator.prepare(tower())
    assert inspect.signature(prepared.forward) == inspect.signature(plain.forward)
    assert_exact_and_within(train(prepared), train(plain), 0.55, product_workspace())


def test_copy_of_a_prepared_model_runs_its_own_weights_in_its_own_scope(accelerator, prepared):
    plain = train(accelerator.prepare(tower()))
    assert_exact_and_within(train(copy.deepcopy(prepared)), plain, 0.55, product_workspace())
    assert all(parameter.grad is None for parameter in prepared.parameters())
    assert slimgrad.scope_of(prepared).stats().peak_bytes == 0


def test_prepared_model_takes_new_options_and_is_unslimmed(accelerator, prepared):
    with pytest.raises(slimgrad.BudgetError):
        slimgrad.slim(prepared, 1000)(batch())
    slimgrad.unslim(prepared).load_state_dict(tower().state_dict())
    run, plain = train(prepared), train(accelerator.prepare(tower()))
    run.assert_same_as(plain, "unslimmed")
    assert run.peaks == plain.peaks


@pytest.mark.parametrize("duplicate", [lambda model: model, copy.deepcopy], ids=["itself", "copy"])
def test_unwrapping_takes_off_autocast_and_leaves_the_scope(accelerator, duplicate):
    model = duplicate(accelerator.prepare(slimmed(tower(), "min")))
    model = pickle.loads(pickle.dumps(accelerator.unwrap_model(model, keep_fp32_wrapper=False)))
    assert_exact_and_within(train(model), train(tower()), 0.5)


@pytest.mark.parametrize("again", ["plain", "min"])
def test_unwrapping_that_takes_every_wrapper_off(accelerator, again):
    model = accelerator.unwrap_model(slimmed(accelerator.prepare(tower()), "min"), keep_fp32_wrapper=False)
    assert_exact_and_within(train(slimmed(model, again)), train(tower()), 0.5)


def test_hooks_that_replace_forward_and_are_removed_again():
    model = slimmed(tower(), "min")
    add_hook_to_module(model, ModelHook())
    plain = tower()
    assert_exact_and_within(train(model), train(plain), 0.5)
    assert_exact_and_within(train(remove_hook_from_module(model)), train(plain), 0.5)


def test_batch_size_finder_stops_at_the_budget():
    model, budget = slimmed(tower(), "4MiB"), 4 * 2**20

    @find_executable_batch_size(starting_batch_size=2048)
    def rows_that_fit(rows):
        model(batch(rows))
        return rows

    x = batch(rows_that_fit())
    assert 1024 <= len(x) < 2048
    assert peak_of(lambda: model(x).backward()) <= budget


def test_compiled_prepared_model_is_as_without_us(accelerator):
    def gradient(mode):
        model = accelerator.prepare(slimmed(torch.nn.Linear(64, 64), mode))
        torch.nn.init.constant_(model.weight, 0.3)
        torch.compile(model, backend="eager", fullgraph=True)(torch.ones(8, 64)).sum().backward()
        return model.weight.grad

    assert torch.equal(gradient("min"), gradient("plain"))
