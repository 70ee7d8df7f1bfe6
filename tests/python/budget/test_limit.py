"""`limit=` against the process's real memory, as the kernel reports it."""

import ctypes
import gc
import resource
import warnings
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from exactness import differences, state_of
from torch import nn

import slimgrad

MIB = 2**20
pytestmark = pytest.mark.filterwarnings("error:slimgrad")


def status_bytes(key):
    lines = Path("/proc/self/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(f"{key}:"))


def limit_with(room_mib):
    """A limit that leaves so much. The kernel's record of the peak starts afresh."""
    gc.collect()
    slimgrad.empty_cache()
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    return status_bytes("VmRSS") + room_mib * MIB


def peak_bytes():
    return status_bytes("VmHWM")


def blocks(depth, width, wider=4):
    def block():
        return nn.LayerNorm(width), nn.Linear(width, wider * width), nn.GELU(), nn.Linear(wider * width, width)

    return nn.Sequential(*(layer for _ in range(depth) for layer in block()))


@pytest.fixture(autouse=True)
def warmed_up_and_cleaned_up():
    model = slimgrad.slim(blocks(1, 8), "min")
    model(torch.randn(8, 8)).sum().backward()
    torch.optim.AdamW(model.parameters()).step()  # imports what it needs
    yield
    gc.collect()  # a traceback may hold a scope, whose limit would bind the next test's optimiser


class Unrepeatable(nn.Module):
    """What it saves can't be recomputed."""

    def forward(self, x):
        with slimgrad.paused():
            return x.tanh()


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls = self.calls + 1
        return x


@pytest.mark.parametrize(("rows", "depth"), [(16384, 100), (256, 4000), (2**19, 1)])
def test_a_forward_that_cannot_fit_is_stopped_within_the_limit_and_undone(rows, depth):
    first = nn.Sequential(nn.Linear(2, 2), Counter(), nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 96))
    model, x = nn.Sequential(first, *[Unrepeatable()] * depth), torch.randn(rows, 2)
    before = [each.clone() for each in (*model.buffers(), torch.get_rng_state())]
    slimgrad.slim(model, limit=(limit := limit_with(100)))
    with pytest.raises(slimgrad.BudgetError, match=r"Forward was stopped at \w+.*Raise the limit by"):
        model(x)
    assert peak_bytes() <= limit
    assert differences(before, [*model.buffers(), torch.get_rng_state()]) == []


def test_a_product_that_is_stopped_leaves_onednn_on():
    # Without bfloat16 instructions, oneDNN takes a workspace in float32, so it is stopped in there.
    x = torch.ones(2, 4096, 16, dtype=torch.bfloat16, requires_grad=True)
    with pytest.raises(slimgrad.BudgetError), slimgrad.Scope(limit=limit_with(130)):
        x.bmm(x.mT).float()
    assert torch.backends.mkldnn.enabled


def test_a_stopped_forward_can_be_tried_again_inside_the_block():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Dropout(), nn.Linear(2, 4096))

    x = torch.randn(16384, 2)
    plain = build()
    plain(x[:64]).sum().backward()
    model = build()
    with slimgrad.Scope(limit=limit_with(100)):
        with pytest.raises(slimgrad.BudgetError):
            model(x)
        model(x[:64]).sum().backward()
    assert differences(state_of(plain), state_of(model)) == []


class Classifier(nn.Linear):
    def forward(self, rows):
        return F.cross_entropy(super().forward(torch.ones(rows, 4)), torch.zeros(rows, dtype=torch.long))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_is_refused_within_the_limit(mode):
    model = slimgrad.slim(Classifier(4, 8192), limit=(limit := limit_with(120)))
    model(64).backward()
    trained = repr(slimgrad.scope_of(model).stats())
    with mode():
        model(512)
        with pytest.raises(slimgrad.BudgetError):
            model(3072)
        model(512)
    assert peak_bytes() <= limit
    assert repr(slimgrad.scope_of(model).stats()) == trained


def test_evaluation_over_the_limit_can_warn_instead():
    model = slimgrad.slim(Classifier(4, 8192), limit=limit_with(60), on_overflow="warn")
    with pytest.warns(UserWarning, match="over its limit"), torch.no_grad():
        model(2048)


