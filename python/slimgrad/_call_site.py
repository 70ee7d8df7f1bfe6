"""What the statement that calls a slimmed model does with the result, as far as its bytecode shows.

A budget is checked as the call returns. `out = model(x)` then holds the result throughout backward, and
`model(x).mean().backward()` has dropped it by then, so the second fits in a budget that the first would exceed.
"""

import dis
import gc
import sys
import threading
from types import FrameType, ModuleType
from typing import Any

import torch

_IN_BETWEEN = ("slimgrad.", "torch.nn.modules.module")
_REDUCTIONS = ("loss", "mean", "sum")
_VARIABLES = ("LOAD_FAST", "LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ENDS_OF_EXPRESSION = ("STORE", "UNPACK", "SWAP", "ROT", "RETURN", "YIELD", "POP", "JUMP", "LIST_APPEND")
_DEEPEST_RESULT = 6  # a language model's cache has its tensors in objects, in a list, in an object, in a dictionary


class _Returning(threading.local):
    result: Any = None  # of the call that is leaving its scope; a block of the program's own has none


returning = _Returning()


def _reduces_result(caller: FrameType) -> bool:
    """Whether the result goes straight into a loss. Where that isn't plain to see, the answer is no."""
    is_on_result, is_computed_with = True, False
    for instruction in dis.get_instructions(caller.f_code):
        if instruction.offset <= caller.f_lasti:
            continue
        kind, name = instruction.opname, str(instruction.argval)
        if kind.startswith(_ENDS_OF_EXPRESSION):
            return is_computed_with and kind.startswith("STORE") and "loss" in name
        if kind in ("LOAD_ATTR", "LOAD_METHOD") and (name == "backward" or (is_on_result and name in _REDUCTIONS)):
            return True
        is_on_result = is_on_result and not kind.startswith(_VARIABLES)
        is_computed_with = is_computed_with or kind.startswith("CALL")
    return False


def _tensors_in(result: object) -> list[torch.Tensor]:
    tensors, parts = [], [result]
    for _ in range(_DEEPEST_RESULT):
        tensors += [part for part in parts if isinstance(part, torch.Tensor)]
        # Modules, classes and functions lead to all that the program has.
        containers = [part for part in parts if not (callable(part) or isinstance(part, torch.Tensor | ModuleType))]
        parts = list({id(part): part for part in gc.get_referents(*containers)}.values())
    return tensors


def results_to_be_dropped() -> list[torch.Tensor]:
    caller: FrameType | None = sys._getframe()
    while caller is not None and (caller.f_globals.get("__name__") or "").startswith(_IN_BETWEEN):
        caller = caller.f_back
    return _tensors_in(returning.result) if caller is not None and _reduces_result(caller) else []
