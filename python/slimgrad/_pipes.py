"""Operations chained with `**`, which carry a step's results off the accelerator and into a sum, a list or a log.

Between operations, `**` builds a new chain and changes neither side, so it doesn't matter how the operators group.
On a step or an iteration it attaches the chain in place, as one more branch.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from typing import Any, TypeAlias, TypeVar

_Stage: TypeAlias = Callable[[Any], Any]
_SomeProducer = TypeVar("_SomeProducer", bound="Producer")


class Operation(ABC):
    """One stage of a chain. Override `forward`."""

    @abstractmethod
    def forward(self, data: Any) -> Any: ...

    def __call__(self, data: Any) -> Any:
        return self.forward(data)

    def __pow__(self, other: _Stage) -> "Chain":
        return Chain(self, other)

    def __rpow__(self, other: _Stage) -> "Chain":
        return Chain(other, self)

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({options})"


class Accumulator(Operation):
    """A stage that gathers its inputs. What follows it in a chain runs once, on `calculate()`, when the data ends."""

    @abstractmethod
    def calculate(self) -> Any: ...

    @abstractmethod
    def reset(self) -> None: ...


class Select(Operation):
    """Picks one item of its input, `Select(loss=0)`, or a list of several. Names are for the reader and for errors."""

    def __init__(self, /, **output_selection: Hashable) -> None:
        if not output_selection:
            raise ValueError("slimgrad.Select: nothing is selected. Write Select(loss=0), say.")
        self.output_selection = output_selection

    def forward(self, data: Any) -> Any:
        selected = []
        for name, index in self.output_selection.items():
            try:
                selected.append(data[index])
            except (LookupError, TypeError) as error:
                raise type(error)(
                    f"slimgrad.Select: can't take {name}={index!r} from a {type(data).__name__} ({error}). "
                    "Check what the step returns."
                ) from error
        return selected[0] if len(selected) == 1 else selected


class Chain(Operation):
    """Operations, or plain functions, that run left to right: what `a ** b` gives."""

    def __init__(self, *stages: _Stage) -> None:
        self.stages: list[_Stage] = []
        for stage in stages:
            if isinstance(stage, (type, Producer, Branch)) or not callable(stage):
                raise TypeError(
                    f"slimgrad: can't chain {stage!r} with **. Pass an instance of an Operation, or a function; "
                    "a step or an iteration can only come first."
                )
            self.stages += stage.stages if isinstance(stage, Chain) else [stage]

    def forward(self, data: Any) -> Any:
        """The last stage's result, or `None` if an accumulator took the value on the way."""
        return self._run_from(0, data)

    def reset(self) -> None:
        """Empties the accumulators."""
        for stage in self.stages:
            if isinstance(stage, Accumulator):
                stage.reset()

    def finish(self) -> None:
        """Hands each accumulator's result to what follows, and empties it. One that ends the chain keeps its result."""
        for position, stage in enumerate(self.stages[:-1]):
            if isinstance(stage, Accumulator):
                self._run_from(position + 1, stage.calculate())
                stage.reset()

    def __repr__(self) -> str:
        return " ** ".join(map(repr, self.stages))

    def _run_from(self, first: int, data: Any) -> Any:
        for stage in self.stages[first:]:
            data = stage(data)
            if isinstance(stage, Accumulator):
                return None
        return data


class Producer:
    """Something whose results feed chains: a step or an iteration."""

    branches: tuple[Chain, ...] = ()

    def __pow__(self, other: _Stage) -> "Branch":
        chain = Chain(other)
        self.branches += (chain,)
        return Branch(self, chain)

    def __ipow__(self: _SomeProducer, other: _Stage) -> _SomeProducer:
        self.__pow__(other)
        return self


class Branch:
    """What `producer ** a` gives, so that `(producer ** a) ** b` lengthens one branch. A call goes to the producer."""

    def __init__(self, producer: Any, chain: Chain) -> None:
        self.producer = producer
        self.chain = chain

    def __pow__(self, other: _Stage) -> "Branch":
        self.chain.stages += Chain(other).stages
        return self

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.producer(*args, **kwargs)