@pytest.mark.parametrize("make", [lambda: torch.ones(16384), lambda: b"x" * 65536], ids=["tensors", "bytes"])
def test_the_pools_idle_pages_leave_room_for_what_comes_between_steps(make):
    model, x = blocks(10, 16, 32), torch.randn(4096, 16)
    slimgrad.slim(model, limit=(limit := limit_with(160)))
    model(x).sum().backward()
    held = [make() for _ in range(1600)]
    assert peak_bytes() <= limit, len(held)


def test_gradients_that_are_freed_after_forward_make_room():
    model = blocks(3, 1024)  # 96 MiB
    slimgrad.slim(model, limit=(limit := limit_with(220)))
    for rows in (8, 7, 7, 7):
        loss = model(torch.randn(rows, 1024)).sum()
        model.zero_grad()
        loss.backward()
        assert slimgrad.scope_of(model).stats().over_budget_bytes == 0
    assert peak_bytes() <= limit


def test_the_last_output_that_the_loop_holds_is_counted():
    model, x = nn.Sequential(blocks(8, 16, 32), nn.Linear(16, 2048)), torch.randn(4096, 16)
    slimgrad.slim(model, limit=(limit := limit_with(220)))
    for _ in range(3):
        output = model(x)
        output.sum().backward()
    assert peak_bytes() <= limit


def test_small_tensors_and_the_steps_records_are_counted():
    weight, x = torch.ones(8192, requires_grad=True), torch.randn(8192)
    scope = slimgrad.Scope(limit=(limit := limit_with(120)))
    for _ in range(4):  # a later step begins with the last one's free heap still resident
        with scope:
            h = x
            for _ in range(3000):
                h = (h * weight).sin()
        h.sum().backward()
    assert peak_bytes() <= limit


def test_a_forward_whose_records_alone_pass_the_limit_is_stopped():
    h = torch.ones(8, requires_grad=True)
    with pytest.raises(slimgrad.BudgetError, match="was stopped"), slimgrad.Scope(limit=(limit := limit_with(50))):
        for _ in range(1_000_000):
            h = h.sin()
    assert peak_bytes() <= limit


def test_an_optimiser_whose_state_cannot_fit_is_refused_before_its_step():
    model, x = blocks(2, 1024), torch.randn(4, 1024)  # 64 MiB
    bias = model[1].bias.clone()
    slimgrad.slim(model, limit=(limit := limit_with(170)))
    model(x).sum().backward()
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(slimgrad.BudgetError, match=r"too small for AdamW.*Raise the limit by"):
        optimizer.step()
    assert not optimizer.state
    assert torch.equal(bias, model[1].bias)
    torch.optim.SGD(model.parameters(), momentum=0.9).step()
    assert peak_bytes() <= limit


def test_code_that_passes_the_limit_after_every_step_warns_and_is_then_refused():
    model, x = slimgrad.slim(blocks(1, 8), limit=limit_with(80)), torch.randn(4, 8)

    def step():
        model(x).sum().backward()
        torch.ones(110 * MIB, dtype=torch.uint8)

    step()
    with pytest.warns(UserWarning, match="between two steps"):
        step()
    with warnings.catch_warnings(), pytest.raises(slimgrad.BudgetError, match="each of the last two steps"):
        step()


def test_auto_knows_ulimit():
    model, x = blocks(16, 16, 32), torch.randn(4096, 16)
    limit_with(0)
    before = resource.getrlimit(resource.RLIMIT_DATA)
    resource.setrlimit(resource.RLIMIT_DATA, (status_bytes("VmData") + 160 * MIB, before[1]))
    try:
        slimgrad.slim(model, limit="auto")(x).sum().backward()
    finally:
        resource.setrlimit(resource.RLIMIT_DATA, before)
    assert slimgrad.scope_of(model).stats().peak_bytes < 110 * MIB


def test_auto_divides_the_host_among_its_ranks(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "1000000")
    with pytest.raises(slimgrad.BudgetError):
        slimgrad.slim(blocks(1, 8), limit="auto")(torch.randn(4, 8))
