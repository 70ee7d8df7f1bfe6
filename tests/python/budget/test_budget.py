"""Peaks, as PyTorch's profiler sees them."""

import contextlib
import ctypes
import functools
import pickle
import warnings

import pytest
import random_loops
import torch
import torch.nn.functional as F
from exactness import assert_exact, differences, state_of
from support import memory_of, peak_of, resident_bytes
from torch import nn

import slimgrad


def mlp(batch=512):
    model = nn.Sequential(*(layer for _ in range(12) for layer in (nn.Linear(96, 96), nn.LayerNorm(96), nn.GELU())))
    x = torch.randn(batch, 96)
    return model, lambda: model(x).square().mean()


def convnet():
    layers = (layer for _ in range(8) for layer in (nn.Conv2d(8, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU(True)))
    model = nn.Sequential(*layers, nn.MaxPool2d(4), nn.Flatten(), nn.Linear(512, 10))
    x, labels = torch.randn(8, 8, 32, 32), torch.randint(10, (8,))
    return model, lambda: F.cross_entropy(model(x), labels)


def transformer():
    layer = nn.TransformerEncoderLayer(32, 4, 128, batch_first=True)
    model, x = nn.TransformerEncoder(layer, 4), torch.randn(8, 64, 32)
    return model, lambda: model(x).sum()


def recurrent():
    class Loop(nn.LSTMCell):
        def forward(self, sequence):
            state = None
            for row in sequence:
                state = super().forward(row, state)
            return state[0]

    model, x = Loop(128, 48), torch.randn(100, 64, 128)
    return model, lambda: model(x).sum()


def gru():
    model, x = nn.GRU(16, 32), torch.randn(60, 64, 16)
    return model, lambda: model(x)[1].sum()


def relu_mlp():
    model, x = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU()), torch.randn(512, 64)
    return model, lambda: model(x).sum()


def ends_in(layer):
    def build():
        model, x = nn.Sequential(nn.Linear(8, 256), layer), torch.randn(256, 8)
        return model, lambda: model(x).sum()

    return build


def one_layer():
    model, x = nn.Linear(64, 4096), torch.randn(64, 64)
    return model, lambda: model(x).sum()


def mostly_weights():
    model, x = nn.Sequential(*(m for _ in range(4) for m in (nn.Linear(512, 512), nn.Tanh()))), torch.randn(8, 512)
    return model, lambda: model(x).sum()


DEEP = [mlp, convnet, transformer, recurrent]


def train(build, budget="plain", steps=3):
    """The peak of each step, and the state in which they leave the model."""
    torch.manual_seed(0)
    model, loss = build()
    if budget != "plain":
        slimgrad.slim(model, budget)
    peaks = [peak_of(lambda: loss().backward()) for _ in range(steps)]
    return peaks, [*state_of(model), torch.get_rng_state()]


@pytest.mark.parametrize("build", DEEP)
def test_each_budget_is_met_from_the_first_step_or_refused(build):
    (plain, *_), expected = train(build)
    met = []
    for share in (1.0, 0.8, 0.65, 0.5, 0.4, 0.3, 0.25, 0.2, 0.15, 0.1, 0.05, 0.001):
        budget = int(share * plain)
        try:
            peaks, state = train(build, budget)
            met.append(share)
        except slimgrad.BudgetError as error:
            assert budget < error.needed_bytes < 0.6 * plain
            budget = error.needed_bytes
            peaks, state = train(build, budget)
        assert max(peaks) <= budget, share
        assert differences(expected, state) == []
    assert met[:4] == [1.0, 0.8, 0.65, 0.5]
    assert 0.001 not in met


def test_gru_gets_close_to_the_floor_that_its_input_projection_sets():
    # The gradient of the projection exists twice at the end of backward, which is 0.55 of plain's peak.
    plain = train(gru)[0][0]
    for share in (0.9, 0.8):
        assert max(train(gru, int(share * plain))[0]) <= share * plain


@pytest.mark.parametrize(
    "build", [*DEEP, gru, relu_mlp, one_layer, mostly_weights, ends_in(nn.ReLU(True)), ends_in(nn.Dropout())]
)
def test_without_a_budget_the_peak_is_never_above_plain(build):
    plain, slim = train(build)[0], train(build, None)[0]
    assert all(ours <= theirs for ours, theirs in zip(slim, plain, strict=True)), (slim, plain)


