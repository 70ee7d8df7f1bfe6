"""An iteration runs a step over the data. It only calls the step, and never calls backward."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ._checks import check_module
from ._pipes import Branch, Chain, Producer

__all__ = ["Eval", "Iteration", "Train"]


class Iteration(Producer):
    """Calls `step(module, sample)` for each sample of `data`, in training or in evaluation mode."""

    _latest_mode = True  # that any iteration has set

    def __init__(self, step: Callable[..., Any], module: torch.nn.Module, data: Iterable[Any], train: bool) -> None:
        call = f"iterations.{type(self).__name__}"
        if not callable(step) or isinstance(step, type):
            raise TypeError(f"slimgrad.{call}: the step is {step!r}. Pass an instance of a step, or a function.")
        if not callable(getattr(module, "train", None)):
            check_module(call, module)
        if not isinstance(data, Iterable) and not hasattr(data, "__getitem__"):
            raise TypeError(f"slimgrad.{call}: the data is a {type(data).__name__}. Pass a DataLoader or a list, say.")
        self.step = step.producer if isinstance(step, Branch) else step
        self.module = module
        self.data = data
        self.train = train

    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Yields each step's result unchanged. What follows an accumulator runs once, when the data ends.

        The arguments go to the step, after the module and the sample.
        """
        self._set_mode()
        for branch in self._all_branches():
            branch.reset()  # the last pass may have been cut short
        for sample in self.data:
            yield self._run(sample, args, kwargs)
        for branch in self._all_branches():
            branch.finish()

    def _set_mode(self) -> None:
        self.module.train(self.train)
        Iteration._latest_mode = self.train

    def _run(self, sample: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # A validation in mid-epoch has switched the module or a part of it. Setting the mode at every step would undo
        # the program's own choices, such as a batch norm that it has frozen.
        if Iteration._latest_mode != self.train or getattr(self.module, "training", self.train) != self.train:
            self._set_mode()
        # Outside the generator, so that it neither holds the last result's graph nor leaks its grad mode to the caller.
        with torch.set_grad_enabled(self.train):
            result = self.step(self.module, sample, *args, **kwargs)
            for branch in self.branches:
                branch(result)
        return result

    def _all_branches(self) -> tuple[Chain, ...]:
        return (self.step.branches if isinstance(self.step, Producer) else ()) + self.branches


class Train(Iteration):
    """Puts the module in training mode, and runs the step with gradients on."""

    def __init__(self, step: Callable[..., Any], module: torch.nn.Module, data: Iterable[Any]) -> None:
        super().__init__(step, module, data, train=True)


class Eval(Iteration):
    """Puts the module in evaluation mode, and runs the step with gradients off."""

    def __init__(self, step: Callable[..., Any], module: torch.nn.Module, data: Iterable[Any]) -> None:
        super().__init__(step, module, data, train=False)
