"""An iteration runs a step over the data. It only calls the step, and never calls backward."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ._pipes import Branch, Chain, Producer

__all__ = ["Eval", "Iteration", "Train"]


class Iteration(Producer):
    """Calls `step(module, sample)` for each sample of `data`, in training or in evaluation mode."""

    def __init__(self, step: Callable[..., Any], module: torch.nn.Module, data: Iterable[Any], train: bool) -> None:
        self.step = step.producer if isinstance(step, Branch) else step
        self.module = module
        self.data = data
        self.train = train

    def __call__(self, *args: Any, **kwargs: Any) -> Iterator[Any]:
        """Yields each step's result unchanged. What follows an accumulator runs once, when the data ends.

        The arguments go to the step, after the module and the sample.
        """
        self.module.train(self.train)
        for branch in self._all_branches():
            branch.reset()  # the last pass may have been cut short
        for sample in self.data:
            yield self._run(sample, args, kwargs)
        for branch in self._all_branches():
            branch.finish()

    def _run(self, sample: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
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