@pytest.mark.parametrize("case", ["class weights", "channels last", "gradient penalty"])
def test_without_a_budget_the_loss_holds_no_more_of_the_logits_size_than_plain(case):
    layout = torch.channels_last if case == "channels last" else torch.contiguous_format
    x, gain = torch.randn(4, 32, 32, 32).to(memory_format=layout), torch.ones((), requires_grad=True)
    labels, weight = torch.randint(32, (4, 32, 32)), torch.rand(32) if case == "class weights" else None

    def step(scope):
        with scope:
            loss = F.cross_entropy(x + gain, labels, weight, label_smoothing=0 if case == "gradient penalty" else 0.1)
            if case == "gradient penalty":
                loss = torch.autograd.grad(loss, gain, create_graph=True)[0].square()
        torch.autograd.grad(loss, gain)

    indices_bytes = 2 * labels.nbytes if case == "gradient penalty" else 0  # where nothing else can be saved
    assert peak_of(lambda: step(slimgrad.Scope())) <= peak_of(lambda: step(contextlib.nullcontext())) + indices_bytes


def attention(h):
    return F.scaled_dot_product_attention(*[h.view(1, 2, 1024, 16)] * 3).reshape(h.shape)


def maximum_of_neighbours(h):
    sources, targets = torch.arange(6 * len(h)) * 7 % len(h), torch.arange(6 * len(h)) % len(h)
    return torch.zeros_like(h).scatter_reduce(0, targets[:, None].expand(-1, 32), h[sources], "amax")


def matrix_exponential(h):
    return torch.matrix_exp(h.view(-1, 8, 8) / 8).view_as(h)


@pytest.mark.parametrize("mix", [attention, maximum_of_neighbours, matrix_exponential])
def test_needed_bytes_covers_a_backward_with_large_temporaries(mix):
    def build():
        model, x = nn.ModuleList(nn.Linear(32, 32) for _ in range(4)), torch.randn(1024, 32)
        model.forward = lambda: functools.reduce(lambda h, layer: mix(layer(h)).tanh(), model, x).square().mean()
        return model, model

    with pytest.raises(slimgrad.BudgetError) as caught:
        train(build, "1KiB")
    assert max(train(build, caught.value.needed_bytes)[0]) <= caught.value.needed_bytes


@pytest.mark.skipif(torch.backends.cpu.get_cpu_capability() != "AVX2", reason="oneDNN pads to 8 channels only on AVX2")
@pytest.mark.parametrize(("channels", "kernel", "groups", "side"), [(4, 3, 1, 32), (8, 3, 1, 32), (256, 7, 256, 2)])
def test_a_convolution_is_not_refused_for_padding_that_this_cpu_does_without(channels, kernel, groups, side):
    def build():
        model = nn.Sequential(*(nn.Conv2d(channels, channels, kernel, padding="same", groups=groups) for _ in range(2)))
        x = torch.randn(8, channels, side, side, requires_grad=True)
        return model, lambda: model(x).square().mean()

    budget = max(train(build)[0]) * 5 // 4
    assert max(train(build, budget)[0]) <= budget


@pytest.mark.parametrize("build", DEEP)
def test_min_saves_most_from_the_first_step(build):
    assert max(train(build, "min")[0]) < 0.45 * train(build)[0][0]


def test_generous_budget_recomputes_nothing():
    model, loss = mlp()
    slimgrad.slim(model, "1GiB")
    for _ in range(2):
        loss().backward()
        assert slimgrad.scope_of(model).stats().recomputed_ops == 0


