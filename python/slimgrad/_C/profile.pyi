import enum
import os
from collections.abc import Callable

import torch
from torch import Tensor

from .scope import ScopeStats

class SavedTensor:
    module: str
    made_by: str
    type: str
    bytes: int
    treatment: str
    reason: str

class Forecast:
    budget: int | str | None
    peak_bytes: int
    seconds: float

class Profile:
    peak_bytes: int
    resident_bytes: int
    seconds: float
    has_scope: bool
    weight_bytes: int
    optimizer_bytes: int
    gradient_bytes: int
    activation_bytes: int
    peak_phase: str
    saved: list[SavedTensor]
    saved_by_module: dict[str, int]
    saved_by_operator: dict[str, int]
    forecasts: list[Forecast]
    advice: str
    def save_html(self, path: str | os.PathLike[str]) -> None: ...

class LargestBatch:
    plain: int
    slim: int

class Holdings:
    def __init__(self, weights: list[Tensor], optimizer_state: list[Tensor], /) -> None: ...

class Ending(enum.Enum):
    WHOLE = 0
    INTERRUPTED = 1
    OUT_OF_MEMORY = 2

class RecordedForward:
    def close(self, has_failed: bool, /) -> None: ...

class ScriptProfiler:
    def __init__(self, script: str, /) -> None: ...
    def begin_step(self, input_size: int, holdings: Holdings, /) -> None: ...
    def end_step(self, holdings: Holdings, ending: Ending, /) -> None: ...
    def step_count(self) -> int: ...
    def is_in_step(self) -> bool: ...
    def has_seen_backward(self) -> bool: ...
    def is_recording(self) -> bool: ...
    def record_forward(self) -> RecordedForward | None: ...
    def is_report_due(self, is_last: bool, /) -> bool: ...
    def report(self) -> Profile: ...
    def close(self) -> None: ...

def summarize(stats: ScopeStats, /) -> str: ...
def profile(
    step: Callable[[], object],
    trial: Callable[[], object],
    device: torch.device | None,
    holdings: Callable[[], Holdings],
    /,
) -> Profile: ...
def largest_batch(
    make_step: Callable[[int], Callable[[], object]],
    limit_bytes: int,
    device: torch.device | None,
    leaves: list[Tensor],
    /,
) -> LargestBatch: ...
def simd_level() -> str: ...
