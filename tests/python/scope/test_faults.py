"""After anything that goes wrong, the next step is right and no bytes stay held."""

import contextlib
import copy
import ctypes
import gc
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from exactness import differences, state_of
from support import memory_of, peak_of, resident_bytes
from torch import nn

import slimgrad

BUDGET = 2 * 2**20
X = torch.linspace(-2, 2, 512 * 64).view(512, 64)


def network():
    return nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())))


@pytest.fixture(params=[None, "min", BUDGET])
def model(request):
    """Checks on the way out that the model still trains as plain does. The garbage collector is off meanwhile."""
    plain = network()
    model = slimgrad.slim(copy.deepcopy(plain), request.param)
    gc.disable()
    yield model
    gc.enable()
    model.zero_grad()
    assert peak_of(lambda: model(X).sum().backward()) <= (BUDGET if request.param else 5 * 2**20)
    plain(X).sum().backward()
    assert differences(state_of(plain), state_of(model)) == []
    assert not torch._C._dispatch_tls_is_dispatch_key_included(torch._C._parse_dispatch_key("DeferredInit"))


def leaked_by(action, model):
    return memory_of(lambda: (action(), model.zero_grad()))[1]


def fail(*_):
    raise ValueError("on purpose")


def interrupt(*_):
    signal.raise_signal(signal.SIGINT)


def wrong_shape(*_):
    torch.ones(2, 3, requires_grad=True).clone().add_(torch.ones(4))


def catching(kind, action):
    def run():
        try:
            action()
        except kind:
            return
        pytest.fail("nothing was raised")

    return run


FAULTS = [(fail, ValueError), (interrupt, KeyboardInterrupt), (wrong_shape, RuntimeError)]


def test_dropped_result(model):
    assert leaked_by(lambda: model(X), model) == 0


@pytest.mark.parametrize(("fault", "kind"), FAULTS)
def test_fault_in_forward(model, fault, kind):
    with model[20].register_forward_hook(fault):
        assert leaked_by(catching(kind, lambda: model(X)), model) == 0


@pytest.mark.parametrize(("fault", "kind"), FAULTS)
def test_fault_in_backward(model, fault, kind):
    def step():
        catching(kind, model(X).sum().backward)()
        torch.ones(1, requires_grad=True).sum().backward()  # the engine's queue holds the rest of a failed backward

    with model[18].weight.register_hook(fault):
        assert leaked_by(step, model) == 0


def test_graph_outlives_its_scope_and_runs_twice():
    plain, model = network(), network()
    model.load_state_dict(plain.state_dict())

    def step():
        with slimgrad.Scope("min"):
            loss = model(X).sum()
        loss.backward(retain_graph=True)
        loss.backward()

    assert leaked_by(step, model) == 0
    step()
    for _ in range(2):
        plain(X).sum().backward()
    assert differences(state_of(plain), state_of(model)) == []


def test_backward_on_another_thread(model):
    plain = slimgrad.unslim(copy.deepcopy(model))
    with ThreadPoolExecutor(1) as pool:
        for each in (plain, model):
            pool.submit(each(X).sum().backward).result()
    assert differences(state_of(plain), state_of(model)) == []
    assert slimgrad.scope_of(model).stats().over_budget_bytes == 0


@pytest.mark.parametrize("scopes", ["own", "shared"])
def test_two_threads_on_the_same_weights(scopes):
    model, shared, barrier = network(), slimgrad.Scope(BUDGET), threading.Barrier(2)

    def gradients(x, scope):
        with scope:
            loss = model(x).sum()
        return torch.autograd.grad(loss, list(model.parameters()))

    def work(x):
        expected = gradients(x, slimgrad.paused())
        scope = shared if scopes == "shared" else slimgrad.Scope(BUDGET)
        barrier.wait()
        assert all(differences(expected, gradients(x, scope)) == [] for _ in range(10))
        return scope.stats(worst=True)

    with ThreadPoolExecutor(2) as pool:
        assert all(stats.recomputed_ops > 0 for stats in pool.map(work, [X, X.flip(0) * 2]))


def load_a_batch():
    torch.ones(BUDGET)


def train_another_model():
    torch.ones(BUDGET, requires_grad=True).sin().sum().backward()


@pytest.mark.parametrize("work", [load_a_batch, train_another_model])
@pytest.mark.parametrize("when", ["register_forward_hook", "register_full_backward_hook"])
def test_a_step_is_not_charged_for_an_unrelated_thread(model, work, when):
    with ThreadPoolExecutor(1) as pool, getattr(model[17], when)(lambda *_: pool.submit(work).result()):
        model(X).sum().backward()
    stats = slimgrad.scope_of(model).stats()
    assert stats.over_budget_bytes == 0
    assert stats.peak_bytes < 5 * 2**20  # the thread takes 8 MiB at a time


def test_dropout_replays_its_own_mask_while_another_thread_draws():
    stop = threading.Event()

    def draw():
        while not stop.is_set():
            torch.rand(100)

    with ThreadPoolExecutor(1) as pool:
        pool.submit(draw)
        try:
            for _ in range(20):
                scope = slimgrad.Scope(verify=True)
                scope._native.evict_everything()
                x = torch.ones(4096, requires_grad=True)
                with scope:
                    y = nn.functional.dropout(x, 0.5)
                y.sum().backward()
                assert torch.equal(x.grad, y)
                assert scope.stats().recomputed_ops == 1
        finally:
            stop.set()


