"""PyTorch's layers, with the same options, state dicts, values and gradients, that keep less for backward.

A layer has no state beyond its counterpart's, so changing an instance's class converts it.
"""

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from . import functional

_Layer = TypeVar("_Layer", bound=torch.nn.Module)


def _converter(plain: type[torch.nn.Module]) -> Any:
    """Makes one of memsave_torch's `from_nn_*` constructors."""

    def from_nn(cls: type[_Layer], layer: torch.nn.Module) -> _Layer:
        """A layer with `layer`'s options and mode, which shares its parameters and buffers."""
        if type(layer) not in (plain, cls):
            raise TypeError(
                f"slimgrad.nn.{cls.__name__}: can't convert a {type(layer).__name__}. Pass a torch.nn.{plain.__name__}."
            )
        converted = cls.__new__(cls)
        state = layer.__getstate__()
        converted.__setstate__(state | {name: copy.copy(v) for name, v in state.items() if isinstance(v, (dict, set))})
        return converted

    return classmethod(from_nn)


def _convolve(
    function: Callable[..., Tensor], layer: Any, input: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    padding = layer.padding
    if layer.padding_mode != "zeros":
        input = torch.nn.functional.pad(input, layer._reversed_padding_repeated_twice, layer.padding_mode)
        padding = 0
    return function(input, weight, bias, layer.stride, padding, layer.dilation, layer.groups)


def _convolve_transposed(
    function: Callable[..., Tensor], layer: Any, input: Tensor, output_size: list[int] | None
) -> Tensor:
    if layer.padding_mode != "zeros":
        raise ValueError(
            f"slimgrad.nn.{type(layer).__name__}: padding_mode is {layer.padding_mode!r}. "
            "A transposed convolution needs 'zeros'."
        )
    stride, padding, dilation, kernel = layer.stride, layer.padding, layer.dilation, layer.kernel_size
    output_padding = layer._output_padding(input, output_size, stride, padding, kernel, len(kernel), dilation)
    return function(input, layer.weight, layer.bias, stride, padding, output_padding, layer.groups, dilation)


def _normalize(layer: Any, input: Tensor, ranks: tuple[int, ...]) -> Tensor:
    if input.dim() not in ranks:
        raise ValueError(
            f"slimgrad.nn.{type(layer).__name__}: the input has the shape {tuple(input.shape)}. "
            f"Pass one of {' or '.join(map(str, ranks))} dimensions, the first two being batch and channels."
        )
    mean, variance, momentum = layer.running_mean, layer.running_var, layer.momentum
    if layer.training and not layer.track_running_stats:
        mean = variance = None
    elif layer.training and layer.num_batches_tracked is not None:
        layer.num_batches_tracked.add_(1)
        if momentum is None:
            momentum = 1 / float(layer.num_batches_tracked)  # an even average of all batches so far
    from_batch = layer.training or (mean is None and variance is None)
    return functional.batch_norm(
        input, mean, variance, layer.weight, layer.bias, from_batch, momentum or 0.0, layer.eps
    )


def _pool(function: Callable[..., Any], layer: Any, input: Tensor) -> Any:
    return function(
        input, layer.kernel_size, layer.stride, layer.padding, layer.dilation, layer.ceil_mode, layer.return_indices
    )


class Conv1d(torch.nn.Conv1d):
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""

    from_nn_Conv1d = _converter(torch.nn.Conv1d)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _convolve(functional.conv1d, self, input, weight, bias)


class Conv2d(torch.nn.Conv2d):
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""

    from_nn_Conv2d = _converter(torch.nn.Conv2d)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _convolve(functional.conv2d, self, input, weight, bias)


class Conv3d(torch.nn.Conv3d):
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""

    from_nn_Conv3d = _converter(torch.nn.Conv3d)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return _convolve(functional.conv3d, self, input, weight, bias)


class ConvTranspose1d(torch.nn.ConvTranspose1d):
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""

    from_nn_ConvTranspose1d = _converter(torch.nn.ConvTranspose1d)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _convolve_transposed(functional.conv_transpose1d, self, input, output_size)


class ConvTranspose2d(torch.nn.ConvTranspose2d):
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""

    from_nn_ConvTranspose2d = _converter(torch.nn.ConvTranspose2d)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _convolve_transposed(functional.conv_transpose2d, self, input, output_size)


class ConvTranspose3d(torch.nn.ConvTranspose3d):
    """Keeps the input only if the weight needs a gradient, and the weight only if the input does."""

    from_nn_ConvTranspose3d = _converter(torch.nn.ConvTranspose3d)

    def forward(self, input: Tensor, output_size: list[int] | None = None) -> Tensor:
        return _convolve_transposed(functional.conv_transpose3d, self, input, output_size)


class BatchNorm1d(torch.nn.BatchNorm1d):
    """In evaluation mode, keeps the input only if the weight needs a gradient."""

    from_nn_BatchNorm1d = _converter(torch.nn.BatchNorm1d)

    def forward(self, input: Tensor) -> Tensor:
        return _normalize(self, input, ranks=(2, 3))


class BatchNorm2d(torch.nn.BatchNorm2d):
    """In evaluation mode, keeps the input only if the weight needs a gradient."""

    from_nn_BatchNorm2d = _converter(torch.nn.BatchNorm2d)

    def forward(self, input: Tensor) -> Tensor:
        return _normalize(self, input, ranks=(4,))


class BatchNorm3d(torch.nn.BatchNorm3d):
    """In evaluation mode, keeps the input only if the weight needs a gradient."""

    from_nn_BatchNorm3d = _converter(torch.nn.BatchNorm3d)

    def forward(self, input: Tensor) -> Tensor:
        return _normalize(self, input, ranks=(5,))


class ReLU(torch.nn.ReLU):
    """Keeps one bit an element."""

    from_nn_ReLU = _converter(torch.nn.ReLU)

    def forward(self, input: Tensor) -> Tensor:
        return functional.relu(input, self.inplace)


class Dropout(torch.nn.Dropout):
    """Keeps one bit an element, and draws PyTorch's mask."""

    from_nn_dropout = _converter(torch.nn.Dropout)

    def forward(self, input: Tensor) -> Tensor:
        return functional.dropout(input, self.p, self.training, self.inplace)


class MaxPool1d(torch.nn.MaxPool1d):
    """Keeps no input, only each maximum's position in its window."""

    from_nn_MaxPool1d = _converter(torch.nn.MaxPool1d)

    def forward(self, input: Tensor) -> Any:
        return _pool(functional.max_pool1d, self, input)


class MaxPool2d(torch.nn.MaxPool2d):
    """Keeps no input, only each maximum's position in its window."""

    from_nn_MaxPool2d = _converter(torch.nn.MaxPool2d)

    def forward(self, input: Tensor) -> Any:
        return _pool(functional.max_pool2d, self, input)


class MaxPool3d(torch.nn.MaxPool3d):
    """Keeps no input, only each maximum's position in its window."""

    from_nn_MaxPool3d = _converter(torch.nn.MaxPool3d)

    def forward(self, input: Tensor) -> Any:
        return _pool(functional.max_pool3d, self, input)


# The names of memsave_torch.
MemSaveConv1d = Conv1d
MemSaveConv2d = Conv2d
MemSaveConv3d = Conv3d
MemSaveConvTranspose1d = ConvTranspose1d
MemSaveConvTranspose2d = ConvTranspose2d
MemSaveConvTranspose3d = ConvTranspose3d
MemSaveBatchNorm1d = BatchNorm1d
MemSaveBatchNorm2d = BatchNorm2d
MemSaveBatchNorm3d = BatchNorm3d
MemSaveReLU = ReLU
MemSaveDropout = Dropout
MemSaveMaxPool1d = MaxPool1d
MemSaveMaxPool2d = MaxPool2d
MemSaveMaxPool3d = MaxPool3d
