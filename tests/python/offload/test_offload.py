"""Offloading to a folder. Host memory needs an accelerator, and is in tests/accelerator."""

import contextlib
import copy
import functools
import gc
import os
import pickle
import resource
import shutil
import stat
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import random_programs
import torch
from exactness import differences, never_replayed, outcome, scope_for
from support import memory_of, peak_of

import slimgrad

MIB = 2**20


def open_files(folder, pid="self"):
    """The files in `folder` that a process holds, by their entries in /proc."""
    found = []
    for entry in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            found += [entry] if os.readlink(entry).startswith(f"{folder}/") else []
    return found


def chain(scope, links=16):
    """Each link saves 1 MiB that is never replayed. Returns the leaf and the loss."""
    x = torch.randn(256, 512, dtype=torch.complex64, generator=torch.Generator().manual_seed(0), requires_grad=True)
    with scope:
        h = x
        for _ in range(links):
            h = never_replayed(h)
            h = h * h.abs().neg().exp()
        return x, h.abs().sum()


def gradient_of_chain(scope):
    x, loss = chain(scope)
    loss.backward()
    return x.grad


@pytest.fixture(scope="module")
def plain():
    return gradient_of_chain(contextlib.nullcontext())


def test_budget_that_only_offloading_can_meet(tmp_path, plain):
    with pytest.raises(slimgrad.BudgetError):
        chain(slimgrad.Scope("12MiB"))
    scope = slimgrad.Scope("12MiB", offload=tmp_path)
    for _ in range(3):
        peak, left = memory_of(lambda: gradient_of_chain(scope))
        assert peak <= 13 * MIB  # with the leaf
        assert left == 0
        stats = scope.stats()
        assert stats.peak_bytes <= 12 * MIB
        assert stats.offloaded_bytes >= 6 * MIB
        assert stats.plain_saved_bytes == stats.kept_bytes + stats.recomputed_bytes + stats.offloaded_bytes
    assert torch.equal(gradient_of_chain(scope), plain)
    assert "  offloaded  " in scope.explain()
    assert open_files(tmp_path) == []


def test_least_budget_is_lower_with_a_folder(tmp_path):
    scopes = slimgrad.Scope("min", offload=tmp_path), slimgrad.Scope("min")
    for _ in range(2):
        offloading, recomputing = (peak_of(lambda scope=scope: gradient_of_chain(scope)) for scope in scopes)
        assert offloading < 0.7 * recomputing


@pytest.mark.parametrize(("budget", "place"), [("1GiB", "folder"), (None, "folder"), ("min", "cpu")])
def test_nothing_is_offloaded_without_need_or_gain(tmp_path, plain, budget, place):
    scope = slimgrad.Scope(budget, offload=tmp_path if place == "folder" else place)
    assert torch.equal(gradient_of_chain(scope), plain)
    assert scope.stats().offloaded_bytes == 0


def test_expensive_result_is_offloaded_and_cheap_one_recomputed(tmp_path):
    left, weight = torch.randn(256, 16384), torch.randn(16384, 256, requires_grad=True)
    scope = slimgrad.Scope("min", offload=tmp_path)
    with scope:
        loss = sum((left @ weight).neg().sin().sum() + (left @ weight).sin().sum() for _ in range(4))
    loss.backward()
    assert "mm" in {line.split()[0] for line in scope.explain().splitlines() if "  offloaded  " in line}
    assert scope.stats().recomputed_ops <= 4


LAYOUTS = {
    "transposed": lambda h: h.transpose(1, 3),
    "channels_last": lambda h: h.contiguous(memory_format=torch.channels_last),
    "sliced": lambda h: h[1:, :, 1::2, 3:],
    "expanded": lambda h: h[:, :1].expand(-1, 5, -1, -1),
    "conjugate": lambda h: torch.view_as_complex(h.unflatten(-1, (-1, 2))).conj(),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout_and_alignment_come_back(tmp_path, layout):
    def describe(tensor):
        address = torch._C._data_address(tensor)  # of the storage; `data_ptr` would count as a write
        return tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), address % 64

    x, scope = torch.randn(4, 8, 16, 16, requires_grad=True), scope_for("everything", offload=tmp_path)
    cases = []
    with scope:
        for operators in range(1, 5):  # this scope offloads every other value
            view = LAYOUTS[layout](functools.reduce(lambda h, _: h.neg(), range(operators), never_replayed(x)))
            cases.append((describe(view), view.detach().clone(), view.sin()))
            del view
    assert scope.stats().offloaded_bytes > 0
    for description, values, result in cases:
        assert describe(result.grad_fn._saved_self) == description
        assert torch.equal(result.grad_fn._saved_self, values)


def test_storage_is_copied_once_and_parameters_stay(tmp_path):
    def program(scope):
        weight = torch.randn(256, 256, requires_grad=True)
        with scope:
            square = never_replayed(weight)
            loss = (square @ square.T).sum() + (square[1:] @ weight).sum()
            del square
        sizes.append([file.stat().st_size for file in open_files(tmp_path)])
        return torch.autograd.grad(loss, weight)

    sizes = []
    expected = outcome(program, contextlib.nullcontext())
    assert differences(expected, outcome(program, scope_for("everything", offload=tmp_path))) == []
    assert sizes == [[], [256 * 256 * 4]]


