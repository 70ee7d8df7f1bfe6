"""What the statement that calls a slimmed model does with the result, as far as its bytecode shows.

A budget is checked as the call returns. `out = model(x)` then holds the result throughout backward, and
`model(x).mean().backward()` has dropped it by then, so the second fits in a budget that the first would exceed.
"""

import dis
import gc
import sys
from collections.abc import Iterator
from types import FrameType

import torch

_IN_BETWEEN = ("slimgrad.", "torch.nn.modules.module")
_REDUCTIONS = ("backward", "loss", "mean", "sum")
_ENDS_OF_EXPRESSION = ("STORE", "UNPACK", "RETURN", "YIELD", "POP", "JUMP", "LIST_APPEND")
_DEEPEST_RESULT = 6  # a language model's cache has its tensors in objects, in a list, in an object, in a dictionary


def _reduces_result(caller: FrameType) -> bool:
    """Whether the result goes straight into a loss. Where that isn't plain to see, the answer is no."""
    is_computed_with = False
    for instruction in dis.get_instructions(caller.f_code):
        if instruction.offset <= caller.f_lasti:
            continue
        if instruction.opname.startswith(_ENDS_OF_EXPRESSION):
            return is_computed_with and instruction.opname.startswith("STORE") and "loss" in str(instruction.argval)
        if instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and instruction.argval in _REDUCTIONS:
            return True
        is_computed_with = is_computed_with or instruction.opname.startswith("CALL")
    return False


def _tensors_in(result: object, depth: int) -> Iterator[torch.Tensor]:
    if isinstance(result, torch.Tensor):
        yield result
    elif depth > 0 and not callable(result):  # modules, classes and functions lead to all that the program has
        for part in gc.get_referents(result):
            yield from _tensors_in(part, depth - 1)


def results_to_be_dropped() -> list[torch.Tensor]:
    """Of the call that is leaving its scope. A block of the program's own has none."""
    frame: FrameType | None = sys._getframe()
    result = None
    while frame is not None and (module := frame.f_globals.get("__name__") or "").startswith(_IN_BETWEEN):
        if module == "slimgrad._slim" and result is None:
            result = frame.f_locals.get("result")
        frame = frame.f_back
    return list(_tensors_in(result, _DEEPEST_RESULT)) if frame is not None and _reduces_result(frame) else []
