"""What is installed, and whether it works."""

import contextlib
import importlib.metadata
import platform
from pathlib import Path

import torch
from torch import nn

from .._native import _C
from .._scope import Scope


def _version() -> str:
    try:
        return importlib.metadata.version("slimgrad")
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _devices() -> dict[torch.device, str]:
    devices = {torch.device("cpu"): f"{platform.machine()}, {torch.get_num_threads()} threads"}
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        name_of = getattr(torch.get_device_module(accelerator), "get_device_name", lambda _: accelerator.type)
        devices |= {torch.device(accelerator.type, i): name_of(i) for i in range(torch.accelerator.device_count())}
    return devices


def _train(device: torch.device, scope: Scope | None) -> list[torch.Tensor]:
    """The bytes of the gradients and buffers after two steps, the second of which follows a plan."""
    torch.manual_seed(0)
    layers: list[nn.Module] = []
    for _ in range(4):
        layers += [nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1), nn.GELU()]
    model = nn.Sequential(*layers, nn.MaxPool2d(2), nn.Flatten(), nn.Linear(8 * 8 * 8, 10)).to(device)
    images, classes = torch.randn(8, 8, 16, 16, device=device), torch.arange(8, device=device)
    for _ in range(2):
        with scope or contextlib.nullcontext():
            loss = nn.functional.cross_entropy(model(images), classes)
        loss.backward()
    tensors = [*(weight.grad for weight in model.parameters() if weight.grad is not None), *model.buffers()]
    return [tensor.flatten().view(torch.uint8) for tensor in tensors]


def _check_exactness(device: torch.device) -> tuple[bool, str]:
    expected = _train(device, None)
    scope = Scope("min", verify=True)
    actual = _train(device, scope)
    if len(expected) != len(actual) or not all(map(torch.equal, expected, actual)):
        return False, "FAILED: the gradients or buffers differ from plain PyTorch's"
    if scope.stats().recomputed_ops == 0:
        return False, "FAILED: the scope recomputed nothing. Is SLIMGRAD_DISABLE set?"
    return True, f"ok: the same bits as plain PyTorch, with {scope.stats().recomputed_ops} operators recomputed"


def examine() -> bool:
    """Prints as it goes, and returns whether all is well."""

    def show(name: object, finding: str) -> None:
        print(f"{name!s:<18}{finding}", flush=True)

    show("slimgrad", f"{_version()}, in {Path(__file__).parents[1]}")
    show("extension", str(Path(_C.__file__).parent))
    show("torch", f"{torch.__version__}; slimgrad was built for {_C.torch_version}")
    show("Python", platform.python_version())
    show("SIMD", _C.profile.simd_level())
    has_kernels = torch.ops.slimgrad.has_cuda_kernels()
    show("CUDA kernels", "built" if has_kernels else "not built, so a GPU uses PyTorch's operators")
    torch.backends.cudnn.deterministic = True  # or plain PyTorch wouldn't repeat itself
    is_well = True
    for device, description in _devices().items():
        show(device, description)
        try:
            passed, finding = _check_exactness(device)
        except RuntimeError as error:
            passed, finding = False, f"FAILED: {error}"
        show("  exactness", finding)
        if passed and has_kernels and device.type == "cuda":
            show("  CUDA kernels", "in use" if torch.ops.slimgrad.uses_cuda_kernels(device.index) else "set aside")
        is_well &= passed
    return is_well
