"""Swapping a model's layers for the memory-saving ones."""

import copy
from typing import Any, TypeVar

import torch

from .._checks import check_flags, check_module
from . import _layers

_Model = TypeVar("_Model", bound=torch.nn.Module)
_LAZY_LAYERS = [layer for name, layer in vars(torch.nn).items() if name.startswith("Lazy")]


def convert_to_memory_saving(
    model: _Model,
    *,
    conv1d: bool = True,
    conv2d: bool = True,
    conv3d: bool = True,
    batchnorm2d: bool = True,
    relu: bool = True,
    maxpool2d: bool = True,
    dropout: bool = True,
    verbose: bool = False,
    clone_params: bool = False,
) -> _Model:
    """A copy of `model` whose layers keep less for backward. It has its own buffers.

    A convolution's flag covers the transposed one too, and `batchnorm2d` and `maxpool2d` cover every dimension.
    Subclasses of PyTorch's layers stay as they are, since they may compute something else. A lazy layer is
    converted by its first forward.

    Args:
        verbose: Print the name of each layer that is replaced.
        clone_params: Give the copy parameters of its own. Otherwise the two models share them, and their gradients.
    """
    check_module("convert_to_memory_saving", model)
    check_flags(
        "convert_to_memory_saving",
        conv1d=conv1d, conv2d=conv2d, conv3d=conv3d, batchnorm2d=batchnorm2d, relu=relu, maxpool2d=maxpool2d,
        dropout=dropout, verbose=verbose, clone_params=clone_params,
    )  # fmt: skip
    choices: list[tuple[bool, list[type[torch.nn.Module]]]] = [
        (conv1d, [_layers.Conv1d, _layers.ConvTranspose1d]),
        (conv2d, [_layers.Conv2d, _layers.ConvTranspose2d]),
        (conv3d, [_layers.Conv3d, _layers.ConvTranspose3d]),
        (batchnorm2d, [_layers.BatchNorm1d, _layers.BatchNorm2d, _layers.BatchNorm3d]),
        (relu, [_layers.ReLU]),
        (maxpool2d, [_layers.MaxPool1d, _layers.MaxPool2d, _layers.MaxPool3d]),
        (dropout, [_layers.Dropout]),
    ]
    replacements = {ours.__base__: ours for chosen, group in choices if chosen for ours in group}

    converted = _copy_model(model, clone_params)
    for name, layer in converted.named_modules():
        if type(layer) in replacements:
            layer.__class__ = replacements[type(layer)]
        elif type(layer) in _LAZY_LAYERS and layer.cls_to_become in replacements:
            vars(layer)["cls_to_become"] = replacements[layer.cls_to_become]
        else:
            continue
        if verbose:
            print(f"replaced {name or 'the model'}")
    return converted


def _copy_model(model: _Model, clone_params: bool) -> _Model:
    copied: dict[int, Any] = {} if clone_params else {id(parameter): parameter for parameter in model.parameters()}
    for layer in model.modules():
        for value in (*vars(layer).values(), *layer.buffers(recurse=False)):
            # `deepcopy` refuses a buffer that isn't initialised, and a tensor that has a graph, such as the weight
            # that `weight_norm` computes at each call.
            if isinstance(value, torch.nn.UninitializedBuffer):
                copied[id(value)] = type(value)(device=value.data.device, dtype=value.data.dtype)  # type: ignore[call-arg]
                for parameter in layer.parameters(recurse=False):  # a lazy norm initialises all its tensors or fails
                    copied.pop(id(parameter), None)
            elif isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value) and not value.is_leaf:
                copied[id(value)] = value.detach().clone()
    return copy.deepcopy(model, copied)
