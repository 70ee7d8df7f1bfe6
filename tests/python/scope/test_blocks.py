"""However a `with` block ends, it leaves nothing behind."""

import contextlib
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import slimgrad
from slimgrad._native import _C


def is_in_a_scope():
    return nn.functional.dropout(torch.ones(256, 256, requires_grad=True)).grad_fn.name() != "MulBackward0"


def interrupt_last_operator_in(manager):
    big = torch.ones(1000, 1000)
    previous = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            with manager:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.001)
                _ = big @ big @ big  # Python looks for signals at a call, and this line has none
            while True:
                pass
    finally:
        signal.signal(signal.SIGVTALRM, previous)
    return caught  # a notebook keeps the traceback too


def test_ctrl_c_leaves_a_scope():
    scope = slimgrad.Scope("1GiB")
    _traceback = interrupt_last_operator_in(scope)
    assert not is_in_a_scope()


def test_ctrl_c_ends_a_pause():
    with slimgrad.Scope():
        _traceback = interrupt_last_operator_in(slimgrad.paused())
        assert is_in_a_scope()


def test_ctrl_c_ends_skip_init():
    _traceback = interrupt_last_operator_in(slimgrad.skip_init())
    assert torch._C._len_torch_function_stack() == 0
    assert nn.init.constant_(nn.Parameter(torch.zeros(2)), 3).tolist() == [3, 3]


def test_paused_is_a_decorator_too():
    with slimgrad.Scope():
        assert not slimgrad.paused()(is_in_a_scope)()
        assert is_in_a_scope()


def test_generator_that_ends_on_another_thread_leaves_its_own_block():
    closed = []

    class Guard(str):
        def close(self, has_failed):
            closed.append(self)

    class Manager(_C.Block):
        def _open(self):
            return Guard(names.pop(0))

    def stream():
        with manager:
            yield

    names, manager = ["generator", "caller"], Manager()
    generator = stream()
    with ThreadPoolExecutor(1) as other:
        other.submit(next, generator).result()
    with manager:
        list(generator)
    assert closed == ["generator", "caller"]


class Averaging(nn.Linear):
    """Assigns to its buffers: one that is state, and one that is a cache."""

    def __init__(self):
        super().__init__(64, 64)
        self.register_buffer("mean", torch.zeros(64))
        self.register_buffer("table", torch.zeros(0), persistent=False)
        self.rows = 0

    def forward(self, x):
        if len(x) > self.rows:
            self.rows, self.table = len(x), torch.arange(len(x))[:, None]
        for _ in range(2):
            self.mean = 0.9 * self.mean + x.mean(0)
        return super().forward(x - self.mean + self.table).tanh()


@pytest.mark.parametrize("where", ["slim", "scope", "both"])
def test_refused_forward_gives_back_the_buffers_that_it_replaced(where):
    model, x = Averaging(), torch.ones(512, 64)
    before = model.mean
    if where != "scope":
        slimgrad.slim(model, 1000 if where == "slim" else None)
    with pytest.raises(slimgrad.BudgetError), contextlib.nullcontext() if where == "slim" else slimgrad.Scope(1000):
        model(x)
    assert model.mean is before
    slimgrad.slim(model, "1GiB")(x)
    assert torch.equal(model.mean, torch.ones(64) * 0.9 + 1)
