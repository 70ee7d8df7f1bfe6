"""Loads the test accelerator, and gives it the module that PyTorch expects a device to have."""

import os
import types
from pathlib import Path

import torch

NAME = "testdev"


def load():
    build = Path(os.environ.get("SLIMGRAD_BUILD_DIR", Path(__file__).parents[2] / "build/release"))
    library = build / "tests/accelerator/libtest_accelerator.so"
    if not library.exists():
        raise FileNotFoundError(f"{library} has not been built. Run `make build`, or set SLIMGRAD_BUILD_DIR.")
    torch.ops.load_library(library)

    controls = torch.ops.testdev
    module = types.ModuleType(f"torch.{NAME}")
    vars(module).update(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _initialized=True,  # or torch.utils.checkpoint doesn't restore the generator
        device=torch.accelerator.device_index,
        device_count=lambda: 2,
        current_device=lambda: 0,
        _is_in_bad_fork=lambda: False,
        manual_seed_all=controls.manual_seed,
        get_rng_state=lambda device=None: controls.get_rng_state(),
        set_rng_state=lambda state, device=None: controls.set_rng_state(state),
        get_amp_supported_dtype=lambda: [torch.float16, torch.bfloat16],
    )
    torch.utils.rename_privateuse1_backend(NAME)
    torch._register_device_module(NAME, module)
