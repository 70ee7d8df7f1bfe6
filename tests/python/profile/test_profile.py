import contextlib
import copy
import re

import pytest
import torch
import torch.nn.functional as F
from exactness import differences
from support import peak_of
from torch import nn

import slimgrad


def convolutional():
    blocks = [(nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(), nn.Dropout(0.1)) for _ in range(8)]
    layers = [layer for block in blocks for layer in block]
    return nn.Sequential(*layers, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(512, 10)), torch.randn(16, 8, 32, 32)


def transformer():
    layers = [nn.TransformerEncoderLayer(32, 2, 128, 0.0, "gelu", batch_first=True) for _ in range(6)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 10)), torch.randn(16, 64, 32)


def wide():
    return nn.Sequential(*(nn.Linear(256, 256) for _ in range(4))), torch.randn(4, 256)


def step_of(model, batch, scope=None, optimizer=None, clear=True):
    def step():
        if clear:
            model.zero_grad()
        with scope or contextlib.nullcontext():
            loss = F.cross_entropy(model(batch), torch.arange(len(batch)) % 10)
        loss.backward()
        if optimizer is not None:
            optimizer.step()

    return step


def bytes_of(tensors):
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.parametrize("budget", ["plain", None, "4MiB"])
def test_peak_is_that_of_the_step_as_it_is(budget):
    def fresh_step():
        return step_of(*convolutional(), None if budget == "plain" else slimgrad.Scope(budget))

    report = slimgrad.profile(fresh_step())
    assert report.peak_bytes == pytest.approx(peak_of(fresh_step()), rel=0.005)
    assert report.has_scope == (budget != "plain")
    assert report.resident_bytes > report.peak_bytes
    assert report.forecasts[-1].peak_bytes < 4 * 2**20


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize(("make", "clear"), [(convolutional, True), (transformer, True), (transformer, False)])
def test_predicted_peaks_are_within_five_percent(make, clear):
    model, batch = make()
    step_of(model, batch)()
    report = slimgrad.profile(step_of(model, batch, clear=clear))
    budgets = [forecast.budget for forecast in report.forecasts]
    assert budgets[0] is None and budgets[-1] == "min"
    assert len(budgets) >= 5 and budgets[1:-1] == sorted(budgets[1:-1], reverse=True)
    assert report.forecasts[-1].seconds > report.forecasts[1].seconds >= report.seconds
    for forecast in report.forecasts:
        scope = slimgrad.Scope(forecast.budget)
        for _ in range(2):
            step_of(model, batch, scope, clear=clear)()
        assert forecast.peak_bytes == pytest.approx(scope.stats().peak_bytes, rel=0.05), forecast


@pytest.mark.parametrize(
    "make_optimizer",
    [
        lambda weights: torch.optim.SGD(weights, 0.1, momentum=0.9),
        lambda weights: torch.optim.Adam(weights, foreach=True),
        lambda weights: torch.optim.AdamW(weights, fused=True),
    ],
)
@pytest.mark.parametrize("clear", [True, False])
def test_it_trains_exactly_one_step(make_optimizer, clear):
    def outcome(run):
        torch.manual_seed(0)
        model, batch = convolutional()
        optimizer = make_optimizer(model.parameters())
        step = step_of(model, batch, optimizer=optimizer, clear=clear)
        run(step)
        gradients = [weight.grad.clone() for weight in model.parameters()]
        step()
        state = [tensor for entry in optimizer.state.values() for tensor in entry.values()]
        return [*gradients, *model.state_dict().values(), *state, torch.get_rng_state()]

    assert differences(outcome(lambda step: step()), outcome(slimgrad.profile)) == []


@pytest.mark.parametrize("update", ["data.sub_", "data =", "hook"])
def test_updates_by_hand_happen_once(update):
    def outcome(run):
        torch.manual_seed(0)
        model, batch = wide()
        generator = torch.Generator().manual_seed(1)

        def descend(weight):
            if update == "data =":
                weight.data = weight.data - 0.1 * weight.grad
            else:
                weight.data.sub_(0.1 * weight.grad)

        def step():
            model(batch + torch.randn(256, generator=generator)).square().mean().backward()
            for weight in model.parameters() if update != "hook" else ():
                descend(weight)

        for weight in model.parameters() if update == "hook" else ():
            weight.register_post_accumulate_grad_hook(descend)
        run(step)
        return [*model.parameters(), generator.get_state()]

    assert differences(outcome(lambda step: step()), outcome(slimgrad.profile)) == []


