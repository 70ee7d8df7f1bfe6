"""Finds the programs that a build needs, or says what to install."""

import contextlib
import importlib
import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

# The newest parts of C++20 that the sources use.
_PROBE = """
#include <algorithm>
#include <bit>
#include <charconv>
#include <span>
double read(std::span<char> text) {
  std::ranges::reverse(text);
  double number = std::bit_cast<double>(0LL);
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}
"""
_GET_A_COMPILER = (
    "Install g++ 12 or later: `apt install g++` on Debian and Ubuntu, `dnf install gcc-c++` on Fedora, or "
    "`conda install -c conda-forge cxx-compiler` without root. CXX names one that isn't on PATH."
)
_BYTES_PER_JOB = 3 * 2**30
_MOST_JOBS = 8


class BuildError(Exception):
    """The message says what is wrong and what to do about it."""


def find_compiler() -> str:
    """A command, as `CXX` takes it."""
    named = os.environ.get("CXX")
    problem = f"CXX is {named}, which is no program." if named else "No C++ compiler was found."
    for command in [named] if named else ["c++", "g++", "clang++"]:
        with contextlib.suppress(OSError, ValueError):
            probe = [*shlex.split(command), "-std=c++20", "-fsyntax-only", "-xc++", "-"]
            if subprocess.run(probe, input=_PROBE.encode(), capture_output=True).returncode == 0:
                return command
            problem = f"The compiler {command} can't compile C++20."
    raise BuildError(f"{problem} {_GET_A_COMPILER}")


def find_tool(name: str) -> str:
    """CMake or Ninja. pip installs them with slimgrad, in an environment that needn't be on PATH."""
    folders = [sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)]
    with contextlib.suppress(ImportError):
        package = importlib.import_module(name)
        folders.insert(0, getattr(package, "CMAKE_BIN_DIR" if name == "cmake" else "BIN_DIR", ""))
    if tool := shutil.which(name, path=os.pathsep.join(filter(None, folders))):
        return tool
    raise BuildError(f"The program {name} was not found. Install it: `pip install cmake ninja`.")


def check_python_headers() -> None:
    if not Path(sysconfig.get_path("include"), "Python.h").exists():
        version = "{}.{}".format(*sys.version_info)
        raise BuildError(
            f"Python's headers are missing from {sysconfig.get_path('include')}. Install them: "
            f"`apt install python{version}-dev` on Debian and Ubuntu, or `dnf install python{version}-devel` on Fedora."
        )


def count_jobs() -> int:
    """`MAX_JOBS`, as for PyTorch's own extensions, or what the cores and the memory allow."""
    if asked := os.environ.get("MAX_JOBS"):
        if not asked.isdecimal() or int(asked) == 0:
            raise BuildError(f"MAX_JOBS is {asked!r}, and must be a positive whole number.")
        return int(asked)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for container_limit in "memory.max", "memory/memory.limit_in_bytes":
        with contextlib.suppress(OSError, ValueError):
            memory = min(memory, int(Path("/sys/fs/cgroup", container_limit).read_text()))
    return max(1, min(len(os.sched_getaffinity(0)), memory // _BYTES_PER_JOB, _MOST_JOBS))
