"""How an installed package finds or compiles its extension.

Compiling the library takes minutes, so here a small CMake project stands in for its sources, and installs the extension
that the tests already have. `make test-oldest` and test_install.py compile the real ones.
"""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest
import torch

import slimgrad
from slimgrad._build.identity import name_of_build

EXTENSION = Path(slimgrad._C.__file__)
NAME = name_of_build(torch.__version__, torch.version.git_version, Path(torch.__file__).parent)
STAND_IN = """
cmake_minimum_required(VERSION 3.24)
project(stand_in LANGUAGES NONE)
file(APPEND "${CMAKE_SOURCE_DIR}/../../builds" "x")
add_custom_target(_C COMMAND sh -c [[eval "$WORK"]] VERBATIM)
install(FILES "$ENV{EXTENSION}" DESTINATION . COMPONENT python)
"""
WHERE = "import slimgrad; print(slimgrad._C.__file__)"


class Installation:
    def __init__(self, folder):
        self.package, self.cache = folder / "site packages/slimgrad", folder / "cache"
        shutil.copytree(Path(slimgrad.__file__).parent, self.package, ignore=shutil.ignore_patterns("_C.*"))
        (self.package / "_sources").mkdir()
        (self.package / "_sources/CMakeLists.txt").write_text(STAND_IN)

    def start(self, before="pass", **variables):
        usual = {"PYTHONPATH": self.package.parent, "SLIMGRAD_CACHE_DIR": self.cache, "EXTENSION": EXTENSION}
        environment = os.environ | {name: str(value) for name, value in (usual | {"WORK": ":"} | variables).items()}
        command = [sys.executable, "-c", f"{before}; {WHERE}"]
        return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)

    def loads(self, before="pass", **variables):
        """The extension's folder, and what was said on the way."""
        output, said = self.start(before, **variables).communicate()
        assert output, said
        return Path(output.strip()).parent, said

    def error(self, before="pass", **variables):
        output, said = self.start(before, **variables).communicate()
        assert not output and "ImportError: " in said
        return said.rpartition("ImportError: ")[2]

    def builds(self):
        record = self.package.parent / "builds"
        return len(record.read_text()) if record.exists() else 0


@pytest.fixture
def installed(tmp_path):
    return Installation(tmp_path)


def test_it_compiles_once_for_each_pytorch_and_version_of_the_sources(installed):
    folder, said = installed.loads()
    assert folder.parent == installed.cache and "compiling" in said and "built 1 of 1" in said
    assert installed.loads(CXX="/missing") == (folder, "")
    nightly, _ = installed.loads("import torch; torch.version.git_version = 'another'")
    (installed.package / "_sources/CMakeLists.txt").write_text(STAND_IN + "# upgraded")
    upgraded, _ = installed.loads()
    assert len({folder, nightly, upgraded}) == installed.builds() == 3


def test_ranks_that_start_at_once_share_one_build(installed, tmp_path):
    go = tmp_path / "go"
    ranks = [installed.start(WORK=f"until [ -e '{go}' ]\ndo sleep 0.1\ndone") for _ in range(3)]
    try:
        first_words = sorted(rank.stderr.readline().split()[1] for rank in ranks)
    finally:
        go.touch()
    assert first_words == ["compiling", "waiting", "waiting"]
    assert len({rank.communicate()[0] for rank in ranks}) == installed.builds() == 1
    assert [rank.returncode for rank in ranks] == [0] * 3


def test_a_failed_build_shows_its_output_and_is_tried_again(installed):
    error = installed.error(WORK="echo the compiler says $((6 * 7))\nfalse")
    assert "the compiler says 42" in error and str(next(installed.cache.glob("*.log"))) in error
    assert not any(path.is_dir() for path in installed.cache.iterdir())
    assert installed.loads()[0].parent == installed.cache


def test_a_prebuilt_extension_needs_no_compiler_and_is_used_only_where_it_fits(installed):
    prebuilt = installed.package / "_prebuilt" / NAME
    prebuilt.mkdir(parents=True)
    shutil.copy(EXTENSION, prebuilt)
    assert installed.loads(CXX="/missing") == (prebuilt, "")
    assert installed.loads("import torch; torch.__version__ = '2.99.0'")[0].name.startswith("torch-2.99.0-")
    (prebuilt / EXTENSION.name).write_text("no library")
    folder, said = installed.loads()
    assert folder.parent == installed.cache and "doesn't load here" in said


def test_a_developers_build_for_another_pytorch_is_never_loaded(installed):
    (installed.package / EXTENSION.name).write_text("no library")
    (installed.package / f"{EXTENSION.name}.txt").write_text("torch-2.11.0\n")
    assert f"was built for torch-2.11.0, but this is {NAME}" in installed.error()


@pytest.mark.parametrize(
    ("before", "variables", "words"),
    [
        ("pass", {"PATH": sysconfig.get_path("scripts"), "CXX": ""}, ["No C++ compiler", "apt install g++"]),
        ("pass", {"CXX": "false"}, ["false can't compile C++20", "apt install g++"]),
        ("pass", {"SLIMGRAD_CACHE_DIR": "/dev/null/cache"}, ["Set SLIMGRAD_CACHE_DIR"]),
        ("pass", {"MAX_JOBS": "many"}, ["MAX_JOBS is 'many'"]),
        ("import torch; torch.__version__ = '2.10.1'", {}, ["needs PyTorch 2.11 or later, and this is 2.10.1"]),
        ("import sys; sys.modules['torch'] = None", {}, ["pip install torch"]),
    ],
)
def test_errors_say_what_to_do(installed, before, variables, words):
    error = installed.error(before, **variables)
    assert all(each in error for each in words), error


def test_ranks_that_waited_for_a_failed_build_dont_repeat_it(installed, tmp_path):
    go = tmp_path / "go"
    ranks = [installed.start(WORK=f"until [ -e '{go}' ]\ndo sleep 0.1\ndone\nfalse") for _ in range(2)]
    try:
        assert sorted(rank.stderr.readline().split()[1] for rank in ranks) == ["compiling", "waiting"]
    finally:
        go.touch()
    assert all(".log" in rank.communicate()[1].rpartition("ImportError: ")[2] for rank in ranks)
    assert installed.builds() == 1