def test_saved_bytes_by_module_and_operator():
    model = nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 32), nn.Sigmoid())
    batch = torch.randn(128, 64)
    report = slimgrad.profile(lambda: model(batch).sum().backward())
    assert list(report.saved_by_module.items()) == [("1", 128 * 256 * 4), ("3", 128 * 32 * 4)]
    assert report.saved_by_operator == {"tanh": 128 * 256 * 4, "sigmoid": 128 * 32 * 4}
    assert report.saved[0].type == "Float[128, 256]"
    assert "tanh" in str(report) and "128 KiB" in str(report)


def test_treatments_are_those_of_the_models_own_scope():
    model, batch = convolutional()
    model[4].requires_grad_(False)
    report = slimgrad.profile(step_of(slimgrad.slim(model, "6MiB"), batch))
    stats = slimgrad.scope_of(model).stats()
    for treatment in "kept", "dropped", "packed", "recomputed":
        treated = sum(tensor.bytes for tensor in report.saved if tensor.treatment == treatment)
        assert treated == getattr(stats, f"{treatment}_bytes") > 0


@pytest.mark.parametrize("warm", [False, True])
def test_split_of_a_peak_in_the_optimiser_step(warm):
    model, batch = wide()
    optimizer = torch.optim.Adam(model.parameters(), foreach=True)
    step = step_of(model, batch, optimizer=optimizer)
    if warm:
        step()
    report = slimgrad.profile(step, model=model, optimizer=optimizer)
    weights = bytes_of(model.parameters())
    assert (report.weight_bytes, report.gradient_bytes) == (weights, weights)
    assert report.optimizer_bytes == 2 * weights + 8 * 4
    assert report.activation_bytes == pytest.approx(weights, rel=0.01)  # the square roots
    assert report.peak_phase == "optimiser step"
    assert "Activations aren't the problem" in str(report)


def test_it_says_when_weights_are_the_problem():
    model, batch = wide()
    step_of(model, batch)()
    report = slimgrad.profile(step_of(model, batch, clear=False), model=model)
    assert report.gradient_bytes == bytes_of(model.parameters())  # they were there before
    assert report.peak_phase == "backward"
    assert "Activations aren't the problem" in report.advice and "weights" in report.advice


def test_it_says_when_activations_are():
    model, batch = convolutional()
    optimizer = torch.optim.Adam(model.parameters())
    report = slimgrad.profile(step_of(model, batch, optimizer=optimizer), model=model, optimizer=optimizer)
    assert report.activation_bytes > 0.9 * report.peak_bytes
    assert report.advice.startswith("Activations are 9")


def last_line_typed(report, model):
    line = str(report).splitlines()[-1].strip()
    exec(line, {"slimgrad": slimgrad, "model": model})
    return line


@pytest.mark.filterwarnings("error:slimgrad")
@pytest.mark.parametrize("make", [convolutional, transformer])
def test_the_last_line_can_be_typed(make):
    model, batch = make()
    report = slimgrad.profile(step_of(model, batch), model=model)
    line = last_line_typed(report, model)
    assert re.fullmatch(r'model = slimgrad.slim\(model, budget="[\w.]+"\)  # or limit="[\w.]+"', line)
    assert peak_of(step_of(model, batch)) < 0.5 * report.peak_bytes


@pytest.mark.filterwarnings("error:slimgrad")
def test_it_suggests_offloading_for_what_cannot_be_recomputed(tmp_path, monkeypatch):
    class Unrepeatable(nn.Module):
        def forward(self, x):
            return x.index_put((torch.tensor([0, 0]),), x[:2]).sin()

    monkeypatch.chdir(tmp_path)
    model = nn.Sequential(nn.Linear(64, 64), *(Unrepeatable() for _ in range(24)))
    batch = torch.randn(2048, 64)
    report = slimgrad.profile(step_of(model, batch), model=model)
    assert 'offload="./offload"' in last_line_typed(report, model)
    assert peak_of(step_of(model, batch)) < 0.6 * report.forecasts[-1].peak_bytes


def test_it_suggests_a_limit_with_offloading_for_weights():
    model, batch = wide()
    optimizer = torch.optim.Adam(model.parameters())
    report = slimgrad.profile(step_of(model, batch, optimizer=optimizer), model=model, optimizer=optimizer)
    assert report.advice.endswith('slimgrad.slim(model, limit="auto", offload="./offload")')