def test_new_tensor_at_a_freed_address_is_another_tensor(tmp_path):
    def program(scope):
        x = torch.randn(256, 256, requires_grad=True)
        with scope:
            loss = sum(never_replayed(x + shift).sin().sum() for shift in range(24))
        return torch.autograd.grad(loss, x)

    scope = scope_for("everything", offload=tmp_path)
    assert differences(outcome(program, contextlib.nullcontext()), outcome(program, scope)) == []
    assert scope.stats().offloaded_bytes >= 24 * 256 * 256 * 4


def test_graph_owns_its_files(tmp_path, plain):
    x, loss = chain(slimgrad.Scope("12MiB", offload=tmp_path))
    gc.collect()
    assert len(open_files(tmp_path)) == 1
    for retain in (True, False):
        assert torch.equal(torch.autograd.grad(loss, x, retain_graph=retain)[0], plain)
    assert open_files(tmp_path) == []

    x, loss = chain(slimgrad.Scope("12MiB", offload=tmp_path))
    del loss
    assert open_files(tmp_path) == []


def test_files_are_private_shared_by_nobody_and_gone_after_a_kill(tmp_path, plain):
    script = f"""
import sys, slimgrad
sys.path[:0] = {sys.path!r} + [{str(Path(__file__).parent)!r}]
from test_offload import chain
graph = chain(slimgrad.Scope("12MiB", offload={str(tmp_path)!r}))
print(flush=True)
sys.stdin.read()
"""
    with subprocess.Popen([sys.executable, "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as other:
        try:
            other.stdout.readline()
            (file,) = open_files(tmp_path, other.pid)
            assert (stat.S_IMODE(file.stat().st_mode), file.stat().st_nlink) == (0o600, 0)
            assert torch.equal(gradient_of_chain(slimgrad.Scope("12MiB", offload=tmp_path)), plain)
        finally:
            other.kill()
    assert list(tmp_path.iterdir()) == []


@contextlib.contextmanager
def disk_of(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.mark.parametrize("mishap", ["full from the start", "fills up", "is removed"])
def test_full_disk_falls_back_with_one_warning(tmp_path, plain, mishap):
    with disk_of(MIB if mishap == "full from the start" else 4 * MIB), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        scope = slimgrad.Scope("min", offload=tmp_path / "swap")
        if mishap == "is removed":
            shutil.rmtree(tmp_path / "swap")
        for _ in range(3):
            assert torch.equal(gradient_of_chain(scope), plain)
    (warning,) = caught
    assert f"no more can be offloaded to {tmp_path / 'swap'}" in str(warning.message)
    assert scope.stats().offloaded_bytes <= 4 * MIB
    assert (scope.stats().offloaded_bytes > 0) == (mishap == "fills up")


@pytest.mark.parametrize("damage", ["cut short", "one bit"])
def test_damaged_file_is_an_error(tmp_path, plain, damage):
    scope = slimgrad.Scope("12MiB", offload=tmp_path)
    x, loss = chain(scope)
    with open_files(tmp_path)[0].open("r+b") as file:
        if damage == "cut short":
            file.truncate(MIB + 100)
        else:
            byte = os.pread(file.fileno(), 1, MIB + 100)[0]
            os.pwrite(file.fileno(), bytes([byte ^ 1]), MIB + 100)
    with pytest.raises(RuntimeError, match=f"offloaded to {tmp_path} can't be read back"):
        loss.backward()
    assert x.grad is None
    del loss
    gc.collect()
    assert torch.equal(gradient_of_chain(scope), plain)


def test_bad_places(tmp_path):
    (tmp_path / "file").touch()
    for place in (tmp_path / "file", tmp_path / "file" / "below", "", True, 3, "cuda:0"):
        with pytest.raises(ValueError, match=r'offload.*Give "cpu"'):
            slimgrad.Scope("min", offload=place)


def test_pickled_model_opens_where_its_folder_cannot_be(tmp_path):
    model = slimgrad.slim(torch.nn.Linear(2, 2), "min", offload=tmp_path / "a" / "b")
    assert repr(slimgrad.scope_of(copy.deepcopy(model))) == repr(slimgrad.scope_of(model))
    stored = pickle.dumps(model)
    shutil.rmtree(tmp_path / "a")
    (tmp_path / "a").touch()
    with pytest.warns(UserWarning, match="won't offload"):
        assert torch.equal(pickle.loads(stored).weight, model.weight)


@pytest.mark.filterwarnings("ignore")
def test_random_programs_are_exact(tmp_path, full):
    assert random_programs.first_failure(range(20_000, 22_000 if full else 20_150), offload=tmp_path) is None


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mishap", ["full", "removed"])
def test_folder_is_used_again_once_it_has_room(tmp_path, plain, mishap):
    scope = slimgrad.Scope("12MiB", offload=tmp_path)
    gradient_of_chain(scope)
    with disk_of(2 * MIB if mishap == "full" else resource.RLIM_INFINITY):
        if mishap == "removed":
            tmp_path.rmdir()
        for _ in range(2):
            with contextlib.suppress(slimgrad.BudgetError):
                gradient_of_chain(scope)
    tmp_path.mkdir(exist_ok=True)
    assert torch.equal(gradient_of_chain(scope), plain)
    assert scope.stats().peak_bytes <= 12 * MIB


def test_folder_in_memory_is_refused():
    if " /dev/shm tmpfs " not in Path("/proc/mounts").read_text():
        pytest.skip("/dev/shm is no tmpfs")
    with pytest.raises(ValueError, match="keeps files in memory"):
        slimgrad.Scope("min", offload="/dev/shm")
