"""Operations that cast data to a device, to get results off the accelerator before they pile up.

Each takes a tensor, any object with a `to` method, or a nested container of those, whose types it keeps. A
channels-last format applies to the tensors of its rank. A device that doesn't exist is an error when the cast runs.
"""

from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from ._containers import is_dictionary, map_children, map_packed
from ._devices import DeviceLike, existing_device, parse_device
from ._pipes import Operation

__all__ = ["CPU", "CUDA", "Device"]

_RANKS = {torch.channels_last: 4, torch.channels_last_3d: 5}


class _WithFormat(Operation):
    """Stores its memory format by name, since one doesn't pickle under the protocol that `torch.save` uses."""

    memory_format: torch.memory_format

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "memory_format": str(self.memory_format).removeprefix("torch.")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, memory_format=getattr(torch, state["memory_format"]))


class CPU(_WithFormat):
    """Casts to the CPU. The copy is complete on return."""

    def __init__(self, memory_format: torch.memory_format = torch.preserve_format) -> None:
        self.memory_format = _checked_format("slimgrad.device.CPU", memory_format)

    def forward(self, data: Any) -> Any:
        return _Cast(torch.device("cpu"), memory_format=self.memory_format)(data)


class CUDA(_WithFormat):
    """Casts to a CUDA device: the current one, if `device` is `None` or a negative index."""

    def __init__(
        self,
        device: DeviceLike | None = None,
        non_blocking: bool = False,
        memory_format: torch.memory_format = torch.preserve_format,
    ) -> None:
        self.device = device
        self.non_blocking = non_blocking
        self.memory_format = _checked_format("slimgrad.device.CUDA", memory_format)
        if parse_device("slimgrad.device.CUDA", self._target()).type != "cuda":
            raise ValueError(f"slimgrad.device.CUDA: {device!r} isn't a CUDA device. Use device.Device for it.")

    def forward(self, data: Any) -> Any:
        target = existing_device("slimgrad.device.CUDA", self._target())
        return _Cast(target, self.non_blocking, self.memory_format)(data)

    def _target(self) -> DeviceLike:
        if isinstance(self.device, int):
            return f"cuda:{self.device}" if self.device >= 0 else "cuda"
        return "cuda" if self.device is None else self.device


class Device(Operation):
    """Casts to anything that `Tensor.to` takes: a device, its name or index, a data type or another tensor."""

    def __init__(self, device: Any) -> None:
        if isinstance(device, str):
            parse_device("slimgrad.device.Device", device)
        self.device = device

    def forward(self, data: Any) -> Any:
        if isinstance(self.device, (torch.device, str, int)):
            existing_device("slimgrad.device.Device", self.device)
        return _Cast(self.device)(data)


def _checked_format(call: str, memory_format: torch.memory_format) -> torch.memory_format:
    if not isinstance(memory_format, torch.memory_format):
        raise TypeError(f"{call}: memory_format is {memory_format!r}. Pass one such as torch.channels_last.")
    return memory_format


class _Cast:
    def __init__(
        self, target: Any, non_blocking: bool = False, memory_format: torch.memory_format = torch.preserve_format
    ) -> None:
        self.target = target
        self.non_blocking = non_blocking
        self.memory_format = memory_format

    def __call__(self, data: Any) -> Any:
        if isinstance(data, torch.Tensor):
            return self._tensor(data)
        if isinstance(data, PackedSequence):
            return map_packed(self._tensor, data)
        # A tokenizer's batch is a dictionary whose own `to` would change the original.
        if callable(getattr(data, "to", None)) and not is_dictionary(data) and not isinstance(data, type):
            return self._object(data)
        return map_children(self, data)

    def _tensor(self, tensor: torch.Tensor) -> torch.Tensor:
        fits = tensor.layout == torch.strided and _RANKS.get(self.memory_format, tensor.dim()) == tensor.dim()
        if self.memory_format == torch.preserve_format or not fits:
            return tensor.to(self.target, non_blocking=self.non_blocking)
        moved = tensor.to(self.target, non_blocking=self.non_blocking, memory_format=self.memory_format)
        # `to` leaves a transposed tensor as it is if that is already on the device.
        return moved.contiguous(memory_format=self.memory_format)

    def _object(self, data: Any) -> Any:
        # Many a `to` takes a device and nothing else, so only the options that were asked for are passed.
        options: dict[str, Any] = {}
        if self.non_blocking:
            options["non_blocking"] = True
        if self.memory_format != torch.preserve_format:
            options["memory_format"] = self.memory_format
        return data.to(self.target, **options)
