"""Loads the extension, after the PyTorch that it was built against."""

import re

import torch

__all__ = ["_C"]

_REBUILD = "Rebuild it: pip install --no-build-isolation --no-cache-dir --no-deps --force-reinstall <slimgrad's source>"

try:
    from . import _C
except ImportError as error:
    raise ImportError(
        f"slimgrad's extension doesn't load with torch {torch.__version__}: {error}\n{_REBUILD}"
    ) from error

if not hasattr(_C, "torch_version"):  # only the folder of type stubs was found
    raise ImportError("slimgrad's extension has not been built. Run `make build` in the source tree.")
if not re.match(rf"{re.escape(_C.torch_version)}(?!\d)", torch.__version__):
    raise ImportError(f"slimgrad was built for torch {_C.torch_version}, but this is {torch.__version__}. {_REBUILD}")
