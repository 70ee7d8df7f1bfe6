"""Activation checkpointing: keep a function's inputs, and run it again when backward needs what it saved."""

import functools
import itertools
import pkgutil
import types
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, overload

import torch
from torch import Tensor

from . import _C
from ._checks import check_integer, checked_layers
from ._containers import map_tensors
from ._rerun import Rerunnable, put_tensors, take_tensors, tensors_in, uncompiled

_Result = TypeVar("_Result")


def checkpoint(f: Callable[..., _Result], reentrant: bool = False) -> Callable[..., _Result]:
    """Returns a function that does what `f` does, but keeps only its arguments for backward, which runs `f` again.

    The second run sees the first run's random numbers, autocast state and buffers, and leaves no trace in them. If it
    differs from the first, backward raises. Arguments, keywords and results may be nested and hold non-tensors.

    Arguments:
        f: A function or a module.
        reentrant: Whether only the positional arguments get gradients, and captured parameters don't.
    """
    if not callable(f):
        raise TypeError(f"slimgrad.checkpoint: f is a {type(f).__name__}. Pass a function or a module.")
    if not isinstance(reentrant, int):
        raise TypeError(
            f"slimgrad.checkpoint: reentrant is a {type(reentrant).__name__}. "
            "Pass the arguments to the result, as in checkpoint(f)(x)."
        )
    return _Checkpointed(f, bool(reentrant))


@overload
def checkpoint_sequential(layers: Iterable[Callable[[Any], Any]], segments: int) -> Callable[[Any], Any]: ...
@overload
def checkpoint_sequential(layers: Iterable[Callable[[Any], Any]], segments: int, input: Tensor) -> Any: ...
def checkpoint_sequential(layers: Iterable[Callable[[Any], Any]], segments: int, input: Tensor | None = None) -> Any:
    """Returns a function that applies `layers` in turn, as `segments` checkpoints of nearly equal length.

    Given an `input`, as PyTorch's function of this name is, it returns that function's result.
    """
    check_integer("checkpoint_sequential", "segments", segments)
    chain = _Segmented(checked_layers("checkpoint_sequential", layers), segments)
    return chain if input is None else chain(input)


def is_recomputing() -> bool:
    """Whether this thread is in the second run of a checkpointed function."""
    return _C.checkpoint.is_recomputing()


def _apply_in_turn(layers: Iterable[Callable[[Any], Any]], input: Any) -> Any:
    for layer in layers:
        input = layer(input)
    return input


class _Segmented:
    def __init__(self, layers: tuple[Callable[[Any], Any], ...], segments: int) -> None:
        self._arguments = layers, segments
        bounds = itertools.pairwise(_C.checkpoint.segment_bounds(len(layers), segments))
        self._parts = [checkpoint(functools.partial(_apply_in_turn, layers[begin:end])) for begin, end in bounds]

    def __call__(self, input: Any) -> Any:
        return _apply_in_turn(self._parts, input)

    def __reduce__(self) -> tuple[Any, ...]:
        return checkpoint_sequential, self._arguments


class _Checkpointed:
    """A class, because a closure doesn't pickle, and a deep copy of one would run the original's weights."""

    def __init__(self, function: Callable[..., Any], reentrant: bool) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function = function
        self._reentrant = reentrant

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._function(*args, **kwargs)
        return (_run_fenced if self._reentrant else _run)(self._function, args, kwargs)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        is_method = instance is not None and isinstance(self._function, (types.FunctionType, _Checkpointed))
        return types.MethodType(self, instance) if is_method else self

    def __reduce__(self) -> str | tuple[Any, ...]:
        name = getattr(self, "__qualname__", "")
        try:
            if pkgutil.resolve_name(f"{self.__module__}:{name}") is self:  # as a decorator, it took its function's name
                return name
        except (AttributeError, ImportError, ValueError):
            pass
        return checkpoint, (self._function, self._reentrant)

    def __repr__(self) -> str:
        return f"checkpoint({self._function!r}, reentrant={self._reentrant})"


@uncompiled
def _run(function: Callable[..., _Result], args: tuple[Any, ...], kwargs: dict[str, Any]) -> _Result:
    skeleton, inputs = take_tensors((args, kwargs))
    call: Callable[..., _Result] = Rerunnable(function)

    def again(tensors: list[Tensor]) -> None:
        stored_args, stored_kwargs = put_tensors(skeleton, tensors)
        call(*stored_args, **stored_kwargs)

    return _C.checkpoint.run(inputs, lambda: call(*args, **kwargs), again, tensors_in)


@uncompiled
def _run_fenced(function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    for name, value in kwargs.items():
        if any(tensor.requires_grad for tensor in tensors_in(value)):
            raise ValueError(
                f"slimgrad.checkpoint: the keyword argument {name!r} needs a gradient, which reentrant=True gives only "
                "to positional arguments. Pass it by position, detach it, or use reentrant=False."
            )
    fence = _C.checkpoint.GradientFence(tensors_in(args))
    result = _run(function, args, kwargs)
    outputs = tensors_in(result)
    fenced = {id(old): new for old, new in zip(outputs, fence.close(outputs), strict=True)}
    return map_tensors(lambda output: fenced.get(id(output), output), result)
