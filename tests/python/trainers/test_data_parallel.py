"""DataParallel, on a CPU that stands in for two devices: its own replicas, each called on a thread of its own."""

import importlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from training import Run, Tower, batch, slimmed

import slimgrad

REPLICATE = importlib.import_module("torch.nn.parallel.replicate")


class OnTwoCpus(nn.DataParallel):
    """Replaces only what needs an accelerator: moving tensors, and choosing each thread's device."""

    def __init__(self, module):
        super().__init__(module)
        self.device_ids, self.src_device_obj, self.output_device = [0, 1], torch.device("cpu"), 0

    def scatter(self, inputs, kwargs, device_ids):
        return [(part,) for part in inputs[0].chunk(2)], [kwargs] * 2

    def parallel_apply(self, replicas, inputs, kwargs):
        together = threading.Barrier(2, timeout=60)

        def apply(replica, arguments):
            together.wait()
            return replica(*arguments)

        with ThreadPoolExecutor(2) as threads:
            return list(threads.map(apply, replicas, inputs))

    def gather(self, outputs, output_device):
        return torch.stack(outputs)


@pytest.fixture(autouse=True)
def broadcast_on_the_cpu(monkeypatch):
    def broadcast(tensors, devices, detach=False):
        # Each device's copies differ a little, so that a replica that runs the wrong weights shows.
        return [[tensor * (1.1 + device / 10) for tensor in tensors] for device in devices]

    monkeypatch.setattr(REPLICATE, "_broadcast_coalesced_reshape", broadcast)


def lora(model):
    return get_peft_model(model, LoraConfig(target_modules=r".*body\.[02]", init_lora_weights=False))


@pytest.mark.parametrize(
    "build",
    [
        pytest.param(lambda mode: OnTwoCpus(slimmed(Tower(), mode)), id="inside"),
        pytest.param(lambda mode: slimmed(OnTwoCpus(Tower()), mode), id="outside"),
        pytest.param(lambda mode: OnTwoCpus(lora(slimmed(Tower(), mode))), id="inside_peft"),
    ],
)
def test_each_replica_runs_its_own_weights_in_less_memory(build):
    def train(mode):
        torch.manual_seed(0)
        model, run = build(mode).eval(), Run()  # two threads would race for dropout's generator
        for _ in range(2):
            model.zero_grad()
            losses = model(batch(512))
            losses.sum().backward()
            run.note(losses, *(parameter.grad for parameter in model.parameters()))
        return run, model

    plain, _ = train("plain")
    for mode in ("free", "everything", "min"):
        run, model = train(mode)
        run.assert_same_as(plain, mode)
    stats = slimgrad.scope_of(model).stats(worst=True)
    assert 0 < stats.peak_bytes < 0.6 * stats.plain_saved_bytes


@pytest.mark.parametrize("options", [{"budget": "1GiB"}, {"limit": "auto"}])
def test_a_budget_or_a_limit_is_an_error_and_unslim_reaches_inside(options):
    model = slimgrad.slim(OnTwoCpus(Tower()), **options)
    with pytest.raises(RuntimeError, match=r"can't hold under DataParallel.*Use DistributedDataParallel"):
        model(batch())
    assert slimgrad.unslim(model)(batch()).shape == (2,)


@pytest.mark.parametrize("budget", ["1GiB", "min"])
def test_a_scope_around_the_wrapper_is_an_error(budget):
    with pytest.raises(RuntimeError, match="can't hold under DataParallel"), slimgrad.Scope(budget):
        OnTwoCpus(Tower())(batch())
