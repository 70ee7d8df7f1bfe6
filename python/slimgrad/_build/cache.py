"""The folder in which compiled extensions wait for later imports: one for each PyTorch and version of the sources."""

import fcntl
import hashlib
import os
import platform
import shutil
from pathlib import Path

from .cmake_build import CMakeBuild, say, users_options
from .toolchain import BuildError

_SOURCES = "CMakeLists.txt", "cmake/*", "include/**/*", "src/**/*", "python/CMakeLists.txt", "python/bindings/*"


def _cache_folder() -> Path:
    if named := os.environ.get("SLIMGRAD_CACHE_DIR"):
        return Path(os.path.expanduser(named)).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"), "slimgrad").absolute()


def _digest_of(sources: Path) -> str:
    """Of the contents, so that environments with the same slimgrad share a build, and a reinstall keeps it."""
    digest = hashlib.sha256(repr((users_options(), platform.libc_ver())).encode())
    for file in sorted(path for pattern in _SOURCES for path in sources.glob(pattern) if path.is_file()):
        digest.update(bytes(file.relative_to(sources)) + b"\0" + file.read_bytes() + b"\0")
    return digest.hexdigest()[:12]


def _build_once(build: CMakeBuild, folder: Path) -> None:
    """Other processes see `folder` whole or not at all, since it gets its name last."""
    lock_file, log, scratch, failed = (Path(f"{folder}.{suffix}") for suffix in ("lock", "log", "scratch", "failed"))
    folder.parent.mkdir(parents=True, exist_ok=True)
    with lock_file.open("a") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            say(f"waiting for another process to compile the extension. Its output is in {log}")
            fcntl.flock(lock, fcntl.LOCK_EX)
            if failed.exists():
                raise BuildError(f"Another process's build has just failed. Its output is in {log}.") from None
        if folder.is_dir():
            return
        say(f"compiling the extension for this PyTorch, which takes a few minutes, once. It goes to {folder}")
        shutil.rmtree(scratch, ignore_errors=True)  # what a killed build has left
        failed.unlink(missing_ok=True)
        try:
            build.run(scratch / "build", scratch / "result", log, lock.fileno())
            (scratch / "result").rename(folder)
        except BuildError:
            failed.touch()
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


def cached_build(name: str, sources: Path, torch_folder: Path) -> Path:
    """The folder that holds the extension for the PyTorch called `name`. It is compiled first if it must be."""
    folder = _cache_folder() / f"{name}-{_digest_of(sources)}"
    try:
        if not folder.is_dir():  # a finished cache needs no lock, and so may be read-only
            _build_once(CMakeBuild(sources, torch_folder), folder)
    except OSError as error:
        raise BuildError(
            f"The build in {folder.parent} failed: {error}. Set SLIMGRAD_CACHE_DIR to a folder that can be written "
            "and locked, such as one on a local disk."
        ) from error
    return folder
