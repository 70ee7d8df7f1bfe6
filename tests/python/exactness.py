"""Runs a program plain and in a scope, and compares every bit."""

import contextlib

import torch
from support import same_bits

import slimgrad

MODES = ["free", "min", "everything"]


def scope_for(mode, **options):
    """`mode` is a budget, "free" for none, or "everything" to force every possible eviction whatever its size."""
    scope = slimgrad.Scope(None if mode in ("free", "everything") else mode, **options)
    if mode == "everything":
        scope._native.evict_everything()
    return scope


ROW_ZERO_TWICE = torch.zeros(2, dtype=torch.long)


def never_replayed(x):
    """A copy of `x` by an operator that may race, as far as a scope can tell, so that its result can only be kept."""
    return x.index_put((ROW_ZERO_TWICE,), x.new_zeros(()), accumulate=True)


def outcome(program, scope):
    """The tensors that `program(scope)` returns, and the random state that it leaves."""
    torch.manual_seed(0)
    results = program(scope)
    results = [results] if isinstance(results, torch.Tensor) else list(results)
    return [*results, torch.get_rng_state()]


def differences(expected, actual):
    assert len(expected) == len(actual)
    return [index for index, pair in enumerate(zip(expected, actual, strict=True)) if not same_bits(*pair)]


def assert_exact(program, mode, runs=2):
    """The second run follows a plan. Returns the scope."""
    expected = outcome(program, contextlib.nullcontext())
    assert any(tensor is not None for tensor in expected[:-1]), "the program returns nothing to compare"
    scope = scope_for(mode)
    for run in range(runs):
        assert differences(expected, outcome(program, scope)) == [], f"run {run}"
    return scope


def state_of(model):
    return [*(parameter.grad for parameter in model.parameters()), *model.buffers()]
