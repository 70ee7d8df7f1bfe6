"""Where a module lives, and a wrapper that brings its inputs there."""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._checks import check_module
from ._containers import map_arguments
from ._devices import DeviceLike, existing_device


def get_module_device(module: torch.nn.Module) -> torch.device | None:
    """The first device among the module's parameters, then its buffers; `None` if it has neither."""
    check_module("get_module_device", module)
    for tensor in _parameters_then_buffers(module):
        return tensor.device
    return None


def get_module_dtype(module: torch.nn.Module) -> torch.dtype | None:
    """The first floating-point type among the module's parameters, then its buffers; `None` if there is none."""
    check_module("get_module_dtype", module)
    for tensor in _parameters_then_buffers(module):
        if tensor.is_floating_point():
            return tensor.dtype
    return None


def _parameters_then_buffers(module: torch.nn.Module) -> Iterator[torch.Tensor]:
    yield from module.parameters()
    yield from module.buffers()


class AutoDeviceModule(torch.nn.Module):
    """Keeps `module` on `device`, and moves the tensors among its inputs there, keywords and nested ones too."""

    def __init__(self, module: torch.nn.Module, device: DeviceLike) -> None:
        super().__init__()
        check_module("AutoDeviceModule", module)
        self.module = module
        self.set_device(device)

    @property
    def device(self) -> torch.device:
        """Where the inputs go. It follows `.to()`, on this module or on a parent."""
        return self._anchor.device

    @device.setter
    def device(self, device: DeviceLike) -> None:
        self.set_device(device)

    def set_device(self, device: DeviceLike) -> None:
        """Moves the module, and the inputs of later calls."""
        target = existing_device("slimgrad.AutoDeviceModule", device)
        self.module.to(target)
        # As a tensor, the device follows `torch.load(map_location=)`. As a buffer, it would show in `buffers()`.
        self._anchor = torch.empty(0, dtype=torch.uint8, device=target)

    def forward(self, /, *inputs: Any, **keywords: Any) -> Any:
        inputs, keywords = map_arguments(lambda tensor: tensor.to(self.device), inputs, keywords)
        return self.module(*inputs, **keywords)

    def extra_repr(self) -> str:
        return f"device={self.device}"

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)
        try:
            self._anchor = fn(self._anchor)
        except NotImplementedError:  # nothing can be copied from the meta device, not even an empty tensor
            self._anchor = fn(torch.empty_like(self._anchor, device="cpu"))
        return self
