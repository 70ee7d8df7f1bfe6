"""Operations with the values and gradients of `torch.nn.functional`'s, bit for bit, that keep less for backward.

Each takes what its namesake takes. Where nothing can be saved exactly (complex or sparse tensors, tensor subclasses,
forward-mode AD, `torch.func`, `torch.compile`), it is its namesake.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import _C

__all__ = [
    "batch_norm",
    "batch_normMemSave",
    "conv1d",
    "conv2d",
    "conv3d",
    "convMemSave",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "cross_entropy",
    "dropout",
    "dropoutMemSave",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "maxpool2dMemSave",
    "relu",
    "reluMemSave",
]

_Result = TypeVar("_Result")
_Sizes = int | Sequence[int]


def _keeping_less(name: str, function: Callable[..., _Result], *arguments: Any) -> _Result:
    if torch.compiler.is_compiling():
        return function(*arguments)
    try:
        return _C.functional.call_substituted(function, arguments)
    except (RuntimeError, ValueError, TypeError, IndexError) as error:
        # Subclasses, such as running out of memory, have messages that other code reads.
        if type(error).__module__ == "builtins":
            error.args = (f"slimgrad.nn.functional.{name}: {error}",)
        raise


def conv1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""
    return _keeping_less("conv1d", F.conv1d, input, weight, bias, stride, padding, dilation, groups)


def conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""
    return _keeping_less("conv2d", F.conv2d, input, weight, bias, stride, padding, dilation, groups)


def conv3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes | str = 0,
    dilation: _Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""
    return _keeping_less("conv3d", F.conv3d, input, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
) -> Tensor:
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""
    return _keeping_less(
        "conv_transpose1d", F.conv_transpose1d, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
) -> Tensor:
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""
    return _keeping_less(
        "conv_transpose2d", F.conv_transpose2d, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def conv_transpose3d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: _Sizes = 1,
    padding: _Sizes = 0,
    output_padding: _Sizes = 0,
    groups: int = 1,
    dilation: _Sizes = 1,
) -> Tensor:
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""
    return _keeping_less(
        "conv_transpose3d", F.conv_transpose3d, input, weight, bias, stride, padding, output_padding, groups, dilation
    )


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-05,
) -> Tensor:
    """In evaluation mode, keeps the input only if the weight needs a gradient."""
    return _keeping_less(
        "batch_norm", F.batch_norm, input, running_mean, running_var, weight, bias, training, momentum, eps
    )


def relu(x: Tensor, inplace: bool = False) -> Tensor:
    """Keeps one bit an element."""
    return _keeping_less("relu", F.relu, x, inplace)


def dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Keeps one bit an element. It draws PyTorch's mask, and leaves the generator where PyTorch does."""
    return _keeping_less("dropout", F.dropout, x, p, training, inplace)


def max_pool1d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Keeps no input, and one byte an output for windows of up to 256. With `return_indices`, returns a pair."""
    return _keeping_less(
        "max_pool1d", F.max_pool1d, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def max_pool2d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Keeps no input, and one byte an output for windows of up to 256. With `return_indices`, returns a pair."""
    return _keeping_less(
        "max_pool2d", F.max_pool2d, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def max_pool3d(
    input: Tensor,
    kernel_size: _Sizes,
    stride: _Sizes | None = None,
    padding: _Sizes = 0,
    dilation: _Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """Keeps no input, and one byte an output for windows of up to 256. With `return_indices`, returns a pair."""
    return _keeping_less(
        "max_pool3d", F.max_pool3d, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """For class indices, keeps the logits and makes no second tensor of their size in forward.

    If nobody else holds the logits, backward writes their gradient over them.
    """
    return _keeping_less(
        "cross_entropy",
        F.cross_entropy,
        input,
        target,
        weight,
        size_average,
        ignore_index,
        reduce,
        reduction,
        label_smoothing,
    )


# The names of memsave_torch.


def convMemSave(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: _Sizes,
    padding: _Sizes | str,
    dilation: _Sizes,
    groups: int,
    transposed: bool,
    output_padding: _Sizes,
) -> Tensor:
    """Any of the six convolutions, for a 3-, 4- or 5-D input."""
    if not 3 <= input.dim() <= 5:
        raise ValueError(
            f"slimgrad.nn.functional.convMemSave: the input must be 3-, 4- or 5-D, not of size {list(input.shape)}. "
            "For an unbatched input, call conv1d, conv2d or conv3d."
        )
    if transposed:
        function = (F.conv_transpose1d, F.conv_transpose2d, F.conv_transpose3d)[input.dim() - 3]
        return _keeping_less(
            "convMemSave", function, input, weight, bias, stride, padding, output_padding, groups, dilation
        )
    return (conv1d, conv2d, conv3d)[input.dim() - 3](input, weight, bias, stride, padding, dilation, groups)


batch_normMemSave = batch_norm
reluMemSave = relu
dropoutMemSave = dropout
maxpool2dMemSave = max_pool2d
