"""Runs a call through `torch.nn.functional` and through ours, and compares all that can be observed."""

import itertools
import math
import warnings

import pytest
import torch
from support import same_bits

import slimgrad

PLAIN = torch.nn.functional
SLIM = slimgrad.nn.functional
DTYPES = [torch.float32, torch.float64, torch.bfloat16, torch.float16]
LAYOUTS = ["contiguous", "channels_last", "first_last", "reversed", "strided", "expanded"]


def values(*sizes, dtype=torch.float32, special=0.0):
    """Normal values, of which a share of `special` are NaN, infinite, zero or denormal."""
    x = torch.randn(sizes, dtype=torch.float64)
    odd = torch.tensor([math.nan, math.inf, -math.inf, 0.0, -0.0, torch.finfo(dtype).tiny / 4], dtype=torch.float64)
    return torch.where(torch.rand(sizes) < special, odd[torch.randint(len(odd), sizes)], x).to(dtype)


def laid_out(x, layout):
    """A copy of `x`. An expanded one repeats its first slice."""
    if layout in ("channels_last", "first_last") and x.dim() >= 3:
        dim = 1 if layout == "channels_last" else 0
        return x.movedim(dim, -1).clone(memory_format=torch.contiguous_format).movedim(-1, dim)
    if layout == "reversed":
        order = list(reversed(range(x.dim())))
        return x.permute(order).clone(memory_format=torch.contiguous_format).permute(order)
    if layout == "strided":
        return torch.stack([x, x], -1)[..., 1]
    if layout == "expanded" and x.numel() > 0 and x.dim() > 0:
        return x[:1].clone().expand(x.shape)
    return x.clone()


def subsets(count):
    """Every choice of which of `count` tensors need a gradient."""
    return list(itertools.product([False, True], repeat=count))


def observe(call, functional, tensors, trained, layout, grad_layout, special, second):
    torch.manual_seed(1)
    inputs = [laid_out(x, layout).requires_grad_(flag) for x, flag in zip(tensors, trained, strict=True)]
    results = call(functional, *inputs)
    seen = [torch.get_rng_state(), *(results if isinstance(results, tuple) else [results])]
    output = seen[1]
    if not output.requires_grad:
        return seen
    grad = laid_out(values(*output.shape, dtype=output.dtype, special=special), grad_layout).requires_grad_(second)
    sources = [x for x in inputs if x.requires_grad]
    grads = torch.autograd.grad(output, sources, grad, create_graph=second, allow_unused=True)
    seen += grads
    if second:
        penalty = output.sum() + sum(g.square().sum() for g in grads if g is not None)
        seen += torch.autograd.grad(penalty, [grad, *sources], allow_unused=True)
    return seen


def assert_as_plain(
    call, *tensors, trained=None, layout="contiguous", grad_layout=None, special=0.0, second=False, note=""
):
    """`call(functional, *tensors)` has plain's results, gradients, strides and random state, or raises as plain does.

    With `second`, so do the gradients of a gradient penalty. Returns whether plain took the call.
    """
    options = (tensors, trained or [True] * len(tensors), layout, grad_layout or layout, special, second)
    case = f"{note} {[(list(x.shape), x.dtype) for x in tensors]} {options[1:]}"
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            expected = observe(call, PLAIN, *options)
        except (RuntimeError, ValueError, IndexError) as error:
            with pytest.raises(type(error)):
                observe(call, SLIM, *options)
            return False
        actual = observe(call, SLIM, *options)
    for index, (ours, theirs) in enumerate(zip(actual, expected, strict=True)):
        assert same_bits(ours, theirs), f"the values of tensor {index} differ: {case}"
        if ours is not None:
            assert ours.stride() == theirs.stride(), f"the strides of tensor {index} differ: {case}"
            assert ours.requires_grad == theirs.requires_grad, f"tensor {index} differs in requires_grad: {case}"
    return True


def saved_by(call):
    """The tensors that `call()` saves for backward."""
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.detach()) or saved[-1], lambda x: x):
        call()
    return saved


def bytes_saved_by(call):
    return sum(x.untyped_storage().nbytes() for x in saved_by(call))
