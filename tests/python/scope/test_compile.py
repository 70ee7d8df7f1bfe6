"""Budgets on compiled blocks, and on compiled models, whose graphs are cut into pieces."""

import contextlib
import copy
import functools
import gc
import weakref

import pytest
import torch
from support import peak_of
from torch import nn
from torch._dynamo.backends.debugging import aot_eager
from torch.utils.checkpoint import checkpoint

import slimgrad

X = torch.randn(512, 32, generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self, middle=nn.GELU):
        super().__init__()
        self.up, self.middle, self.down = nn.Linear(32, 256), middle(), nn.Linear(256, 32)

    def forward(self, x):
        return x + self.down(self.middle(self.up(x)))


class Net(nn.Module):
    def __init__(self, middle=nn.GELU, depth=4):
        super().__init__()
        self.blocks = nn.Sequential(*(Block(middle) for _ in range(depth)))

    def forward(self, x):
        return self.blocks(x)


def stateful():
    return nn.Sequential(nn.BatchNorm1d(256), nn.ReLU(inplace=True), nn.Dropout(0.2))


class Backend:
    """aot_eager, which gives plain's bits, counting its graphs."""

    graphs = 0

    def __call__(self, graph, examples):
        self.graphs += 1
        return aot_eager(graph, examples)


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True):
        yield


def train(model, call=None, inputs=(X, X), around=contextlib.nullcontext):
    """The highest peak of a step for each input, and all that the steps leave behind."""

    def step(x):
        with around():
            loss = (model if call is None else call)(x).float().square().mean()
        loss.backward()

    with torch.random.fork_rng():
        torch.manual_seed(1)
        for parameter in model.parameters():
            parameter.grad = torch.zeros_like(parameter)
        peak = max(peak_of(lambda x=x: step(x)) for x in inputs)
        return peak, [*(p.grad for p in model.parameters()), *model.buffers(), torch.get_rng_state()]