@pytest.mark.filterwarnings("ignore")
def test_data_loader_forks_inside_a_scope_with_a_live_graph(model):
    class Rows(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            return (torch.ones(2**20) * index).sin()[: X.numel()].view_as(X).clone()

    with slimgrad.scope_of(model):
        loss = model(X).sum()
        loader = torch.utils.data.DataLoader(Rows(), None, num_workers=2, multiprocessing_context="fork", timeout=60)
        firsts = [batch[0, 0].item() for batch in loader]
    loss.backward()
    assert firsts == torch.arange(4.0).sin().tolist()


def run_script(script):
    run = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=120, env=os.environ)
    assert (run.returncode, run.stderr) == (0, "")


def test_exit_with_a_live_graph_inside_a_scope():
    run_script("""
import torch, slimgrad
model = slimgrad.slim(torch.nn.Sequential(*(torch.nn.Linear(64, 64) for _ in range(9))), "min")
left = model(torch.randn(512, 64)).sum()
left.backward(retain_graph=True)
scope = slimgrad.Scope(1000).__enter__()
entered = model(torch.randn(512, 64))
""")


def test_failed_allocation_during_a_replay():
    run_script("""
import pathlib, resource, torch, slimgrad
torch.set_num_threads(1)
x = torch.ones(2**24, requires_grad=True)
def forward():
    return (x.sin() * 2).sin().mul(2).sin().sum()
(expected,) = torch.autograd.grad(forward(), x)
scope = slimgrad.Scope()
scope._native.evict_everything()
with scope:
    loss = forward()
slimgrad.empty_cache()
mapped = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
limits = resource.getrlimit(resource.RLIMIT_AS)
resource.setrlimit(resource.RLIMIT_AS, (mapped + x.nbytes * 3 // 2, limits[1]))
try:
    torch.autograd.grad(loss, x, retain_graph=True)
    raise SystemExit("nothing was raised")
except (RuntimeError, MemoryError) as error:
    assert "memory" in str(error), error
resource.setrlimit(resource.RLIMIT_AS, limits)
assert torch.equal(torch.autograd.grad(loss, x)[0], expected)
with scope:
    loss = forward()
assert torch.equal(torch.autograd.grad(loss, x)[0], expected)
del loss
slimgrad.empty_cache()
assert int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize() < mapped + x.nbytes
""")


# Bounded cost.


@pytest.mark.parametrize("pool", ["1", "0"])
def test_resident_memory_follows_tensor_bytes(pool, monkeypatch):
    monkeypatch.setenv("SLIMGRAD_PAGE_POOL", pool)
    run_script(f"""
import pathlib, torch, slimgrad
from torch import nn
torch.set_num_threads(2)  # each has buffers of its own
def status(field):
    return 1024 * int(pathlib.Path("/proc/self/status").read_text().split(field + ":")[1].split()[0])
widths = [64, 96, 48, 160, 32, 128] * 4
layers = (m for a, b in zip(widths, widths[1:]) for m in (nn.Linear(a, b), nn.LayerNorm(b), nn.GELU()))
model = nn.Sequential(*layers)
model(torch.randn(64, 64)).sum().backward()
slimgrad.slim(model, "160MiB")
batches = [torch.randn(rows, 64) for rows in (16000, 9000, 14000, 11000, 15000, 16000)]
before = status("RssAnon")
for x in batches:
    model(x).sum().backward()
held = status("RssAnon")
slimgrad.empty_cache()
if {pool}:
    assert 100 * 2**20 < held - before < 170 * 2**20
    assert status("VmHWM") - status("RssFile") - before < 180 * 2**20
    assert status("RssAnon") - before < 16 * 2**20
    model(batches[0]).sum().backward()
    slimgrad.unslim(model)
    assert status("RssAnon") - before < 16 * 2**20
else:
    assert held - status("RssAnon") < 2**20
""")


def trimmed_resident_bytes():
    ctypes.CDLL(None).malloc_trim(0)
    return resident_bytes()


@pytest.mark.parametrize("entered", ["for each step", "for the whole run"])
def test_a_thousand_steps_leave_memory_flat(entered):
    model, scope = network()[:12], slimgrad.Scope("200KiB")
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

    def steps(count):
        for step in range(count):
            optimizer.zero_grad()
            with scope:
                loss = model(X[: 64 + step % 37]).sum()
            loss.backward()
            optimizer.step()
        optimizer.zero_grad()

    with scope if entered == "for the whole run" else contextlib.nullcontext():
        steps(100)
        assert memory_of(lambda: steps(5))[1] == 0
        before = trimmed_resident_bytes()
        steps(1000)
        assert trimmed_resident_bytes() - before < 2**20
    assert scope.stats().recomputed_ops > 0
    assert scope.stats(worst=True).over_budget_bytes == 0


def test_entered_scope_does_not_grow_while_nothing_is_trained():
    x = torch.ones(8, requires_grad=True)
    with slimgrad.Scope("min"):
        for phase in range(2):
            before = trimmed_resident_bytes()
            for _ in range(10_000 * (1 + 2 * phase)):
                x.sin() + 1
        assert trimmed_resident_bytes() - before < 8 * 2**20  # 60,000 records would take 50 MiB
