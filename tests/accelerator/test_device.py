"""The test accelerator punishes what a GPU only sometimes does. The other tests rely on that."""

import threading

import pytest
import torch
from on_device import only_free, peak_of

COUNT = 1024


def pinned():
    return torch.zeros(COUNT, pin_memory=True)


def test_kernels_give_the_cpus_results(device, testdev):
    x, weight = torch.randn(2, 3, 8, 8), torch.randn(4, 3, 3, 3)

    def gradient(x, weight):
        x.requires_grad_()
        y = torch.nn.functional.layer_norm(torch.conv2d(x, weight), [6])
        return torch.autograd.grad(y[y > 0].sin().sum(), x)[0].cpu()

    assert torch.equal(gradient(x.to(device), weight.to(device)), gradient(x, weight))
    assert torch.arange(5, device=device).tolist() == [0, 1, 2, 3, 4]
    with pytest.raises(RuntimeError, match="same device"):
        x.to(device) + x


def test_backward_runs_on_a_thread_of_the_device(device):
    threads = []
    x = torch.ones(2, device=device, requires_grad=True)
    x.register_hook(lambda _: threads.append(threading.get_ident()))
    x.sum().backward()
    assert threads and threads != [threading.get_ident()]


def test_memory_is_rounded_counted_and_capped(device, testdev):
    assert peak_of(lambda: torch.empty(1, device=device)) == 512
    with only_free(device, 4096):
        assert torch.accelerator.get_memory_info()[0] == 4096
        with pytest.raises(torch.OutOfMemoryError):
            torch.empty(1025, device=device)


def test_the_device_has_a_generator_of_its_own(device):
    before = torch.get_rng_state()
    first, second = (torch.dropout(torch.rand(64, device=device), 0.5, True) for _ in range(2))
    assert torch.equal(before, torch.get_rng_state()) and not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(first, torch.dropout(torch.rand(64, device=device), 0.5, True))


def test_a_copy_to_the_host_arrives_with_its_event(device, testdev):
    host = pinned().copy_(torch.ones(COUNT, device=device), non_blocking=True)
    event = torch.accelerator.current_stream().record_event()
    assert host.is_pinned() and not event.query() and not host.any()
    event.synchronize()
    assert host.all()


def test_a_copy_from_the_host_reads_late(device, testdev):
    host = pinned()
    copy = host.to(device, non_blocking=True)
    host.fill_(1)
    assert copy.all()


@pytest.mark.parametrize("waits", [False, True])
def test_a_kernel_must_wait_for_a_copy(device, testdev, waits):
    with torch.Stream() as side:
        copy = pinned().to(device, non_blocking=True)
    if waits:
        torch.accelerator.current_stream().wait_stream(side)
    assert copy.sum().isnan().item() != waits
    assert (testdev.take_races() == 0) == waits


@pytest.mark.parametrize("waits", [False, True])
@pytest.mark.parametrize("records", [False, True])
def test_a_copy_must_wait_for_a_kernel_and_keep_its_source(device, testdev, waits, records):
    source, side = torch.ones(COUNT, device=device), torch.Stream()
    if waits:
        side.wait_stream(torch.accelerator.current_stream())
    with side:
        host = pinned().copy_(source, non_blocking=True)
    if records:
        source.record_stream(side)
    del source
    side.synchronize()
    assert (host == 1).all() == (waits and records)
    assert (testdev.take_races() == 0) == waits
