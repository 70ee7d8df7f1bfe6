"""Lets `torch.cond`, `flex_attention` and their like through a scope.

They are dispatched in Python, where the extension's fallback doesn't apply, and fail on any key that they don't know.
"""

from torch import _ops

from ._native import _C

_ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_C.scope.INTERCEPT_KEY)  # for those defined later
for _operator in _ops._higher_order_ops.values():
    _operator.fallthrough(_C.scope.INTERCEPT_KEY)