def equal(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


def in_scope(scope, function):
    def call(x):
        with scope:
            return function(x)

    return call


def compiled_in_place(model, **options):
    model.compile(**options)
    return model


def slimmed_later(model, budget, **options):
    compiled = torch.compile(model, **options)
    slimgrad.slim(model, budget)
    return compiled


def called_by_a_function(model, budget, **options):
    slimgrad.slim(model, budget)
    return torch.compile(lambda x: model(x) * 1, **options)


WAYS = {
    "compile(slim)": lambda model, budget, **options: torch.compile(slimgrad.slim(model, budget), **options),
    "slim(compile)": lambda model, budget, **options: slimgrad.slim(torch.compile(model, **options), budget),
    "slim, .compile()": lambda model, budget, **options: compiled_in_place(slimgrad.slim(model, budget), **options),
    ".compile(), slim": lambda model, budget, **options: slimgrad.slim(compiled_in_place(model, **options), budget),
    "scope around": lambda model, budget, **options: in_scope(slimgrad.Scope(budget), torch.compile(model, **options)),
    "slimmed later": slimmed_later,
    "called by a function": called_by_a_function,
}


def check(model, way, share=0.7, inputs=(X, X), around=contextlib.nullcontext, **options):
    plain_peak, expected = train(copy.deepcopy(model), None, inputs, around)
    budget = int(share * plain_peak)
    peak, state = train(model, way(model, budget, **{"backend": "aot_eager", **options}), inputs, around)
    assert peak <= budget
    assert equal(state, expected)


@pytest.mark.parametrize("way", WAYS)
def test_a_compiled_model_keeps_its_budget(way):
    check(Net(), WAYS[way], fullgraph=True)


@pytest.mark.parametrize("way", ["compile(slim)", "slimmed later"])
def test_a_model_whose_forward_is_pytorchs(way):
    check(Net().blocks, WAYS[way], fullgraph=True)


def test_a_scope_inside_compiled_code():
    check(Net(), lambda model, budget, **options: torch.compile(in_scope(slimgrad.Scope(budget), model), **options))


def test_a_function_that_calls_the_parts_of_a_model_follows_its_budget():
    model = Net()
    compiled = torch.compile(lambda x: model.blocks(x), backend="aot_eager", fullgraph=True)
    plain_peak, expected = train(model, compiled)
    for share in (0.8, 0.7):
        peak, state = train(slimgrad.slim(model, int(share * plain_peak)), compiled)
        assert peak <= share * plain_peak
        assert equal(state, expected)
    assert train(slimgrad.unslim(model), compiled)[0] == plain_peak


def test_a_graph_break():
    class Broken(Net):
        def forward(self, x):
            x = self.blocks[:3](x)
            torch._dynamo.graph_break()
            return self.blocks[3:](x)

    check(Broken(depth=6), called_by_a_function, 0.5)


def test_dynamic_shapes():
    check(
        Net(lambda: nn.Sequential(nn.LayerNorm(256), nn.GELU())),
        WAYS["compile(slim)"],
        0.7,
        (X.clone(), X[:400]),
        dynamic=True,
    )


def test_dynamic_floats_and_sizes_pass_the_cuts():
    class Scaled(Net):
        def forward(self, x, scale):
            rows = len(x)
            for block in self.blocks:
                x = (block(x) * scale).view(2 * rows, 16).view(rows, 32)
            return x

    model, plain = Scaled(depth=3), Scaled(depth=3)
    plain.load_state_dict(model.state_dict())
    backend = Backend()
    compiled = torch.compile(slimgrad.slim(model, "min"), backend=backend, dynamic=True)
    for x, scale in ((X.clone(), 0.5), (X[:400], 0.25)):
        expected = train(plain, functools.partial(plain, scale=scale), [x])[1]
        assert equal(train(model, functools.partial(compiled, scale=scale), [x])[1], expected)
    assert backend.graphs == 3


def test_logits_that_are_returned_beside_their_loss_get_no_gradient_of_zeros():
    class Classifier(Net):
        def __init__(self):
            super().__init__(depth=2)
            self.head = nn.Linear(32, 4096)

        def forward(self, x):
            logits = self.head(self.blocks(x))
            return nn.functional.cross_entropy(logits, torch.arange(len(x))), logits

    model = Classifier()
    plain_peak, _ = train(model, lambda x: model(x)[0])
    compiled = WAYS["compile(slim)"](model, "min", backend="aot_eager")
    assert train(model, lambda x: compiled(x)[0])[0] <= plain_peak


def test_dropout_and_batch_norm():
    check(Net(stateful), WAYS["compile(slim)"])


@pytest.mark.parametrize("is_inside", [False, True])
def test_autocast(is_inside):
    class Mixed(Net):
        def forward(self, x):
            with torch.autocast("cpu", torch.bfloat16):
                return self.blocks(x)

    if is_inside:
        check(Mixed(), WAYS["compile(slim)"], 0.8)
    else:
        check(Net(), WAYS["compile(slim)"], 0.8, around=lambda: torch.autocast("cpu", torch.bfloat16))


def test_no_cut_separates_a_write_from_its_views_or_lies_in_no_grad_code():
    class Awkward(Net):
        def forward(self, x):
            with torch.no_grad():
                target = self.blocks[:2](x)
            x = self.blocks[0](x)
            view = x.view(-1, 4, 8)
            y = self.blocks[1](x * 1)
            x[:, :4] = 0
            return self.blocks[2:](y + view.flatten(1)) - target

    check(Awkward(depth=6), WAYS["compile(slim)"], 0.8)


def test_a_graph_is_whole_without_a_budget_and_is_not_reused_under_one():
    model, backend = Net(), Backend()
    compiled = torch.compile(model, backend=backend)
    plain_peak, _ = train(model, compiled)
    train(model, in_scope(slimgrad.Scope(), compiled))
    assert backend.graphs == 2
    for share in (0.7, 0.8):
        assert train(model, in_scope(slimgrad.Scope(int(share * plain_peak)), compiled))[0] <= share * plain_peak
        assert backend.graphs == 2 + len(model.blocks)
    train(model, compiled)
    assert backend.graphs == 2 + len(model.blocks)


@pytest.mark.parametrize("way", ["compile(slim)", "called by a function"])
def test_a_budget_that_cannot_hold_is_refused(way):
    model = Net()
    with pytest.raises(slimgrad.BudgetError) as refusal:
        WAYS[way](model, "256KiB", backend="aot_eager")(X)
    budget = refusal.value.needed_bytes
    assert train(model, WAYS[way](model, budget, backend="aot_eager"))[0] <= budget


def test_a_checkpoint_runs_the_same_graph_twice():
    class Checkpointed(Net):
        def forward(self, x):
            return checkpoint(self.blocks, x, use_reentrant=False)

    model = Checkpointed(depth=6)
    _, expected = train(copy.deepcopy(model))
    model.blocks = torch.compile(model.blocks, backend="aot_eager")
    assert equal(train(slimgrad.slim(model, "min"))[1], expected)


def test_a_compiled_graph_does_not_keep_a_scope_alive():
    model = Net(depth=3)
    called_by_a_function(model, "min", backend="aot_eager")(X).sum().backward()
    scope = weakref.ref(slimgrad.scope_of(model))
    slimgrad.unslim(model)
    gc.collect()
    assert scope() is None


def with_compiled_blocks(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


@pytest.mark.parametrize("dynamic", [False, True])
def test_compiled_blocks_are_recomputed_exactly(dynamic):
    def way(model, budget, **options):
        return slimgrad.slim(with_compiled_blocks(model, **options), budget)

    check(Net(stateful), way, inputs=(X.clone(), X[: 400 if dynamic else None]), dynamic=dynamic)


@torch._functorch.config.patch(donated_buffer=False)  # as PyTorch itself demands
def test_a_graph_that_is_kept_for_a_second_backward():
    def gradients(model, call):
        loss = call(X).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()
        return [parameter.grad for parameter in model.parameters()]

    model = Net(stateful)
    plain = copy.deepcopy(model)
    with torch.random.fork_rng():
        expected = gradients(plain, plain)
    assert equal(gradients(model, WAYS["compile(slim)"](model, "min", backend="aot_eager")), expected)
    assert slimgrad.scope_of(model).stats().recomputed_bytes > 0


def test_inductor():
    """Its kernels draw from seeds, write by pointer, and overwrite what forward has saved."""
    model = Net(stateful)
    plain_peak, expected = train(with_compiled_blocks(copy.deepcopy(model)))
    budget = int(0.7 * plain_peak)
    with pytest.raises(slimgrad.BudgetError):  # which must leave the batch norms as they were
        slimgrad.slim(with_compiled_blocks(model), "1KiB")(X)
    peak, state = train(slimgrad.slim(model, budget))
    assert peak <= budget
    assert equal(state, expected)


def test_inductors_pieces_save_no_mask_of_a_result_that_the_next_one_holds():
    blocks = (nn.Sequential(nn.Linear(64, 256), nn.Tanh(), nn.Linear(256, 64), nn.ReLU()) for _ in range(4))
    model, x = nn.Sequential(*blocks), torch.randn(512, 64)
    expected = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    compiled = torch.compile(slimgrad.slim(model, "1GiB"))
    torch.testing.assert_close(torch.autograd.grad(compiled(x).sum(), list(model.parameters())), expected)
    assert slimgrad.scope_of(model).stats().plain_saved_bytes == 4 * 512 * (256 + 64) * x.itemsize
    assert "Bool" not in slimgrad.scope_of(model).explain()


def test_images_pass_inductors_cuts_in_channels_last_only_where_no_view_can_tell(monkeypatch):
    class Flat(nn.Module):
        def forward(self, x):
            return x.view(len(x), -1)

    def block(*last):
        return nn.Sequential(nn.Conv2d(4, 32, 3, padding=1), nn.ReLU(), nn.Conv2d(32, 4, 1), *last)

    model, inputs = nn.Sequential(block(), block(), block(), block(Flat())), [X.view(4, 4, 32, 32)]
    _, expected = train(copy.deepcopy(model), None, inputs)
    graphs = []

    def compile_sooner(graph, examples, **_):
        graphs.append(graph)
        return aot_eager(graph, examples)

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_sooner)
    _, state = train(model, WAYS["compile(slim)"](model, "min", backend="inductor"), inputs)
    assert ["channels_last" in graph.code for graph in graphs] == [True, True, False, False]
    torch.testing.assert_close(state, expected)
