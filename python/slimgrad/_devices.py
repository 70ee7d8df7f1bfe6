"""Turning what a user calls a device into one that exists, with errors that name the user's call."""

from typing import TypeAlias

import torch

from . import _C

DeviceLike: TypeAlias = torch.device | str | int


def parse_device(call: str, device: DeviceLike) -> torch.device:
    advice = "Pass a name such as 'cpu' or 'cuda:0'."
    if not isinstance(device, (torch.device, str, int)):
        raise TypeError(f"{call}: {device!r} isn't a device. {advice}")
    try:
        parsed = torch.device(device)
    except RuntimeError as error:
        raise RuntimeError(f"{call}: the device {device!r} doesn't exist. {advice}") from error
    # PyTorch keeps an index in one byte, and lets a larger one wrap round.
    index = str(device).rpartition(":")[2]
    if index.isdigit() and int(index) != parsed.index:
        raise RuntimeError(f"{call}: the device {device!r} doesn't exist. {advice}")
    return parsed


def existing_device(call: str, device: DeviceLike) -> torch.device:
    """The device, with the current index if it is an accelerator and has none."""
    return _C.modules.existing_device(call, parse_device(call, device))
