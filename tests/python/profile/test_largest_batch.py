import contextlib
import copy
import gc
import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from exactness import differences
from support import resident_bytes
from torch import nn
from torch.utils._pytree import tree_leaves

import slimgrad

# In a process of its own, since a limit is on all that is resident.
FITTING = """
import contextlib, json, sys, torch, slimgrad
from torch import nn

torch.set_num_threads(2)  # each has buffers of its own

def status(key):
    return next(int(line.split()[1]) * 1024 for line in open("/proc/self/status") if line.startswith(key))

model = nn.Sequential(*(layer for _ in range(16) for layer in (nn.Linear(32, 32), nn.Tanh())))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
sizes = []

def make_step(size, scope=contextlib.nullcontext(), pairwise=False):
    sizes.append(size)
    batch = torch.randn(size, 32) if pairwise else torch.randn(size, 512, 32)
    def step():
        optimizer.zero_grad()
        with scope:
            output = model(batch)
            loss = (output @ output.T if pairwise else output).square().mean()
            del output
        loss.backward()
        optimizer.step()
    return step

make_step(2, slimgrad.Scope("min"))()
before = status("VmRSS")
limit = before + 200 * 2**20
found = slimgrad.largest_batch(make_step, limit)
result = {"plain": found.plain, "slim": found.slim, "tried": max(sizes), "search": status("VmHWM") - before}
pairs = slimgrad.largest_batch(lambda size: make_step(size, pairwise=True), limit).plain

scope = slimgrad.Scope(limit=limit)
make_step(found.slim, scope)()
result.update(slim_resident=status("VmHWM") - before, slim_over=scope.stats().over_budget_bytes)
with contextlib.suppress(slimgrad.BudgetError):
    make_step(found.slim * 3 // 2, slimgrad.Scope(limit=limit))()
    result["larger_fits"] = True
result["plain_peak"] = slimgrad.profile(lambda: make_step(found.plain)()).peak_bytes
result["pairwise_peak"] = slimgrad.profile(lambda: make_step(pairs, pairwise=True)()).peak_bytes
print(json.dumps(result))
"""


def test_the_answers_fit_and_larger_ones_dont():
    source = Path(slimgrad.__file__).parents[1]
    run = subprocess.run([sys.executable, "-c", FITTING], cwd=source, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    result = json.loads(run.stdout)
    mib = 2**20
    assert result["slim"] > 2 * result["plain"] > 8 * result["tried"]
    assert result["search"] < 60 * mib
    assert result["slim_resident"] < 200 * mib and result["slim_over"] == 0
    assert "larger_fits" not in result
    room = 0.9 * (200 - 48) * mib  # what a limit leaves for tensors
    assert 0.85 * room < result["plain_peak"] < 1.05 * room
    assert 0.85 * room < result["pairwise_peak"] < 1.05 * room


def limit_leaving(mib):
    gc.collect()
    slimgrad.empty_cache()  # what other tests left would be room too
    return resident_bytes() + mib * 2**20


@pytest.mark.parametrize("trained", [False, True])
@pytest.mark.parametrize("budget", ["plain", "1KiB"])
def test_it_changes_nothing(trained, budget):
    # Batch norm refuses a batch of one, and the model's own budget refuses any.
    model = nn.Sequential(nn.Linear(64, 4096), nn.BatchNorm1d(4096), nn.Dropout(), nn.Linear(4096, 8))
    optimizer = torch.optim.Adam(model.parameters())

    def make_step(size):
        def step():
            optimizer.zero_grad()
            model(torch.randn(size, 64)).square().mean().backward()
            optimizer.step()

        return step

    def everything():
        state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        tensors = [*model.state_dict().values(), *(weight.grad for weight in model.parameters()), *state]
        return [None if tensor is None else tensor.clone() for tensor in tensors] + [torch.get_rng_state()]

    if trained:
        make_step(4)()
    if budget != "plain":
        slimgrad.slim(model, budget)
    before = everything()
    found = slimgrad.largest_batch(make_step, limit_leaving(200))
    assert differences(before, everything()) == []
    assert found.slim >= found.plain > 1000
    assert str(found) == f"largest batch: {found.plain} plain, {found.slim} with slimgrad"


def stepped_in_backward(model):
    optimizers = {weight: torch.optim.Adam([weight], amsgrad=True) for weight in model.parameters()}

    def update(weight):
        optimizers[weight].step()
        optimizers[weight].zero_grad()

    for weight in optimizers:
        weight.register_post_accumulate_grad_hook(update)
    return lambda x: model(x).square().mean().backward(), lambda: [o.state_dict() for o in optimizers.values()]


def with_a_teacher(model):
    teacher = copy.deepcopy(model).requires_grad_(False)

    def step(x):
        (model(x) - teacher(x + 1)).square().mean().backward()
        for weight in teacher.parameters():
            weight.data = 0.9 * weight.data

    return step, teacher.state_dict


def with_state_in_python(model):
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)

    def closure(x):
        optimizer.zero_grad()
        (loss := model(x).square().mean()).backward()
        return loss

    return lambda x: optimizer.step(lambda: closure(x)), optimizer.state_dict