def test_no_budget_is_forecast_to_save_nothing_in_a_small_loop():
    cell, rows = nn.GRUCell(32, 32), torch.randn(200, 16, 32)

    def step():
        state = None
        for row in rows:
            state = cell(row, state)
        state.sum().backward()

    forecast = slimgrad.profile(step).forecasts[0]
    with slimgrad.Scope():
        assert forecast.peak_bytes == pytest.approx(peak_of(step), rel=0.05)


def test_explain_sums_by_module():
    blocks = (nn.Sequential(nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 64), nn.Tanh()) for _ in range(16))
    model = slimgrad.slim(nn.Sequential(*blocks), "min")
    model(torch.randn(256, 64)).sum().backward()
    sums, tensors = slimgrad.scope_of(model).explain().split("\n\n")
    rows = {line.split()[0]: " ".join(line.split()[1:]) for line in sums.splitlines()[1:]}
    assert set(rows) == {"*.0", "*.1", "*.3"} and tensors.startswith("made by")
    assert rows["*.1"].startswith("1 MiB ") and "recomputed" in rows["*.1"]


@pytest.mark.filterwarnings("error:slimgrad")
def test_micro_batches_under_autocast():
    model, batch = transformer()

    def step(scope=None):
        model.zero_grad()
        for part in batch.chunk(2):
            with scope or contextlib.nullcontext(), torch.autocast("cpu", torch.bfloat16):
                loss = model(part).float().square().mean()
            loss.backward()

    forecast = slimgrad.profile(step).forecasts[2]
    scope = slimgrad.Scope(forecast.budget)
    step(scope)
    assert forecast.peak_bytes == pytest.approx(scope.stats(worst=True).peak_bytes, rel=0.05)


def test_steps_with_nothing_to_predict(monkeypatch):
    model, batch = convolutional()
    assert slimgrad.profile(lambda: None).peak_bytes == 0
    report = slimgrad.profile(lambda: model(batch))
    assert report.saved and not report.forecasts and "no backward" in report.advice
    monkeypatch.setenv("SLIMGRAD_DISABLE", "1")
    assert "No scope saw" in slimgrad.profile(step_of(model, batch)).advice


@pytest.mark.parametrize("failing_call", [1, 2])
def test_an_error_in_the_step_leaves_all_in_order(failing_call):
    model, batch = convolutional()
    twin = copy.deepcopy(model)
    calls = []

    def step():
        calls.append(None)
        step_of(model, batch)()
        if len(calls) == failing_call:
            raise KeyError("mine")

    torch.manual_seed(0)
    with pytest.raises(KeyError, match="mine"):
        slimgrad.profile(step)
    torch.manual_seed(0)
    step_of(twin, batch)()
    assert differences(list(twin.buffers()), list(model.buffers())) == []
    assert slimgrad.profile(step_of(model, batch, slimgrad.Scope())).has_scope


def test_bad_arguments(tmp_path):
    model, batch = wide()
    step = step_of(model, batch)
    for arguments, match in [
        ((model,), "Sequential"),
        ((3,), "int"),
        ((step, 3), "model"),
        ((step, model, 3), "optim"),
    ]:
        with pytest.raises(TypeError, match=match):
            slimgrad.profile(*arguments)
    with pytest.raises(ValueError, match="no device cuda:99"):
        slimgrad.profile(step, device="cuda:99")
    with pytest.raises(RuntimeError, match="one at a time"):
        slimgrad.profile(lambda: slimgrad.profile(step))
    with pytest.raises(FileNotFoundError, match="missing"):
        slimgrad.profile(step).save_html(tmp_path / "missing" / "page.html")


def test_trial_run_leaves_schedulers_and_scalers():
    def train(run):
        torch.manual_seed(0)
        model, schedulers = torch.nn.Linear(8, 8), torch.optim.lr_scheduler
        optimizer, scaler = torch.optim.Adam(model.parameters()), torch.amp.GradScaler("cpu", growth_interval=2)
        phases = [schedulers.LinearLR(optimizer), schedulers.CosineAnnealingLR(optimizer, 5)]
        scheduler = schedulers.SequentialLR(optimizer, phases, [2])

        def step():
            optimizer.zero_grad()
            scaler.scale(model(torch.randn(4, 8)).square().mean()).backward()
            scaler.step(optimizer)
            scaler.update()
            scheduler.step()

        run(step)
        step()
        step()
        return model.weight.tolist(), scheduler.state_dict(), scaler.state_dict()

    assert train(slimgrad.profile) == train(lambda step: step())
