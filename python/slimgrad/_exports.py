"""Gives public classes and functions their public address."""

from types import ModuleType
from typing import Any


def adopt_exports(package: dict[str, Any]) -> None:
    """Pickles and reprs then name the package, whose `globals()` these are, and its private files are free to move."""
    for name in package["__all__"]:
        exported = package[name]
        if not isinstance(exported, ModuleType) and "._" in exported.__module__:
            exported.__module__ = package["__name__"]
