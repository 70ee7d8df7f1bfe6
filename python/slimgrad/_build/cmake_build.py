"""Runs the project's own CMake build, so that an installed extension gets the flags that the tests ran with."""

import os
import re
import shlex
import subprocess
import sys
import time
from collections import deque
from collections.abc import Sequence
from pathlib import Path

from .toolchain import BuildError, check_python_headers, count_jobs, find_compiler, find_tool

_LINES_IN_ERROR = 20


def say(message: str) -> None:
    print(f"slimgrad: {message}", file=sys.stderr, flush=True)


def users_options() -> list[str]:
    try:
        return shlex.split(os.environ.get("SLIMGRAD_CMAKE_ARGS", ""))
    except ValueError as error:
        raise BuildError(f"SLIMGRAD_CMAKE_ARGS can't be split into arguments: {error}.") from None


class CMakeBuild:
    """Making one checks that this machine can build, and raises `BuildError` otherwise."""

    def __init__(self, sources: Path, torch_folder: Path) -> None:
        compiler = find_compiler()
        check_python_headers()
        self._cmake = find_tool("cmake")
        self._jobs = count_jobs()
        self._environment = os.environ | {"CXX": compiler, "CMAKE_BUILD_TYPE": "", "NINJA_STATUS": "[%f/%t] "}
        self._options = [
            f"-S{sources}",
            "-GNinja",
            f"-DCMAKE_MAKE_PROGRAM={find_tool('ninja')}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-DSLIMGRAD_TORCH_DIR={torch_folder};{sys.base_prefix}",  # conda keeps LibTorch outside the package
            "-DSLIMGRAD_PYTHON=ON",
            "-DSLIMGRAD_PACKAGE=ON",
            f"-DSLIMGRAD_JOBS={self._jobs}",
            *users_options(),
        ]

    def run(self, scratch: Path, destination: Path, log: Path, lock: int) -> None:
        """The tools inherit the descriptor `lock`, so it stays locked while any of them outlives a killed Python."""
        start = time.monotonic()
        commands: list[Sequence[object]] = [
            [*self._options, "-B", scratch],
            ["--build", scratch, "--target", "_C", "--parallel", self._jobs],
            ["--install", scratch, "--component", "python", "--strip", "--prefix", destination],
        ]
        with log.open("w", buffering=1) as log_file:
            for arguments in commands:
                last_lines: deque[str] = deque(maxlen=_LINES_IN_ERROR)
                with subprocess.Popen(
                    [self._cmake, *map(str, arguments)],
                    env=self._environment,
                    stdin=subprocess.DEVNULL,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.STDOUT,
                    pass_fds=[lock],
                    errors="replace",
                ) as tool:
                    for line in tool.stdout or ():
                        log_file.write(line)
                        last_lines.append(line)
                        if step := re.match(r"\[([1-9]\d*)/(\d+)\] ", line):
                            say(f"built {step[1]} of {step[2]} parts in {time.monotonic() - start:.0f} s")
                        elif line.startswith("slimgrad: "):
                            say(line.removeprefix("slimgrad: ").strip())
                if tool.returncode != 0:
                    raise BuildError(
                        f"The build failed:\n\n{''.join(last_lines)}\nAll of its output is in {log}. If the compiler "
                        "was killed for lack of memory, set MAX_JOBS=1."
                    )
