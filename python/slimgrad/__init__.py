"""Train any PyTorch model within a memory budget, with the same gradients bit for bit."""

from . import _native  # noqa: F401  (first: it checks the build)

# isort: split
from . import _overrides, accumulators, callbacks, device, iterations, nn, steps  # noqa: F401
from ._C.checkpoint import CheckpointConfig, CheckpointStats, CheckpointStrategy
from ._checkpointed_layer import CheckpointedLayer, CheckpointedSequential
from ._checkpointing import checkpoint, checkpoint_sequential, is_recomputing
from ._command.children import join_parents_run as _join_parents_run
from ._exports import adopt_exports as _adopt_exports
from ._initialization import skip_init
from ._modules import AutoDeviceModule, get_module_device, get_module_dtype
from ._paging import paged
from ._pipes import Accumulator, Operation, Select
from ._precision import promote_dtype
from ._profile import LargestBatch, Profile, largest_batch, profile
from ._scope import BudgetError, Scope, ScopeStats, empty_cache, keep, paused
from ._slim import scope_of, slim, unslim
from .nn import convert_to_memory_saving

__all__: list[str] = [
    "Accumulator",
    "AutoDeviceModule",
    "BudgetError",
    "CheckpointConfig",
    "CheckpointStats",
    "CheckpointStrategy",
    "CheckpointedLayer",
    "CheckpointedSequential",
    "LargestBatch",
    "Operation",
    "Profile",
    "Scope",
    "ScopeStats",
    "Select",
    "accumulators",
    "callbacks",
    "checkpoint",
    "checkpoint_sequential",
    "convert_to_memory_saving",
    "device",
    "empty_cache",
    "get_module_device",
    "get_module_dtype",
    "is_recomputing",
    "iterations",
    "keep",
    "largest_batch",
    "nn",
    "paged",
    "paused",
    "profile",
    "promote_dtype",
    "scope_of",
    "skip_init",
    "slim",
    "steps",
    "unslim",
]

_adopt_exports(globals())
_join_parents_run()
