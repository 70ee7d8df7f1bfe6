"""The CUDA kernels on a GPU, and their absence without one. tests/cpp/kernels/cuda_test.cpp runs them on the host."""

import pytest
import torch
from support import same_bits

import slimgrad.nn.functional as F

needs_kernels = pytest.mark.skipif(not torch.ops.slimgrad.has_cuda_kernels(), reason="built without the CUDA kernels")
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

OPERATIONS = {
    "relu": lambda functional, x: functional.relu(x),
    "dropout": lambda functional, x: functional.dropout(x, 0.3),
    "dropout_": lambda functional, x: functional.dropout(x.clone(), 0.3, inplace=True),
}
LAYOUTS = {
    "contiguous": lambda x: x,
    "channels_last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "transposed": lambda x: x.mT.contiguous().mT,
    "misaligned": lambda x: torch.cat([x.new_zeros(1), x.flatten()])[1:].view(x.shape),
}


def awkward(shape, dtype):
    odd = torch.tensor([torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1e-40, -1e-40, 1e-7], dtype=torch.float64)
    values = torch.where(torch.rand(shape) < 0.3, odd[torch.randint(len(odd), shape)], torch.randn(shape).double())
    return values.to(dtype).cuda()


def gradient(operation, functional, x, grad):
    torch.manual_seed(1)
    x = x.detach().requires_grad_()
    return torch.autograd.grad(OPERATIONS[operation](functional, x), x, grad)[0]


@needs_kernels
@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_driver_they_step_aside_with_one_warning(recwarn, capfd):
    assert [torch.ops.slimgrad.uses_cuda_kernels(0) for _ in range(2)] == [False, False]
    said = capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    assert said.count("its CUDA kernels are not used on cuda:0") == 1


@needs_gpu
@needs_kernels
def test_they_pass_their_own_check_and_are_launched():
    assert all(torch.ops.slimgrad.uses_cuda_kernels(index) for index in range(torch.cuda.device_count()))
    x = torch.randn(1 << 20, device="cuda")
    for operation in ("relu", "dropout"):
        result = OPERATIONS[operation](F, x.requires_grad_())
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        torch.autograd.grad(result, x, x.detach())
        assert torch.cuda.max_memory_allocated() - before == x.nbytes  # the ATen forms unpack the mask first


@needs_gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_gradients_are_pytorchs(operation, layout, dtype):
    for shape in [(1, 1, 1, 1), (2, 3, 5, 7), (3, 1, 8, 1), (4, 16, 33, 65)]:
        x, grad = LAYOUTS[layout](awkward(shape, dtype)), awkward(shape, dtype)
        for laid_out in (grad, LAYOUTS[layout](grad)):
            actual, expected = (gradient(operation, functional, x, laid_out) for functional in (F, torch.nn.functional))
            assert same_bits(actual, expected)
            assert actual.stride() == expected.stride()


@needs_gpu
def test_they_run_on_the_current_stream():
    values, grad = awkward((1 << 20,), torch.float32), awkward((1 << 20,), torch.float32)
    expected = gradient("relu", torch.nn.functional, values, grad)
    gradient("relu", F, values, grad)  # the check waits for the device
    x = torch.zeros_like(values)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        actual = gradient("relu", F, x.copy_(values), grad)
    torch.cuda.synchronize()
    assert same_bits(actual, expected)
