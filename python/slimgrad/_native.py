"""Loads the extension that fits this very build of PyTorch: the source tree's, the wheel's, or one from the cache.

The choice is made by name before anything is loaded, since an extension for another PyTorch may crash as it loads.
"""

import importlib.util
import sys
import sysconfig
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

if sys.platform != "linux":
    raise ImportError(f"slimgrad runs only on Linux, and this is {sys.platform}.")
if importlib.util.find_spec("torch") is None:
    raise ImportError("slimgrad needs PyTorch, and leaves the choice of its build to you: `pip install torch`.")

import torch

from ._build.cache import cached_build
from ._build.cmake_build import say, users_options
from ._build.identity import name_of_build
from ._build.toolchain import BuildError

__all__ = ["_C"]

_PACKAGE = Path(__file__).parent
_FILE_NAME = f"_C{sysconfig.get_config_var('EXT_SUFFIX')}"


def _load_from(folder: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location("slimgrad._C", folder / _FILE_NAME)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    sys.modules[spec.name] = vars(sys.modules["slimgrad"])["_C"] = module
    spec.loader.exec_module(module)
    return module


def _load_developers_build(name: str) -> ModuleType:
    stamp = _PACKAGE / f"{_FILE_NAME}.txt"
    built_for = stamp.read_text().strip() if stamp.exists() else "an unknown PyTorch"
    if built_for != name:
        raise ImportError(f"{_PACKAGE / _FILE_NAME} was built for {built_for}, but this is {name}. Run `make clean`.")
    return _load_from(_PACKAGE)


def _load() -> ModuleType:
    version, torch_folder = str(torch.__version__), Path(torch.__file__).parent
    if tuple(map(int, version.split(".")[:2])) < (2, 11):
        raise ImportError(f"slimgrad needs PyTorch 2.11 or later, and this is {version}.")
    name = name_of_build(version, torch.version.git_version, torch_folder)
    if (_PACKAGE / _FILE_NAME).exists():
        return _load_developers_build(name)
    if (prebuilt := _PACKAGE / "_prebuilt" / name).is_dir() and not users_options():
        try:
            return _load_from(prebuilt)
        except ImportError as error:  # the wheel may be from a system with a newer C++ library
            say(f"the wheel's extension doesn't load here, so a local build takes its place: {error}")

    sources = _PACKAGE / "_sources" if (_PACKAGE / "_sources").is_dir() else _PACKAGE.parents[1]
    try:
        folder = cached_build(name, sources, torch_folder)
    except BuildError as error:
        raise ImportError(f"slimgrad must compile its extension for PyTorch {version}, and can't. {error}") from None
    try:
        return _load_from(folder)
    except ImportError as error:
        raise ImportError(f"slimgrad's extension doesn't load: {error}. Delete {folder} to compile it anew.") from error


if TYPE_CHECKING:
    from . import _C
else:
    _C = _load()
