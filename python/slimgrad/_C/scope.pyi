from collections.abc import Callable, Hashable
from types import CodeType, FrameType
from typing import Any

from torch import DispatchKey, Tensor, device

MIN_BUDGET: int
AUTO_LIMIT: int
INTERCEPT_KEY: DispatchKey

class ScopeStats:
    peak_bytes: int
    plain_saved_bytes: int
    kept_bytes: int
    dropped_bytes: int
    packed_bytes: int
    recomputed_bytes: int
    offloaded_bytes: int
    tiled_bytes: int
    paged_bytes: int
    paged_written_bytes: int
    over_budget_bytes: int
    recomputed_ops: int
    recompute_seconds: float

class Entered:
    scope: Callable[[], Any]
    on_refusal: dict[Hashable, Callable[[], object]]
    def close(self, has_failed: bool, /) -> None: ...

class Scope:
    def __init__(
        self,
        budget_bytes: int | None,
        limit_bytes: int | None,
        offload: bytes | None,
        verify: bool,
        warns: bool,
        exact: bool,
        spill_folder: bytes | None,
        /,
    ) -> None: ...
    def enter(self, wrapper: object, /) -> Entered: ...
    def stats(self, worst: bool, /) -> ScopeStats: ...
    def explain(self) -> str: ...
    def check_room_for_optimizer(self, device: device, size: int, name: str, /) -> None: ...
    def wrap_model(self) -> None: ...
    def evict_everything(self) -> None: ...

class Pause:
    def close(self, has_failed: bool, /) -> None: ...

def parse_bytes(text: str, /) -> int: ...
def entered_on_this_thread() -> list[Entered]: ...
def note_world_size(ranks: int, /) -> None: ...
def empty_cache() -> None: ...
def keep(tensor: Tensor, /) -> Tensor: ...
def listed_operators() -> dict[str, str]: ...
def name_modules_by(code: CodeType, known: dict[int, str], name_of: Callable[[FrameType], str], /) -> None: ...