@pytest.mark.parametrize("call", ["largest_batch", "profile"])
@pytest.mark.parametrize("recipe", [stepped_in_backward, with_a_teacher, with_state_in_python])
def test_a_trial_run_leaves_no_trace_in_other_recipes(recipe, call):
    def run(tried):
        torch.manual_seed(0)
        model, x = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 64)), torch.randn(8, 64)
        step, state = recipe(model)
        if tried and call == "profile":
            slimgrad.profile(lambda: step(x))
        else:
            step(x)
        if tried and call == "largest_batch":
            slimgrad.largest_batch(lambda size: lambda: step(torch.randn(size, 64)), limit_leaving(200))
        leaves = tree_leaves([model.state_dict(), state()])
        return [torch.as_tensor(leaf) for leaf in leaves if leaf is not None]

    assert differences(run(tried=False), run(tried=True)) == []


def test_a_lazy_layer_is_refused_and_stays_whole():
    model = nn.Sequential(nn.LazyLinear(8), nn.Tanh())
    with pytest.raises(RuntimeError, match=r"a LazyLinear has no weights yet.*Run the model once first"):
        slimgrad.largest_batch(lambda size: lambda: model(torch.ones(size, 4)).sum().backward(), limit_leaving(200))
    assert model(torch.ones(2, 4)).shape == (2, 8)


def test_it_tries_nothing_that_would_not_fit():
    weight = torch.ones(1, requires_grad=True)
    peaks = []

    def make_step(size):
        def step():
            x = weight * torch.ones(size, 2**20)  # 4 MiB a sample, and as much for each of these
            for _ in range(40):
                x = x.tanh()
            x.sum().backward()

        return step

    def watched(size):
        step = make_step(size)
        return lambda: (step(), peaks.append(resident_bytes()))

    limit = limit_leaving(160)
    found = slimgrad.largest_batch(watched, limit)
    assert found.plain == 0 and 1 <= found.slim <= 4
    assert max(peaks) < limit


@pytest.mark.parametrize("error", [KeyboardInterrupt, torch.OutOfMemoryError])
def test_some_errors_end_the_search_at_once(error):
    sizes = []

    def make_step(size):
        sizes.append(size)
        raise error

    with pytest.raises(error):
        slimgrad.largest_batch(make_step)
    assert sizes == [1]


def test_bad_arguments():
    weight = torch.ones(8, requires_grad=True)

    def fixed_step():
        weight.sin().sum().backward()

    for make_step, limit, kind, match in [
        (3, "auto", TypeError, "function of the batch size"),
        (lambda size: None, "auto", TypeError, "must return a function"),
        (lambda size: fixed_step, "1,5GB", ValueError, "not a size"),
        (lambda size: fixed_step, "1MiB", ValueError, "already holds"),
        (lambda size: fixed_step, "auto", ValueError, "doesn't grow"),
        (lambda size: contextlib.nullcontext, "auto", ValueError, "no backward"),
        (lambda size: lambda: {}["mine"], "auto", KeyError, "mine"),
    ]:
        with pytest.raises(kind, match=match):
            slimgrad.largest_batch(make_step, limit)
    assert weight.grad is None