def test_frozen_network_keeps_only_bits():
    model = convnet()[0].eval().requires_grad_(False)
    x = torch.randn(8, 8, 32, 32, requires_grad=True)
    slimgrad.slim(model)
    held = []
    assert memory_of(lambda: held.append(model(x)))[1] < 8 * x.nbytes / 32 + x.nbytes / 32
    stats = slimgrad.scope_of(model).stats()
    assert (stats.kept_bytes, stats.recomputed_bytes, stats.packed_bytes) == (0, 0, 8 * x.nbytes + x.nbytes // 8)


def test_batches_of_varying_size_stay_within_the_budget():
    model = mlp()[0]
    budget = train(mlp)[0][0] // 2
    slimgrad.slim(model, budget)
    for rows in (256, 512, 300, 640, 100, 512, 640):
        x = torch.randn(rows, 96)
        assert peak_of(lambda x=x: model(x).square().mean().backward()) <= budget


def test_two_forwards_share_the_budget():
    model, loss = mlp()
    budget = train(mlp)[0][0] * 2 // 3
    slimgrad.slim(model, budget)
    for _ in range(3):
        assert peak_of(lambda: (loss() + loss()).backward()) <= budget


def test_gradients_that_are_cleared_after_forward_are_made_room_for():
    model, loss = mlp(batch=128)
    budget = train(lambda: mlp(batch=128))[0][0] // 2
    slimgrad.slim(model, budget)

    def step():
        result = loss()
        model.zero_grad()
        result.backward()

    assert max(peak_of(step) for _ in range(3)) <= budget


def test_loss_outside_the_scope_is_made_room_for():
    model, x = mlp()[0], torch.randn(512, 96)
    budget = train(mlp)[0][0] * 3 // 4
    slimgrad.slim(model, budget)
    for _ in range(2):
        assert peak_of(lambda: model(x).repeat(1, 4).sin().sum().backward()) <= budget


@pytest.mark.parametrize("outer", [None, "1GiB"])
def test_inner_scope_tightens_the_outer_one(outer):
    model, loss = mlp()
    budget = train(mlp)[0][0] // 2
    slimgrad.slim(model, budget)
    scope = slimgrad.Scope(outer)

    def step():
        with scope:
            result = loss()
        result.backward()

    for _ in range(2):
        assert peak_of(step) <= budget
        assert scope.stats().peak_bytes == slimgrad.scope_of(model).stats().peak_bytes > 0


def test_min_inside_a_budget_does_not_lift_it():
    with pytest.raises(slimgrad.BudgetError), slimgrad.Scope("100KiB"), slimgrad.Scope("min"):
        mlp()[1]()


@pytest.mark.parametrize("unseen", [slimgrad.paused, torch.autograd.graph.save_on_cpu])
def test_code_that_the_scope_cannot_shrink_still_counts(unseen):
    loss = mlp()[1]
    with pytest.raises(slimgrad.BudgetError) as caught, slimgrad.Scope("100KiB"), unseen():
        loss()
    assert caught.value.needed_bytes > peak_of(loss)


def test_small_graphs_that_are_dropped_do_not_end_the_step():
    (model, loss), tiny = mlp(), torch.ones(1, requires_grad=True)
    scope = slimgrad.Scope(budget := train(mlp)[0][0])

    def step():
        losses = []
        for _ in range(4):
            with scope:
                losses.append(loss())
                sum(tiny.sin() for _ in range(500)).item()
        sum(losses).backward()

    assert peak_of(step) <= budget
    assert model[0].weight.grad is not None


@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize("budget", [None, "min", "1GiB"])
def test_straggler_keeps_nothing_else_alive(budget, backward):
    model, x, tiny = mlp()[0], torch.randn(512, 96), torch.ones(1, requires_grad=True)
    scope, held = slimgrad.Scope(budget), []

    def step():
        with scope:
            held.append(tiny.exp())
            out = model(x)
        if backward:
            out.sum().backward()
        model.zero_grad()

    assert memory_of(step)[1] == held[0].nbytes


def test_gradient_penalty_is_refused_once_and_never_above_plain():
    model, x = mlp()[0][:12], torch.randn(512, 96, requires_grad=True)

    def step(scope):
        with scope:
            loss = torch.autograd.grad(model(x).sum(), x, create_graph=True)[0].square().sum()
        torch.autograd.grad(loss, model[0].weight)

    with warnings.catch_warnings(), pytest.raises(slimgrad.BudgetError) as caught:
        warnings.simplefilter("ignore")
        step(slimgrad.Scope(1000))
    assert peak_of(lambda: step(slimgrad.Scope(caught.value.needed_bytes))) <= caught.value.needed_bytes
    assert peak_of(lambda: step(slimgrad.Scope())) <= peak_of(lambda: step(contextlib.nullcontext()))


def test_inner_scope_cannot_loosen_the_outer_one():
    model, loss = mlp()
    budget = train(mlp)[0][0] // 2
    slimgrad.slim(model, "1GiB")

    def step():
        with slimgrad.Scope(budget):
            loss().backward()

    assert peak_of(step) <= budget


@pytest.mark.parametrize("budget", [None, "min", "3MiB"])
def test_stats_agree_with_the_profiler_and_with_autograd(budget):
    loss = mlp()[1]
    saved = {}

    def note(tensor):
        if not (tensor if tensor._base is None else tensor._base).is_leaf or tensor.shape == (512, 1):
            saved[tensor.untyped_storage().data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss()
    scope = slimgrad.Scope(budget)

    def step():
        with scope:
            result = loss()
        result.backward()

    peak, stats = peak_of(step), scope.stats()
    assert stats.peak_bytes == peak
    assert stats.plain_saved_bytes == sum(tensor.nbytes for tensor in saved.values())
    assert (
        stats.plain_saved_bytes == stats.kept_bytes + stats.dropped_bytes + stats.packed_bytes + stats.recomputed_bytes
    )
    assert min(stats.recomputed_bytes, stats.recomputed_ops, stats.recompute_seconds) > 0
    assert stats.over_budget_bytes == stats.offloaded_bytes == 0
    assert str(stats).splitlines()[0].split()[0] == "peak"


def test_worst_stats_are_those_of_the_highest_peak():
    model = slimgrad.slim(mlp()[0])
    peaks = [peak_of(lambda rows=rows: model(torch.randn(rows, 96)).sum().backward()) for rows in (64, 512, 128)]
    scope = slimgrad.scope_of(model)
    assert scope.stats().peak_bytes <= peaks[2] < scope.stats(worst=True).peak_bytes <= peaks[1]


def test_budget_error_says_what_is_in_the_way_and_what_works():
    from accelerate.utils.memory import should_reduce_batch_size

    model, loss = convnet()
    slimgrad.slim(model, "100KiB")
    with pytest.raises(
        torch.OutOfMemoryError, match=r"100 KiB is too small.* out of memory\..*convolution in \d"
    ) as caught:
        loss()
    error = caught.value
    assert isinstance(error, slimgrad.BudgetError)
    assert should_reduce_batch_size(error)
    assert pickle.loads(pickle.dumps(error)).needed_bytes == error.needed_bytes
    suggested = str(error).split("Raise the budget to ")[1].split(",")[0]
    slimgrad.slim(model, suggested)
    assert peak_of(lambda: loss().backward()) <= error.needed_bytes


def test_budget_error_holds_no_memory_and_the_scope_works_again():
    model = slimgrad.slim(mlp()[0], "1MiB")
    x, errors = torch.randn(4096, 96), []

    def refused():
        try:
            model(x)
        except slimgrad.BudgetError as error:
            errors.append(error)

    assert memory_of(refused)[1] <= x.nbytes  # the traceback's frames hold nothing of ours
    assert len(errors) == 1
    assert peak_of(lambda: model(x[:64]).sum().backward()) <= 2**20


def test_impossible_budget_raises_when_backward_is_inside_the_block():
    loss = mlp()[1]
    with warnings.catch_warnings(), pytest.raises(slimgrad.BudgetError), slimgrad.Scope(1000):
        warnings.simplefilter("ignore")
        loss().backward()


def test_outputs_that_the_loss_ignores_do_not_join_two_steps():
    model, x = slimgrad.slim(mlp()[0], "3MiB"), torch.randn(512, 96)
    scope = slimgrad.scope_of(model)
    sizes = set()
    for _ in range(4):
        with scope:
            out = model(x)
            ignored = out.tanh()  # its graph lives until the next forward is over
        out.sum().backward()
        sizes.add(scope.stats().plain_saved_bytes)
    assert len(sizes) == 1
    assert ignored.requires_grad


def test_limit_leaves_a_budget_above_resident_memory():
    model, loss = mlp(batch=16384)
    plain = peak_of(lambda: loss().backward())

    ctypes.CDLL(None).malloc_trim(0)
    slimgrad.empty_cache()
    slimgrad.slim(model, limit=resident_bytes() + 150 * 2**20)
    assert peak_of(lambda: loss().backward()) < 150 * 2**20 < plain

    slimgrad.slim(model, limit="10MiB")
    with pytest.raises(slimgrad.BudgetError, match="Raise the limit by"):
        loss()


@pytest.mark.parametrize("build", DEEP)
def test_a_limit_with_room_saves_what_no_option_does(build):
    model, loss = build()
    slimgrad.slim(model, limit="auto")
    peaks = [peak_of(lambda: loss().backward()) for _ in range(3)]
    assert all(ours <= 1.1 * free for ours, free in zip(peaks, train(build, None)[0], strict=True))


@pytest.mark.parametrize("size", ["1,5GB", 0.5, 1.0, -1, 0, "", "GiB", "2 GiG", "0.5", "1e9", True, [1], "auto", 2**70])
def test_senseless_budget_shows_the_accepted_forms(size):
    with pytest.raises(ValueError, match=r'budget=.*"2GiB".*"min"'):
        slimgrad.Scope(size)


@pytest.mark.parametrize(
    ("size", "shown"), [("1k", "1 KiB"), (" 2 kB ", "1.96 KiB"), (3e3, "2.93 KiB"), (512, "512 B")]
)
def test_budget_is_read_as_people_type_it(size, shown):
    with pytest.raises(slimgrad.BudgetError, match=f"a budget of {shown} is"), slimgrad.Scope(size):
        torch.randn(4096, requires_grad=True).sin()


def test_budget_and_limit_exclude_each_other():
    with pytest.raises(ValueError, match="not both"):
        slimgrad.Scope("1GiB", limit="2GiB")


def test_logits_that_the_loss_takes_over_are_counted_once():
    body, head, x = mlp()[0], nn.Linear(96, 8192), torch.randn(512, 96)
    labels, scope = torch.randint(8192, (512,)), slimgrad.Scope("1GiB")
    head.requires_grad_(False)

    def step():
        with scope:
            loss = F.cross_entropy(head(body(x)), labels)
        loss.backward()

    for _ in range(2):
        step()
    scope = slimgrad.Scope(scope.stats().peak_bytes + 2**20)
    for _ in range(2):
        step()
        assert scope.stats().recomputed_ops == 0


def test_statistics_pickle():
    _, loss = mlp()
    with slimgrad.Scope("min") as scope:
        result = loss()
    result.backward()
    assert repr(pickle.loads(pickle.dumps(scope.stats()))) == repr(scope.stats())


def test_advice_for_a_limit_counts_what_the_process_holds():
    _, loss = mlp()
    with pytest.raises(slimgrad.BudgetError) as caught, slimgrad.Scope(limit="1MiB"):
        loss()
    advice = str(caught.value).partition("Raise the limit by ")[2].partition(",")[0]
    with slimgrad.Scope(limit=slimgrad._C.scope.parse_bytes(advice) + 8 * 2**20) as scope:
        result = loss()
    result.backward()
    assert scope.stats().over_budget_bytes == 0


def blocks(depth, width):
    layers = lambda: (nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width))  # noqa: E731
    return nn.Sequential(*(layer for _ in range(depth) for layer in layers()))


def test_attribution_is_not_asked_for_the_gradients_of_the_weights():
    model, x = blocks(4, 256), torch.randn(32, 256, requires_grad=True)
    budget = peak_of(lambda: torch.autograd.grad(model(x).sum(), x))
    slimgrad.slim(model, budget)
    assert max(peak_of(lambda: torch.autograd.grad(model(x).sum(), x)) for _ in range(2)) <= budget
    with pytest.raises(slimgrad.BudgetError):
        slimgrad.slim(model, budget)(x.detach())


@pytest.mark.parametrize("has_gradients", [False, True])
@pytest.mark.parametrize("views", [2, 3])
def test_needed_bytes_leaves_room_for_more_calls_of_the_model(views, has_gradients):
    model, x = blocks(4, 128), torch.randn(384, 128)
    if has_gradients:
        model(x).sum().backward()
    with pytest.raises(slimgrad.BudgetError) as caught:
        slimgrad.slim(model, "1KiB")(x)
    slimgrad.slim(model, caught.value.needed_bytes)
    peak = peak_of(lambda: functools.reduce(torch.mul, (model(x) for _ in range(views))).mean().backward())
    assert peak <= caught.value.needed_bytes


@pytest.mark.parametrize("name", ["circular", "assigned", "maximum", "scan", "special", "quotient"])
def test_needed_bytes_is_close_to_the_least_that_works_for_formulas_without_a_rule(name):
    program = random_loops.Program([name] * 6, growth=4, rows=[256], loop="one loss", keeps_gradients=True)
    with pytest.raises(slimgrad.BudgetError) as caught:
        program.peaks(1024)
    needed = caught.value.needed_bytes
    assert max(program.peaks(needed)) <= needed <= min(1.2 * max(program.peaks("min")), 1.02 * max(program.peaks()))


def test_probing_a_formula_runs_no_hook_and_leaves_no_gradient():
    x, calls = torch.randn(256, 256, requires_grad=True), []
    with pytest.raises(slimgrad.BudgetError), slimgrad.Scope("1KiB"):
        y = x.logcumsumexp(1)
        y.register_hook(calls.append)
        y.grad_fn.register_hook(lambda *gradients: calls.append(gradients))
    assert calls == []
    assert x.grad is None


def test_several_losses_keep_the_budget_that_was_advised():
    model, x = blocks(8, 128), torch.randn(384, 128)

    def loop(scope):
        for _ in range(3):
            with scope:
                losses = [column.square().mean() for column in model(x)[:, :3].unbind(1)]
            while losses:
                losses.pop().backward(retain_graph=bool(losses))

    loop(contextlib.nullcontext())
    with pytest.raises(slimgrad.BudgetError) as caught:
        loop(slimgrad.Scope("1KiB"))
    needed = caught.value.needed_bytes
    assert peak_of(lambda: loop(slimgrad.Scope(needed))) <= needed < 0.4 * peak_of(lambda: loop(torch.enable_grad()))


@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_optimiser_after_a_retained_graph_keeps_the_budget(options):
    model, x = blocks(6, 256), torch.randn(256, 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, **options)

    def step():
        loss = model(x).square().mean()
        loss.backward(retain_graph=True)
        optimizer.step()

    step()
    budget = int(0.3 * peak_of(step))
    slimgrad.slim(model, budget)
    assert max(peak_of(step) for _ in range(2)) <= budget


def test_without_a_budget_an_optimiser_after_a_retained_graph_takes_no_more_than_plain():
    model, x = blocks(6, 256), torch.randn(64, 256)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)

    def step():
        loss = model(x).square().mean()
        loss.backward(retain_graph=True)
        optimizer.step()

    step()
    plain = peak_of(step)
    slimgrad.slim(model, "min")
    assert max(peak_of(step) for _ in range(2)) <= 1.25 * plain


