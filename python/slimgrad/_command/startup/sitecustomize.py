"""Python runs this at the start of each process that a script under `slimgrad run` starts. See ../children.py.

It imports nothing of slimgrad's until the process imports PyTorch, since most processes never do, and those that do may
set variables first that PyTorch reads on import.
"""

import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import ModuleType


class _AfterTorch:
    """A finder for `sys.meta_path`. The others find PyTorch, and this one adds to what loading it does."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> object:
        if name != "torch":
            return None
        others = (finder for finder in sys.meta_path if finder is not self)  # type: ignore[comparison-overlap]
        spec = next(filter(None, (finder.find_spec(name, path) for finder in others)), None)
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_then_join(module: ModuleType) -> None:
            load(module)
            if module.__name__ == "torch" and "slimgrad" not in sys.modules:
                importlib.import_module("slimgrad")  # which joins the run

        spec.loader.exec_module = load_then_join  # type: ignore[method-assign]
        return spec


def _run_the_hidden_one() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize")
    if spec is not None and spec.loader is not None:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


if os.environ.get("_SLIMGRAD_RUN_PREFIX") == sys.prefix:  # another Python may have no slimgrad
    sys.meta_path.insert(0, _AfterTorch())  # type: ignore[arg-type]
_run_the_hidden_one()
