"""Changes that nothing announces. Each gives plain's gradients or an error, with default settings."""

import contextlib
import ctypes
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from exactness import scope_for

import slimgrad

N = 160
SCOPES = {
    "free": slimgrad.Scope,
    "min": lambda: slimgrad.Scope("min"),
    "everything": lambda: scope_for("everything"),
    "verified": lambda: scope_for("everything", verify=True),
}


def is_refused(program, mode):
    """Whether `program(scope)` raises slimgrad's error. If not, it must give plain's bits."""
    torch.manual_seed(0)
    expected = program(contextlib.nullcontext())
    torch.manual_seed(0)
    try:
        actual = program(SCOPES[mode]())
    except RuntimeError as error:
        assert str(error).startswith("slimgrad: ")
        return True
    assert all(map(torch.equal, expected, actual))
    return False


def layers(h, heads):
    for head in heads:
        h = F.gelu(h) @ head
    return h.square().mean()


def trained(count=3):
    return [(torch.randn(N, N) / 13).requires_grad_() for _ in range(count)]


@pytest.mark.parametrize("mode", SCOPES)
@pytest.mark.parametrize("way", ["from_numpy", "numpy", "dlpack", "pointer"])
def test_weight_changes_through_something_older(way, mode):
    def program(scope):
        array = torch.randn(N, N).numpy().copy()
        weight = torch.nn.Parameter(torch.from_numpy(array) if way == "from_numpy" else torch.tensor(array))
        if way in ("numpy", "dlpack"):
            array = weight.detach().numpy() if way == "numpy" else np.from_dlpack(weight.detach())
        elif way == "pointer":
            array = np.ctypeslib.as_array(ctypes.cast(weight.data_ptr(), ctypes.POINTER(ctypes.c_float)), (N, N))
        heads = trained()
        with scope:
            loss = layers(torch.randn(N, N, requires_grad=True) @ weight, heads)
        array[7, 7] += 1
        return torch.autograd.grad(loss, heads)

    assert is_refused(program, mode) or mode in ("free", "min")


@pytest.mark.skipif(not hasattr(torch.Tensor, "const_data_ptr"), reason="needs PyTorch 2.13")
@pytest.mark.parametrize("mode", SCOPES)
@pytest.mark.parametrize("when", ["in forward", "after it"])
@pytest.mark.parametrize("victim", ["activation", "logits"])
def test_one_element_is_written_through_a_read_only_pointer(victim, when, mode):
    def program(scope):
        heads = trained()

        def write():
            ctypes.c_float.from_address(h.const_data_ptr() + 4 * (N * N - 1)).value = 3

        with scope:
            h = torch.randn(N, N) @ heads[0]
            loss = layers(h, heads[1:]) if victim == "activation" else F.cross_entropy(h, torch.arange(N))
            if when == "in forward":
                write()
        if when == "after it":
            write()
        h = None
        return torch.autograd.grad(loss, heads[0])

    is_refused(program, mode)


def test_weight_is_freed_refilled_and_changed_again():
    def program(scope):
        weight, heads = torch.nn.Parameter(torch.randn(N, N)), trained()
        with scope:
            loss = layers(torch.randn(N, N, requires_grad=True) @ weight, heads)
        weight.untyped_storage().resize_(0)
        weight.untyped_storage().resize_(weight.nbytes)
        weight.data.fill_(1)
        return torch.autograd.grad(loss, heads)

    assert is_refused(program, "everything")


@pytest.mark.parametrize("loss_of", [F.cross_entropy, slimgrad.nn.functional.cross_entropy])
@pytest.mark.parametrize("change", ["target by NumPy", "target's data assigned", "weights by data"])
def test_target_or_class_weights_change(change, loss_of):
    logits, target, weight = torch.randn(64, N, requires_grad=True), torch.randint(N, (64,)), torch.rand(N)
    with slimgrad.Scope() if loss_of is F.cross_entropy else contextlib.nullcontext():
        loss = loss_of(logits * 1, target, weight)
    if change == "target by NumPy":
        target.numpy()[5] = (target[5] + 1) % N
    elif change == "weights by data":
        weight.data.mul_(2)
    else:
        target.data = torch.zeros_like(target)
    with pytest.raises(RuntimeError, match=r"of cross_entropy, of sizes .* changed between forward and backward"):
        loss.backward()


@pytest.mark.parametrize("reader", ["the program", "a hook of the node"])
@pytest.mark.parametrize("kept", ["signs", "shape"])
def test_saved_tensor_that_has_a_stand_in_is_not_shown(kept, reader):
    x = torch.randn(4, 8, 32, 32, requires_grad=True)
    with slimgrad.Scope():
        y = x.relu() if kept == "signs" else F.conv2d(x.sin(), torch.randn(8, 8, 3, 3))
        node, loss = y.grad_fn, y.sum()
        del y

    def read(*_):
        getattr(node, "_saved_result" if kept == "signs" else "_saved_input")

    with pytest.raises(RuntimeError, match=f"the scope has kept only its {kept}"):
        if reader == "the program":
            read()
        else:
            node.register_prehook(read)
            loss.backward()


def test_precision_settings_are_left_as_they_were_stated():
    with scope_for("everything"):
        loss = layers(torch.randn(N, N, requires_grad=True) * 2, trained())
    with torch.backends.flags(fp32_precision="bf16"):
        loss.backward()
    assert (torch.backends.mkldnn.matmul.fp32_precision, torch.backends.mkldnn.conv.fp32_precision) == ("none", "none")


@pytest.mark.parametrize(("pool_is_busy", "dtype"), [(True, torch.float64), (False, torch.float32)])
def test_a_replay_takes_forwards_settings_unless_another_thread_would_see_them(pool_is_busy, dtype):
    seen, x = set(), torch.nn.Parameter(torch.randn(N, N))

    @torch.library.custom_op("checksums::note_dtype", mutates_args=())
    def note_dtype(h: torch.Tensor) -> torch.Tensor:
        seen.add(torch.get_default_dtype())
        return h * 2

    both_there = threading.Barrier(2)
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()
        with scope_for("everything") as scope:
            loss = (note_dtype((x + 1).detach()) * x).sum()
        seen.clear()
        if pool_is_busy:
            pool.submit(lambda: (both_there.wait(), both_there.wait()))
            both_there.wait()
        torch.set_default_dtype(torch.float64)
        try:
            loss.backward()
        finally:
            torch.set_default_dtype(torch.float32)
            if pool_is_busy:
                both_there.wait()
    assert seen == {dtype}
    assert scope.stats().recomputed_ops > 0
    assert torch.equal(x.grad, (x.detach() + 1) * 2)
