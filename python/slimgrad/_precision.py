"""Running a function in a higher precision than its arguments have."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

import torch

from ._containers import map_arguments, map_tensors

_P = ParamSpec("_P")
_R = TypeVar("_R")


def promote_dtype(f: Callable[_P, _R], min_dtype: torch.dtype = torch.float32) -> Callable[_P, _R]:
    """Returns a function that calls `f` in at least `min_dtype`.

    It raises its floating tensor arguments, keywords and nested ones too, and casts the floating results back to those
    arguments' common type. Integer, boolean and complex tensors and all other values pass unchanged.
    """
    if not callable(f):
        raise TypeError(f"slimgrad.promote_dtype: {f!r} isn't callable. Write promote_dtype(f, min_dtype).")
    if not isinstance(min_dtype, torch.dtype) or not min_dtype.is_floating_point:
        raise ValueError(
            f"slimgrad.promote_dtype: min_dtype is {min_dtype!r}. Pass a floating-point type, such as torch.float32."
        )

    # Unlike a closure, a partial is copied and pickled with what it holds, which may be a module or a module's method.
    promoted = functools.partial(_call_promoted, f, min_dtype)
    if not inspect.isfunction(inspect.unwrap(f, stop=inspect.ismethod)):
        return cast(Callable[_P, _R], functools.update_wrapper(promoted, f, updated=()))

    @functools.wraps(f)
    def function(*args: _P.args, **kwargs: _P.kwargs) -> _R:  # which can also be a method
        return cast(_R, promoted(*args, **kwargs))

    return function


def _call_promoted(f: Callable[..., Any], min_dtype: torch.dtype, /, *args: Any, **kwargs: Any) -> Any:
    """Pickles refer to this by name."""
    dtypes = []

    def raise_argument(tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_floating_point():
            return tensor
        dtypes.append(tensor.dtype)
        return tensor.to(_common_type(tensor.dtype, min_dtype))

    args, kwargs = map_arguments(raise_argument, args, kwargs)
    result = f(*args, **kwargs)
    if not dtypes:
        return result
    common = functools.reduce(_common_type, dtypes)
    return map_tensors(lambda tensor: tensor.to(common) if tensor.is_floating_point() else tensor, result)


def _common_type(a: torch.dtype, b: torch.dtype) -> torch.dtype:
    if a == b:
        return a
    # PyTorch refuses to promote types of one byte. Any wider type can stand for them.
    wide = [dtype for dtype in (a, b) if dtype.itemsize > 1]
    return functools.reduce(torch.promote_types, wide) if wide else torch.bfloat16
