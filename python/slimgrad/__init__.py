"""Train any PyTorch model within a memory budget, with the same gradients bit for bit."""

from . import _native  # noqa: F401  (first: it checks the build)

__all__: list[str] = [
]
