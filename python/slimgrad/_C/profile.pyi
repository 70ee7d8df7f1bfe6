import os
from collections.abc import Callable

import torch
from torch import Tensor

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

class Profiler:
    def begin_measuring(self, device: torch.device | None, holdings: Holdings, /) -> None: ...
    def end_measuring(self, holdings: Holdings, /) -> None: ...
    def begin_recording(self) -> None: ...
    def end_recording(self) -> None: ...
    def has_seen_backward(self) -> bool: ...
    def result(self) -> Profile: ...

def profile(
    step: Callable[[], object], device: torch.device | None, holdings: Callable[[], Holdings], /
) -> Profile: ...
def largest_batch(
    make_step: Callable[[int], Callable[[], object]],
    limit_bytes: int,
    device: torch.device | None,
    leaves: list[Tensor],
    /,
) -> LargestBatch: ...
def simd_level() -> str: ...
