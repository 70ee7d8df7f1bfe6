"""Building a module without initialising its weights, for when they are about to be loaded."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import _C

# Note [Skipping torch.nn.init whole]
# The library's guard skips fills, but some functions of `torch.nn.init` go on to compute from the fill or to draw more
# numbers. Replacing those functions would affect every thread and miss the names that were imported earlier. So a
# function mode stops each at its first call: a few hand themselves to the mode, the long ones return early if told
# that their tensor is on the meta device, and the rest make a single fill. In PyTorch 2.11 the long ones don't ask,
# so they are given a tensor with no columns to measure and to work on.
_IS_META = torch.Tensor.is_meta.__get__  # type: ignore[attr-defined]
_FILLS = (torch.Tensor.fill_, torch.Tensor.normal_, torch.Tensor.uniform_, torch.Tensor.zero_, torch.eye)
_LONG_ONES = ("_no_grad_trunc_normal_", "dirac_", "orthogonal_", "sparse_")
_THEIR_WORK = (
    torch.Tensor.numel, torch.Tensor.size, torch.Tensor.shape.__get__,  # type: ignore[attr-defined]
    torch.Tensor.erfinv_, torch.Tensor.mul_, torch.Tensor.add_, torch.Tensor.clamp_,
)  # fmt: skip


class skip_init(_C.Block, TorchFunctionMode, contextlib.ContextDecorator):
    """A context in which constructors leave their weights uninitialised. It is per thread, and nests.

    It skips in-place fills of leaves that require a gradient, and every `torch.nn.init` function on a parameter.
    Factories, buffers, tied weights and `load_state_dict` are as usual.
    """

    def __init__(self, *unexpected: object) -> None:
        if unexpected:  # as `torch.nn.utils.skip_init` is called
            raise TypeError("slimgrad.skip_init takes no arguments. Build the module inside `with skip_init():`.")

    def _open(self) -> "_C.modules.SkipInit":
        return _C.modules.SkipInit(self)

    # See Note [Skipping torch.nn.init whole].
    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if getattr(func, "__module__", None) == torch.nn.init.__name__:
            target = args[0] if args else kwargs.get("tensor")
            if _is_weight(target):
                return target
        elif func == _IS_META or func in _FILLS:
            target = kwargs.get("out") if func is torch.eye else args[0]
            if _is_weight(target) and _calling_init() is not None:
                return True if func == _IS_META else target
        elif func in _THEIR_WORK and _is_weight(args[0]) and _calling_init() in _LONG_ONES:
            rows = args[0].shape[:1]  # `dirac_` checks them against its groups
            args = (torch.empty([*rows, *[0] * (args[0].dim() - 1)]), *args[1:])
        return func(*args, **kwargs)


def _is_weight(tensor: Any) -> bool:
    return isinstance(tensor, torch.Tensor) and (
        isinstance(tensor, torch.nn.Parameter) or _is_weight(tensor._base) or (tensor.is_leaf and tensor.requires_grad)
    )


def _calling_init() -> str | None:
    """The name of the innermost function of `torch.nn.init` that is running."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals is not vars(torch.nn.init):
        frame = frame.f_back  # other modes may lie between
    return None if frame is None else frame.f_code.co_name