def test_a_backward_that_needs_an_old_weight_without_room_is_an_error():
    model, x = blocks(6, 256), torch.randn(256, 256)
    model(x).sum().backward()
    slimgrad.slim(model, "5MiB")
    loss = model(x).square().mean()
    loss.backward(retain_graph=True)
    for parameter in model.parameters():
        parameter.data.mul_(2)
    with pytest.raises(RuntimeError, match="no room to keep the old one"):
        loss.backward()


@pytest.mark.parametrize("build", DEEP)
def test_an_ample_budget_takes_no_more_than_plain_once_it_is_planned(build):
    assert train(build, "8GiB")[0][-1] <= train(build)[0][-1] + 2**16  # for the copies of small inputs


def test_without_a_budget_a_loop_over_small_tensors_is_left_alone_until_a_large_one():
    cell, head, x = nn.LSTMCell(16, 32), nn.Linear(32, 8192), torch.randn(200, 16, 16)

    def program(scope):
        cell.zero_grad()
        with scope:
            state = None
            for row in x:
                state = cell(row, state)
            loss = head(state[0]).sin().relu().sum()
        loss.backward()
        return state_of(cell)

    rows = assert_exact(program, "free").explain().splitlines()
    assert len(rows) < 200
    assert "packed" in rows[-1]
    assert len(assert_exact(program, "min").explain().splitlines()) > 800


@pytest.mark.parametrize("mode", ["min", "8MiB"])
def test_what_plain_allows_between_two_backwards_needs_no_old_weights(mode):
    def program(scope):
        table, model = nn.Embedding(4096, 256), blocks(2, 256)
        for parameter in (*table.parameters(), *model.parameters()):
            parameter.grad = torch.zeros_like(parameter)
        with scope:
            loss = model(table(torch.arange(128))).square().mean()
        loss.backward(retain_graph=True, inputs=list(model.parameters()))
        assert all(parameter.detach().numpy().any() or parameter.dim() == 1 for parameter in model.parameters())
        if mode == "min":
            table.weight.detach().mul_(2)  # autograd hasn't saved it
        loss.backward(inputs=list(model.parameters()))
        return state_of(model)

    assert_exact(program, mode)
