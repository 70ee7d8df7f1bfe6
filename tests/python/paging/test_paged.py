"""`paged`: building and loading a model outside memory, and what becomes of the files."""

import copy
import os
import resource
import signal
import stat
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import safetensors.torch
import torch
from paging_support import MIB, digest, is_in, limit_with, loss_of, mlp, open_files_in, peak_bytes, train
from torch import nn, optim

import slimgrad

pytestmark = pytest.mark.filterwarnings("error:slimgrad")


def trained(model):
    torch.manual_seed(1)
    train(model, optim.AdamW(model.parameters()), steps=1)
    return digest(model.parameters())


@pytest.fixture
def small_disk():
    """No file may pass 16 MiB. Going over would be a SIGXFSZ, which Python ignores unless it is told otherwise."""
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    yield lambda is_small: resource.setrlimit(resource.RLIMIT_FSIZE, (16 * MIB, limits[1]) if is_small else limits)
    resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("convert", [lambda model: model, nn.Module.double, copy.deepcopy])
def test_a_model_is_built_outside_memory_and_needs_no_scope(convert, tmp_path):
    expected = trained(convert(mlp(depth=12)))
    limit = limit_with(24)
    with slimgrad.paged(tmp_path):
        model = convert(mlp(depth=12))
    assert peak_bytes() <= limit
    assert type(model[0].weight) is nn.Parameter
    assert is_in(tmp_path, model[0].weight)
    assert not is_in(tmp_path, model[0].bias)
    assert not is_in(tmp_path, torch.ones(1024, 1024))
    assert trained(model) == expected


def test_it_holds_on_other_threads_and_for_any_way_to_make_a_tensor(tmp_path):
    made = []
    with slimgrad.paged(tmp_path):
        thread = threading.Thread(target=lambda: made.append(torch.arange(2**20) * 2))
        thread.start()
        thread.join()
    assert is_in(tmp_path, made[0])
    assert torch.equal(made[0], torch.arange(0, 2**21, 2))
    assert torch.equal(made[0].resize_(2**21)[: 2**20], torch.arange(0, 2**21, 2))
    assert open_files_in(tmp_path) == []


def test_training_may_go_on_inside(tmp_path):
    expected = trained(mlp())
    limit = limit_with()
    with slimgrad.paged(tmp_path):
        model = slimgrad.slim(mlp(), limit=limit, offload=tmp_path)
        torch.manual_seed(1)
        train(model, optim.AdamW(model.parameters()), steps=1)
    assert peak_bytes() <= limit
    assert digest(model.parameters()) == expected


LOADERS = {
    "safetensors": (safetensors.torch.save_file, safetensors.torch.load_file),
    "torch.load": (torch.save, lambda path: torch.load(path, mmap=True)),
}


@pytest.mark.parametrize("is_born_paged", [True, False])
@pytest.mark.parametrize("name", LOADERS)
def test_a_mapped_checkpoint_is_copied_and_never_written(name, is_born_paged, tmp_path):
    save, load = LOADERS[name]
    path = tmp_path / "checkpoint"
    save(mlp().state_dict(), path)
    saved = path.read_bytes()

    def loaded():
        with torch.device("meta"):
            model = mlp()
        weights = load(path)
        weights["2.weight"][5] = 0.25  # in the process's own copy of a page, which dropping would lose
        model.load_state_dict(weights, assign=True)
        return model

    expected = trained(loaded())
    limit = limit_with()
    model = slimgrad.paged(tmp_path)(loaded)() if is_born_paged else loaded()
    slimgrad.slim(model, limit=limit, offload=tmp_path)
    torch.manual_seed(1)
    train(model, optim.AdamW(model.parameters()), steps=1)
    assert peak_bytes() <= limit
    assert digest(model.parameters()) == expected
    assert path.read_bytes() == saved


def test_a_forked_worker_reads_the_weights_and_its_writes_stay_its_own(tmp_path):
    with slimgrad.paged(tmp_path):
        weight = torch.arange(2.0**21)

    class Vandal(torch.utils.data.Dataset):
        def __len__(self):
            return 2

        def __getitem__(self, index):
            return weight.add_(1)[2**20].item()

    loader = torch.utils.data.DataLoader(Vandal(), num_workers=1, multiprocessing_context="fork")
    assert [batch.item() for batch in loader] == [2**20 + 1, 2**20 + 2]
    assert torch.equal(weight, torch.arange(2.0**21))


def test_files_have_no_name_are_private_and_go_with_their_tensors(tmp_path):
    with slimgrad.paged(tmp_path):
        model = mlp(depth=2)
    files = open_files_in(tmp_path)
    assert files
    assert all(stat.S_IMODE(file.stat().st_mode) == 0o600 and file.stat().st_nlink == 0 for file in files)
    assert not any(os.get_inheritable(int(file.name)) for file in files)
    assert list(tmp_path.iterdir()) == []
    del model
    assert open_files_in(tmp_path) == []


def test_nothing_is_left_after_a_kill(tmp_path):
    program = f"""if True:
        import os, signal, slimgrad, torch
        with slimgrad.paged({str(tmp_path)!r}):
            weight = torch.ones(2**22)
        assert {str(tmp_path)!r} in open("/proc/self/maps").read()
        os.kill(os.getpid(), signal.SIGKILL)
    """
    environment = os.environ | {"PYTHONPATH": str(Path(slimgrad.__file__).parents[1])}
    assert subprocess.run([sys.executable, "-c", program], env=environment).returncode == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("place", "cause"),
    [
        ("/dev/shm", "keeps files in memory"),
        ("/proc/nowhere", 'can\'t page to "/proc/nowhere"'),
        (__file__, "Not a directory"),
        ("cuda", "no place to page to"),
        (None, "no place to page to"),
        (("/var/tmp", "cpu"), "no place to page to"),
        (("cpu", "/dev/shm"), "keeps files in memory"),
    ],
)
def test_a_place_that_is_of_no_use_is_refused(place, cause):
    with pytest.raises(ValueError, match=cause), slimgrad.paged(place):
        pytest.fail("the block ran")


def test_a_full_disk_stops_the_building(small_disk, tmp_path):
    layers = []
    small_disk(True)
    with pytest.raises(RuntimeError, match=f'page to "{tmp_path}": File too large'), slimgrad.paged(tmp_path):
        layers.extend(nn.Linear(1024, 1024) for _ in range(32))
    assert len(layers) == 4


@pytest.mark.parametrize("fault", ["full", "removed"])
def test_a_disk_that_fails_is_an_error_before_any_weight_changes(fault, small_disk, tmp_path):
    expected = trained(mlp())
    folder = tmp_path / "pages"
    limit = limit_with(160)
    model = slimgrad.slim(mlp(), limit=limit, offload=folder)
    optimizer, before = optim.AdamW(model.parameters()), digest(model.parameters())
    torch.manual_seed(1)
    loss_of(model).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    small_disk(True) if fault == "full" else folder.rmdir()
    with pytest.raises(RuntimeError, match=f'page to "{folder}": (File too large|No such file)'):
        optimizer.step()
    assert digest(model.parameters()) == before
    small_disk(False) if fault == "full" else folder.mkdir()
    optimizer.step()
    assert digest(model.parameters()) == expected


def test_a_disk_without_room_for_the_gradients_is_an_error_before_forward(small_disk, tmp_path):
    limit = limit_with(96)
    model = slimgrad.slim(mlp(), limit=limit, offload=tmp_path)
    small_disk(True)
    with pytest.raises(RuntimeError, match=r"File too large, and \d+ MiB have to go there"):
        loss_of(model)
