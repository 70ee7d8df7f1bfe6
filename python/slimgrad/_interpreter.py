"""What the library asks about Python's objects while it records. See src/torch/interpreter.h."""

import sys
import threading
from concurrent.futures.thread import _worker

import torch
from torch import nn
from torch._library import simple_registry

from ._call_site import results_to_be_dropped as results_to_be_dropped
from ._names import module_being_called


def is_parameter(tensor: torch.Tensor) -> bool:
    """Whether it is a view of a parameter, or shares the memory of one that the running module has, as `.data` does."""
    with torch._C.DisableTorchFunction():
        if isinstance(tensor, nn.Parameter) or isinstance(tensor._base, nn.Parameter):
            return True
        module = module_being_called(sys._getframe())
        parameters = [] if module is None else [p for p in module._parameters.values() if p is not None]
        return any(torch._C._is_alias_of(p, tensor) for p in parameters)  # type: ignore[attr-defined]


def has_effect(operator_name: str) -> bool:
    return simple_registry.singleton.find(operator_name).effect.effect is not None


def has_other_threads() -> bool:
    """A pool's worker that waits for work doesn't count: `torch.compile` leaves some behind for good."""
    idle = {ident for ident, frame in sys._current_frames().items() if frame.f_code is _worker.__code__}
    return sum(not thread.daemon and thread.ident not in idle for thread in threading.enumerate()) > 1


def allowed_share_of(device: torch.device) -> float:
    get_share = getattr(torch.get_device_module(device), "get_per_process_memory_fraction", None)
    return 1.0 if get_share is None else float(get_share(device))
