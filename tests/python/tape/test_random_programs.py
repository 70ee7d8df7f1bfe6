import os
import subprocess
import sys
from pathlib import Path

import pytest
import random_programs
import torch

ROOT = Path(__file__).parents[3]

# Each replaces one piece of the library's source.
FAULTS = {
    "no_version_check": ("src/scope/packed_tensor.cpp", "if (version_) version_->enforce();", ""),
    "writes_go_unwatched": ("src/tape/live_storages.cpp", "watch_writes(*key, listener_);", ""),
    "stale_copy_is_reused": ("src/tape/external_inputs.cpp", "span.first, span.bytes) == 0", "span.first, 0) == 0"),
    "replay_moves_the_generator": ("src/tape/recipe.cpp", "argument.toGenerator().clone()", "argument.toGenerator()"),
    "no_copy_before_a_write": ("src/tape/tape.cpp", "slot.held = std::move(snapshot);", ""),
}
ALWAYS_PLANTED = "stale_copy_is_reused"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("scope_works", [True, False])
def test_random_programs_are_exact_and_smaller(full, scope_works, monkeypatch):
    def check():
        assert random_programs.share_held_for_backward(range(40), "everything") < 0.9
        assert random_programs.first_failure(range(10_000 if full else 400)) is None

    if scope_works:
        return check()
    monkeypatch.setenv("SLIMGRAD_DISABLE", "1")
    with pytest.raises(AssertionError, match="share_held_for_backward"):
        check()


@pytest.mark.parametrize("fault", FAULTS)
def test_planted_fault_is_caught(fault, full, tmp_path):
    path, right, wrong = FAULTS[fault]
    source = (ROOT / path).read_text()
    assert source.count(right) == 1
    if not full and fault != ALWAYS_PLANTED:
        pytest.skip("compiles a faulty copy of a source file; run `make test-full`")

    # Loaded first, the faulty file's functions take the place of the library's. Files that were compiled in one batch
    # call each other directly, so its neighbours from that batch come with it.
    build = Path(os.environ["SLIMGRAD_BUILD_DIR"])
    batches = (file.read_text() for file in build.glob("CMakeFiles/slimgrad.dir/Unity/*.cxx"))
    (batch,) = (text for text in batches if path in text)
    neighbours = [line for line in batch.splitlines() if str(Path(path).parent) in line and path not in line]
    (tmp_path / "fault.cpp").write_text("\n".join([source.replace(right, wrong), *neighbours]))
    headers = Path(torch.__file__).parent / "include"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{ROOT}/src", f"-I{ROOT}/include", f"-isystem{headers}"]
    flags.append(f"-isystem{headers}/torch/csrc/api/include")
    libraries = [f"-L{build}", "-lslimgrad", f"-Wl,-rpath,{build}"]
    subprocess.run(["c++", *flags, "fault.cpp", "-o", "fault.so", *libraries], cwd=tmp_path, check=True)
    script = f"""
import ctypes, torch
ctypes.CDLL({str(tmp_path / "fault.so")!r}, ctypes.RTLD_GLOBAL)
import random_programs
forward, meddling, mode = random_programs.first_failure(range(400))
print(len(forward + meddling), forward, meddling, mode)
"""
    run = subprocess.run(
        [sys.executable, "-Wignore", "-c", script], cwd=ROOT / "tests/python", capture_output=True, text=True
    )
    print(run.stdout)
    assert run.returncode == 0, run.stderr
    assert int(run.stdout.split()[0]) <= 12, "the failing program should have shrunk"
