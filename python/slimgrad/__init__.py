"""Train any PyTorch model within a memory budget, with the same gradients bit for bit."""

from . import _native  # noqa: F401  (first: it checks the build)

# isort: split
from . import accumulators, callbacks, device, iterations, nn, steps
from ._profile import LargestBatch, Profile, largest_batch, profile
from ._scope import BudgetError, Scope, ScopeStats, empty_cache, keep, paused
from ._slim import scope_of, slim, unslim
from .checkpointed_layer import (
    CheckpointConfig,
    CheckpointedLayer,
    CheckpointedSequential,
    CheckpointStats,
    CheckpointStrategy,
)
from .checkpointing import checkpoint, checkpoint_sequential, is_recomputing
from .initialization import skip_init
from .modules import AutoDeviceModule, get_module_device, get_module_dtype
from .nn import convert_to_memory_saving
from .pipes import Accumulator, Operation, Select
from .precision import promote_dtype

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
    "paused",
    "profile",
    "promote_dtype",
    "scope_of",
    "skip_init",
    "slim",
    "steps",
    "unslim",
]
