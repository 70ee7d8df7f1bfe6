"""A step handles one sample. Subclass `Train` or `Eval`, and override `forward(module, sample)`."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import torch

from ._pipes import Producer

__all__ = ["Eval", "Step", "Train"]


class Step(Producer, ABC):
    """Runs `forward` with gradients on or off, feeds its result to the branches, and returns it.

    `criterion` and `device` are only kept, as attributes for `forward` to use.
    """

    def __init__(self, criterion: Callable[..., Any], gradient: bool, device: Any = None) -> None:
        self.criterion = criterion
        self.gradient = gradient
        self.device = device

    @abstractmethod
    def forward(self, *args: Any, **kwargs: Any) -> Any: ...

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.set_grad_enabled(self.gradient):
            result = self.forward(*args, **kwargs)
            for branch in self.branches:
                branch(result)
        return result


class Train(Step):
    """A step that runs with gradients on."""

    def __init__(self, criterion: Callable[..., Any], device: Any = None) -> None:
        super().__init__(criterion, True, device)


class Eval(Step):
    """A step that runs with gradients off."""

    def __init__(self, criterion: Callable[..., Any], device: Any = None) -> None:
        super().__init__(criterion, False, device)
