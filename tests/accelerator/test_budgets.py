"""Budgets and limits, as the device's own allocator sees them."""

import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from exactness import differences
from on_device import only_free, peak_of
from torch import nn

import slimgrad

pytestmark = pytest.mark.filterwarnings("error:slimgrad")


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.mix = nn.Linear(width, 3 * width)
        self.feed = nn.Sequential(nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width), nn.Dropout(0.1))

    def forward(self, x):
        query, key, value = self.mix(self.norms[0](x)).chunk(3, -1)
        x = x + (query @ key.mT / 8).softmax(-1) @ value
        return x + self.feed(self.norms[1](x))


def perceptron(scale):
    layers = [layer for _ in range(16) for layer in (nn.Linear(64, 64), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(1024 * scale, 64)


def transformer(scale):
    """Its last result dwarfs the inputs of the operator that makes it."""
    layers = [nn.Embedding(50, 32), *(Block(32) for _ in range(6)), nn.Linear(32, 256)]
    return nn.Sequential(*layers), torch.randint(50, (8 * scale, 64))


def convolutional(scale):
    layers = [layer for _ in range(10) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.GroupNorm(2, 8), nn.SiLU())]
    return nn.Sequential(*layers, nn.Upsample(scale_factor=2), nn.MaxPool2d(2)), torch.randn(8 * scale, 8, 32, 32)


class Cubic(nn.Module):
    """Its backward has temporaries that only a probe can tell."""

    def forward(self, x):
        return (x + x.pow(3)).tanh() * x


def cubic(scale):
    layers = [layer for _ in range(8) for layer in (nn.Linear(32, 256), Cubic(), nn.Linear(256, 32))]
    return nn.Sequential(*layers), torch.randn(512 * scale, 32)


@pytest.fixture
def scale(device):
    """A GPU's allocator and libraries work in megabytes, so the steps must be larger there."""
    return 1 if device.type == "testdev" else 256


class Training:
    def __init__(self, make, device, scale, left_out=0):
        self.model, batch = make(scale)
        self.model, self.batch = self.model.to(device), batch[left_out:].to(device)
        self.step(contextlib.nullcontext(), self.batch[:1])  # libraries allocate for good on first use
        self.expected = self.gradients(contextlib.nullcontext())
        self.plain_bytes = self.peak(contextlib.nullcontext())

    def step(self, scope, batch=None):
        torch.manual_seed(1)
        with scope:
            loss = self.model(self.batch if batch is None else batch).square().mean()
        loss.backward()

    def peak(self, scope):
        self.model.zero_grad()
        return peak_of(lambda: self.step(scope))

    def gradients(self, scope=None):
        if scope is not None:
            self.peak(scope)
        return [parameter.grad.cpu() for parameter in self.model.parameters()]

    def assert_fits(self, scope, budget, steps=3):
        for step in range(steps):
            assert self.peak(scope) <= budget, f"step {step}"
            assert differences(self.expected, self.gradients()) == [], f"step {step}"


@pytest.mark.parametrize("make", [perceptron, transformer, convolutional])
@pytest.mark.parametrize("share", [0.8, 0.55])
def test_budget_is_met_from_the_first_step(device, scale, make, share):
    training = Training(make, device, scale, left_out=int(share * 6) - 2)  # sizes that no operator has been seen with
    budget = int(share * training.plain_bytes)
    training.assert_fits(slimgrad.Scope(budget), budget)


@pytest.mark.parametrize("make", [perceptron, transformer, convolutional])
def test_no_budget_and_the_least(device, scale, make):
    training = Training(make, device, scale)
    training.assert_fits(slimgrad.Scope(), training.plain_bytes)
    training.assert_fits(slimgrad.Scope("min"), 0.6 * training.plain_bytes)


@pytest.mark.parametrize("make", [perceptron, transformer, convolutional])
def test_a_refusal_names_a_budget_that_works(device, scale, make):
    training = Training(make, device, scale)
    with pytest.raises(slimgrad.BudgetError, match="out of memory") as refusal:
        training.peak(slimgrad.Scope(training.plain_bytes // 50))
    needed = refusal.value.needed_bytes
    del refusal
    assert needed < training.plain_bytes
    training.assert_fits(slimgrad.Scope(needed), needed)


@pytest.mark.parametrize("budget", [None, "min"])
def test_workspaces_are_seen_below_the_allocators_peak_which_stays(device, scale, budget):
    layer, batch = nn.Conv2d(8, 1, 3).to(device), torch.randn(8 * scale, 8, 32, 32, device=device)

    def step():
        layer.zero_grad()
        with scope:
            loss = layer(batch * 2).sum()
        loss.backward()

    scope = slimgrad.Scope(budget)
    step()
    layer.zero_grad()
    measured = peak_of(step)
    torch.empty(100 * measured, dtype=torch.uint8, device=device)
    users_peak = torch.accelerator.max_memory_allocated()
    layer.zero_grad()
    step()
    assert measured <= scope.stats().peak_bytes <= 1.5 * measured
    assert torch.accelerator.max_memory_allocated() == users_peak


def test_the_advice_does_not_depend_on_the_budget_that_was_refused(device, scale):
    training, advice = Training(cubic, device, scale), []
    for share in range(1, 30):
        try:
            training.peak(slimgrad.Scope(training.plain_bytes * share // 100))
        except slimgrad.BudgetError as error:
            advice.append(error.needed_bytes)
        else:
            break
    assert len(advice) > 10
    assert max(advice) <= 1.05 * min(advice)
    assert training.peak(slimgrad.Scope(min(advice))) <= min(advice)


def test_room_is_made_for_a_loss_outside_the_scope(device, scale):
    model, batch = (part.to(device) for part in perceptron(scale))

    def step():
        model(batch).repeat(1, 2).sin().sum().backward()

    step()
    budget = int(0.7 * peak_of(step))
    slimgrad.slim(model, budget)
    assert max(peak_of(step) for _ in range(3)) <= budget


def test_batches_of_varying_size(device, scale):
    training = Training(transformer, device, scale)
    budget = int(0.6 * training.plain_bytes)
    scope = slimgrad.Scope(budget)
    for length in [40, 64, 17, 58, 64]:
        training.model.zero_grad()
        assert peak_of(lambda length=length: training.step(scope, training.batch[:, :length])) <= budget
    assert differences(training.expected, training.gradients()) == []


def train(model, batch, steps=3):
    optimizer = torch.optim.Adam(model.parameters(), foreach=False)
    torch.manual_seed(1)
    for _ in range(steps):
        model(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return [parameter.detach().cpu() for parameter in model.parameters()]


def heavy_weights(scale):
    """Adam's state takes a good part of the room that the first step had."""
    width = 128 * int(scale**0.5)
    layers = [layer for _ in range(16) for layer in (nn.Linear(width, width), nn.Tanh())]
    return nn.Sequential(*layers), torch.randn(8 * width, width)


@pytest.mark.parametrize(
    ("make", "limit"),
    [(heavy_weights, "auto"), (heavy_weights, "bytes"), (transformer, "auto"), (convolutional, "auto")],
)
def test_a_model_that_runs_out_of_memory_trains_with_a_limit(device, scale, make, limit):
    model, batch = (part.to(device) for part in make(scale))
    reference, plain = copy.deepcopy(model), copy.deepcopy(model)
    expected = train(copy.deepcopy(model), batch)
    free_bytes = int(0.75 * peak_of(lambda: train(reference, batch, steps=2)))
    with only_free(device, free_bytes):
        with pytest.raises(torch.OutOfMemoryError):
            train(plain, batch)
        plain.zero_grad()
    with only_free(device, free_bytes):
        slimgrad.slim(model, limit=limit if limit == "auto" else torch.accelerator.memory_allocated() + free_bytes)
        assert differences(expected, train(model, batch)) == []
    assert slimgrad.scope_of(model).stats(worst=True).over_budget_bytes == 0


def test_a_limit_in_evaluation_is_one_on_the_device_and_not_on_the_host(device):
    model = nn.Linear(64, 4096).to(device)
    slimgrad.slim(model, limit=torch.accelerator.memory_allocated() + 2**22)
    with torch.no_grad():
        model(torch.ones(16, 64, device=device))
        with pytest.raises(slimgrad.BudgetError, match="Raise the limit by"):
            model(torch.ones(512, 64, device=device))


@pytest.mark.parametrize("make", [perceptron, transformer])
def test_a_step_recovers_when_the_device_has_less_than_it_says(device, testdev, make):
    training = Training(make, device, 1)
    training.model.zero_grad()
    failures = torch.accelerator.memory_stats()["num_ooms"]
    with only_free(device, 2 * training.plain_bytes):
        testdev.set_unusable(int(1.5 * training.plain_bytes))  # less is left than forward takes with no budget
        try:
            training.assert_fits(slimgrad.Scope(limit="auto"), 0.5 * training.plain_bytes)
        finally:
            testdev.set_unusable(0)
    assert torch.accelerator.memory_stats()["num_ooms"] > failures


def test_what_can_never_fit_is_pytorchs_error_and_frees_everything(device, scale):
    training = Training(perceptron, device, scale)
    scope = slimgrad.Scope(limit="auto")
    training.model.zero_grad()
    before = torch.accelerator.memory_allocated()
    with only_free(device, training.plain_bytes):
        with pytest.raises(torch.OutOfMemoryError, match="Tried to allocate"), scope:
            training.model(training.batch).repeat(64, 1)
        assert torch.accelerator.memory_allocated() == before
        training.assert_fits(scope, training.plain_bytes, steps=1)


def test_gradients_may_be_dropped_between_forward_and_backward(device, scale):
    training = Training(heavy_weights, device, scale)
    budget = int(0.6 * training.plain_bytes)
    scope = slimgrad.Scope(budget)

    def step():
        with scope:
            loss = training.model(training.batch).square().mean()
        training.model.zero_grad()
        loss.backward()

    assert max(peak_of(step) for _ in range(3)) <= budget
    assert differences(training.expected, training.gradients()) == []


def test_the_accelerator_is_managed_after_layers_on_the_cpu(device, scale):
    training = Training(perceptron, device, scale)
    front, batch = nn.Sequential(nn.Linear(64, 64), nn.Tanh()), training.batch.cpu()
    budget = int(0.6 * training.plain_bytes)
    scope = slimgrad.Scope(budget)

    def step():
        with scope:
            loss = training.model(front(batch).to(device)).square().mean()
        loss.backward()

    assert max(peak_of(step) for _ in range(3)) <= budget


def test_a_workspace_beyond_any_guess_overshoots_only_once(device, scale):
    torch.library.define("slimgrad_test::hungry", "(Tensor x) -> Tensor")  # dispatched as an extension's operator is

    @torch.library.impl("slimgrad_test::hungry", device.type)
    def kernel(x):
        torch.UntypedStorage(6 * x.nbytes, device=x.device)
        return x.clone()

    torch.library.register_autograd("slimgrad_test::hungry", lambda _, gradient: gradient)
    training = Training(perceptron, device, scale)
    training.model.register_forward_hook(lambda module, inputs, result: torch.ops.slimgrad_test.hungry(result))
    budget = int(0.7 * training.plain_bytes)
    scope = slimgrad.Scope(budget)
    with pytest.warns(UserWarning, match="over its budget"):
        assert training.peak(scope) - budget == scope.stats().over_budget_bytes > 0
    training.assert_fits(slimgrad.Scope(budget), budget)


def test_cudnns_trials_do_not_count(device, scale, monkeypatch):
    training = Training(convolutional, device, scale)
    training.model.insert(0, nn.Tanh())  # the step begins with its first operator, too late to watch that one
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    scope = slimgrad.Scope(int(0.8 * training.plain_bytes))
    training.peak(scope)
    assert scope.stats().over_budget_bytes == 0
    assert training.peak(scope) <= 0.8 * training.plain_bytes


@pytest.mark.parametrize(
    "grow",
    [
        lambda x: x[:, :1] * x[:512, 0],
        lambda x: x @ x[:512].T,
        lambda x: torch.cat([x] * 8),
        lambda x: x.repeat(8, 1),
        lambda x: x[torch.zeros(8, len(x), dtype=torch.long, device=x.device)],
        lambda x: F.embedding(torch.zeros(8, len(x), dtype=torch.long, device=x.device), x),
        lambda x: F.interpolate(x.view(-1, 4, 4, 4), scale_factor=3),
        lambda x: F.conv2d(x.view(-1, 1, 8, 8), x.new_ones(8, 1, 1, 1)),
        lambda x: F.conv_transpose2d(x.view(-1, 1, 8, 8), x.new_ones(1, 2, 2, 2), stride=2),
        lambda x: F.unfold(x.view(-1, 1, 8, 8), 3, padding=1),
        lambda x: F.pad(x, (0, 448)),
        lambda x: torch.ones(len(x), 512, device=x.device),
    ],
)
def test_room_is_made_for_a_result_that_dwarfs_its_inputs(device, scale, grow):
    training = Training(perceptron, device, scale)
    budget = int(0.8 * training.plain_bytes)

    def forward():
        with slimgrad.Scope(budget):
            result = training.model(training.batch)
            grow(result.detach())

    assert peak_of(forward) <= budget
