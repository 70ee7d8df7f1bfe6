"""Layers and operations that keep less for backward than those of `torch.nn`."""

from . import functional

__all__ = [
    "functional",
]
