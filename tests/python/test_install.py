"""Each way to install slimgrad, followed by the main job in a project outside the source tree."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("SLIMGRAD_BUILD_DIR", ROOT / "build/release"))
ALL_IS_WELL = "same gradient: true\nwithin budget: true\nrecomputed: true\n"
# Nothing may be found through the source tree.
ENVIRONMENT = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
ENVIRONMENT["PATH"] = os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]])


def run(*command, cwd=None, fails=False):
    result = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=ENVIRONMENT)
    assert (result.returncode != 0) == fails, result.stdout + result.stderr
    return " ".join(result.stderr.split()) if fails else result.stdout


@pytest.fixture
def project(tmp_path):
    return shutil.copytree(ROOT / "tests/downstream", tmp_path / "my project")


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """Moved after it was installed, as a package manager would."""
    folder = tmp_path_factory.mktemp("prefix")
    run("cmake", "--install", BUILD, "--prefix", folder / "staged")
    return (folder / "staged").rename(folder / "moved")


@pytest.fixture
def whole_build(full):
    if not full:
        pytest.skip("builds the whole library again; run `make test-full`")


@pytest.fixture
def repository(tmp_path):
    """A git repository of the source tree as it is now, committed or not."""
    folder = tmp_path / "repository"
    for name in run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    run("git", "init", "--initial-branch=main", cwd=folder)
    run("git", "add", ".", cwd=folder)
    run("git", "-c", "user.name=Test", "-c", "user.email=test@example.com", "commit", "-m", "All", cwd=folder)
    return folder


@pytest.fixture
def python(tmp_path):
    """The interpreter of a new environment that borrows this one's PyTorch and build tools, but not its slimgrad."""
    venv.create(tmp_path / "env")
    borrowed = {sysconfig.get_path("purelib"), str(Path(torch.__file__).parents[1])}
    next((tmp_path / "env").glob("lib/*/site-packages")).joinpath("borrowed.pth").write_text("\n".join(borrowed))
    assert "No module named 'slimgrad'" in run(tmp_path / "env/bin/python", "-c", "import slimgrad", fails=True)
    return tmp_path / "env/bin/python"


def build_and_run(project, *options):
    run("cmake", "-S", project, "-B", project / "build", "-G", "Ninja", *options)
    run("cmake", "--build", project / "build", "-j", str(os.cpu_count()))
    return run(project / "build/downstream")


def pip(python, command, *arguments):
    run(python, "-m", "pip", command, "--no-build-isolation", "--no-index", "--no-cache-dir", *arguments)


def test_find_package(prefix, project):
    assert build_and_run(project, f"-DCMAKE_PREFIX_PATH={prefix}") == ALL_IS_WELL
    headers = {path.relative_to(ROOT) for path in (ROOT / "include").rglob("*.h")}
    assert {path.relative_to(prefix) for path in prefix.rglob("*.h")} == headers


@pytest.mark.parametrize(
    ("minor", "problem"), [(99, "has 2.99.0. Rebuild slimgrad against it"), (10, "needs LibTorch 2.11 or later")]
)
def test_find_package_refuses_another_libtorch(prefix, project, tmp_path, minor, problem):
    other = tmp_path / "libtorch"
    version = f"#define TORCH_VERSION_MAJOR 2\n#define TORCH_VERSION_MINOR {minor}\n#define TORCH_VERSION_PATCH 0\n"
    files = ["include/ATen/ATen.h", "lib/libtorch.so", "lib/libtorch_cpu.so", "lib/libc10.so"]
    for name, text in {**dict.fromkeys(files, ""), "include/torch/headeronly/version.h": version}.items():
        (other / name).parent.mkdir(parents=True, exist_ok=True)
        (other / name).write_text(text)
    options = [f"-DCMAKE_PREFIX_PATH={prefix}", f"-DSLIMGRAD_TORCH_DIR={other}"]
    assert problem in run("cmake", "-S", project, "-B", project / "build", *options, fails=True)


def test_fetch_content(whole_build, repository, project):
    options = [f"-DFETCH_FROM={repository.as_uri()}", f"-DPython_EXECUTABLE={sys.executable}"]
    assert build_and_run(project, *options) == ALL_IS_WELL


def test_libraries_come_from_beside_the_headers(prefix, project, tmp_path):
    (tmp_path / "other/lib").mkdir(parents=True)
    for name in "torch", "torch_cpu", "c10":
        (tmp_path / f"other/lib/lib{name}.so").touch()
    run("cmake", "-S", project, "-B", project / "build", f"-DCMAKE_PREFIX_PATH={tmp_path / 'other'};{prefix}")
    found = [line for line in (project / "build/CMakeCache.txt").read_text().splitlines() if "_LIBRARY:FILE" in line]
    assert len(found) == 3 and not any(f"{tmp_path}/other" in line for line in found)


def test_pip_installs_from_a_git_url(whole_build, repository, python, project, tmp_path):
    pip(python, "install", f"git+{repository.as_uri()}")
    shutil.rmtree(repository)
    assert run("env", f"SLIMGRAD_CACHE_DIR={tmp_path / 'cache'}", python, "main.py", cwd=project) == ALL_IS_WELL


def test_a_wheel_from_the_sdist_has_every_source_and_leaves_pytorch_alone(repository, python, tmp_path):
    dist = tmp_path / "dist"
    sources = [
        path.relative_to(repository) for folder in ("src", "include") for path in (repository / folder).rglob("*.*")
    ]
    (repository / "python/slimgrad/_C.left-by-make.so").touch()
    run(python, "-c", f"from scikit_build_core.build import build_sdist; build_sdist({str(dist)!r})", cwd=repository)
    shutil.rmtree(repository)
    pip(python, "wheel", "--no-deps", "--wheel-dir", dist, *dist.glob("*.tar.gz"))
    (wheel,) = map(zipfile.ZipFile, dist.glob("*-py3-none-any.whl"))
    names = set(wheel.namelist())
    assert {"slimgrad/py.typed", "slimgrad/_C/scope.pyi", *(f"slimgrad/_sources/{path}" for path in sources)} <= names
    assert all(name.startswith(("slimgrad/", "slimgrad-")) and not name.endswith(".so") for name in names)
    metadata = wheel.read(next(name for name in names if name.endswith("/METADATA"))).decode()
    assert re.findall(r"^Requires-Dist: (\w+)", metadata, re.M) == ["cmake", "ninja"]
