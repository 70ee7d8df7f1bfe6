"""What the second run of a checkpointed function sees, what it leaves, and what happens if it differs."""

import random

import numpy
import pytest
import torch
from checkpoint_support import assert_as_plain, both_modes, leaf, mlp
from support import peak_of, same_bits
from torch import nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from slimgrad import checkpoint, convert_to_memory_saving, is_recomputing

MISMATCH = r"slimgrad\.checkpoint: mismatch between the two runs"


class Counting(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how = how
        self.register_buffer("count", torch.ones(()))

    def forward(self, x):
        if self.how == "assigned":
            self.count = self.count + 1
        elif self.how == "data assigned":
            self.count.data = self.count + 1
        elif self.how == "data":
            self.count.data.add_(1)
        elif self.how == "in place" or not is_recomputing():
            self.count += 1
        return (x * self.count.clone()).sin()


class MaxNorm(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.3)
        return super().forward(x)


STATEFUL = {
    "batch norm": lambda: nn.BatchNorm1d(4),
    "cumulative batch norm": lambda: nn.BatchNorm1d(4, momentum=None),
    "instance norm": lambda: nn.InstanceNorm1d(4, affine=True, track_running_stats=True),
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(5, 5)),
    "spectral norm by hook": lambda: nn.utils.spectral_norm(nn.Linear(5, 5)),
    "fake quantisation": lambda: torch.ao.quantization.FusedMovingAvgObsFakeQuantize(),
    "counter in place": lambda: Counting("in place"),
    "counter through data": lambda: Counting("data"),
    "counter assigned": lambda: Counting("assigned"),
    "counter's data assigned": lambda: Counting("data assigned"),
}


@both_modes
@pytest.mark.parametrize("make", STATEFUL.values(), ids=STATEFUL)
def test_buffers_move_once(reentrant, make):
    def program(wrap):
        module, x = make(), leaf(3, 4, 5)
        f = wrap(lambda x: module(module(x).sin()).cos())
        y = module(f(f(x)))
        first = torch.autograd.grad(y.sum(), x, retain_graph=True)[0]
        return [y, first, torch.autograd.grad(y.square().sum(), x)[0]], [module]

    assert_as_plain(program, reentrant)


def quantised():
    model = nn.Sequential(nn.Linear(5, 5), nn.Tanh())
    model.qconfig = torch.ao.quantization.get_default_qat_qconfig("x86")
    return torch.ao.quantization.prepare_qat(model)  # its observers resize their buffers in the first forward


@pytest.mark.filterwarnings("ignore")
@both_modes
@pytest.mark.parametrize("make", [lambda: MaxNorm(5, 5), quantised], ids=["max norm", "quantised"])
def test_a_tensor_that_gets_other_memory_or_another_shape(reentrant, make):
    def program(wrap):
        module, x = make(), leaf(4, 5)
        for _ in range(2):
            wrap(module)(x).square().sum().backward()
        return [x.grad, *module.parameters()], [module]

    assert_as_plain(program, reentrant)


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW, torch.optim.Adagrad])
def test_a_fused_step_between_two_backwards_is_noticed(optimizer):
    table, other = nn.Embedding(50_000, 64), nn.Linear(2, 2)
    other(torch.ones(2)).sum().backward()
    y = checkpoint(lambda rows: table(rows).tanh())(torch.tensor([50, 51, 100]))
    optimizer(other.parameters(), lr=0.5, fused=True).step()
    y.sum().backward(retain_graph=True)
    optimizer(table.parameters(), lr=0.5, fused=True).step()
    with pytest.raises(RuntimeError, match=MISMATCH):
        y.sum().backward()


@pytest.mark.parametrize("make", [lambda: nn.Conv2d(3, 4, 3), lambda: nn.MaxPool2d(2), lambda: nn.BatchNorm2d(3)])
def test_a_gradient_inside_through_a_layer_that_dropped_its_input(make):
    def program(wrap):
        layer, x = convert_to_memory_saving(make().eval().requires_grad_(False)), leaf(2, 3, 8, 8)
        y = wrap(lambda x: x - torch.autograd.grad(layer(x.sin()).square().sum(), x, create_graph=True)[0])(x)
        return torch.autograd.grad(y.square().sum(), x), []

    assert_as_plain(program, reentrant=False)


@both_modes
def test_a_buffer_that_the_function_updates_only_once(reentrant):
    def program(wrap):
        module, x = Counting("unless recomputing"), leaf(3)
        wrap(module)(x).sum().backward()
        return [x.grad], [module]

    assert_as_plain(program, reentrant)


@both_modes
def test_a_saved_buffer_keeps_its_version(reentrant):
    def program(wrap):
        count, x = torch.ones(()), leaf(3)
        y = wrap(lambda x: (x * count.add_(1)).sin())(x * 1)
        (y * count).sum().backward(retain_graph=True)
        (y * count).sum().backward()
        return [x.grad, count, torch.tensor(count._version)], []

    assert_as_plain(program, reentrant)


def test_a_captured_sum_keeps_its_history():
    def program(wrap):
        total, x = torch.zeros(()), leaf(3)

        def f(x):
            total.add_(x.square().sum())
            return x.sin().cos()

        wrap(f)(x).sum().backward(retain_graph=True)
        total.backward()
        return [x.grad, total], []

    assert_as_plain(program, reentrant=False)


@both_modes
def test_a_list_argument_grows_once(reentrant):
    def attend(x, cache):
        cache.append(x.sin())
        return torch.cat(cache).softmax(0).square()

    def program(wrap):
        cache, x = [], leaf(3)
        (wrap(attend)(x, cache).sum() + wrap(attend)(x * 2, cache).sum()).backward()
        return [x.grad, *cache], []

    assert_as_plain(program, reentrant)


@both_modes
@pytest.mark.parametrize("width", [4, 600])
@pytest.mark.parametrize("change", ["selector", "scalar", "bias", "data", "numpy", "eval", "cache", "random", "filled"])
def test_a_second_run_that_differs_is_an_error(reentrant, width, change):
    layers, dropout, cache = [nn.Linear(width, width) for _ in range(2)], nn.Dropout(), []
    settings = {"layer": 0, "scale": 2.0}

    def f(x):
        h = dropout(layers[settings["layer"]](x) * settings["scale"])
        if change == "cache":
            cache.append(h)
            h = torch.cat(cache)
        elif change == "random":
            h = h + torch.tensor([random.random()])
        elif change == "filled":
            noise = torch.empty(width, dtype=torch.float64)
            numpy.random.default_rng().random(out=noise.numpy())
            h = h + noise
        return h.sin()

    y = checkpoint(f, reentrant)(leaf(3, width))
    with torch.no_grad():
        {
            "selector": lambda: settings.update(layer=1),
            "scalar": lambda: settings.update(scale=3.0),
            "bias": lambda: layers[0].bias.add_(1),
            "data": lambda: layers[0].bias.data[-1].add_(1),
            "numpy": lambda: layers[0].bias.detach().numpy().fill(0),
            "eval": dropout.eval,
        }.get(change, lambda: None)()
    with pytest.raises(RuntimeError, match=MISMATCH + ".*aten::sin"):
        y.sum().backward()


@pytest.mark.parametrize("use", ["added", "looked up", "strided", "expanded", "argument", "cached", "sparse"])
@pytest.mark.parametrize("write", ["in place", "data", "older array"])
def test_one_changed_element_of_a_large_table_is_an_error(use, write):
    tables, rows = {}, torch.tensor([2001])

    def table():
        if not tables:
            tables["table"] = torch.rand(1 << 20)
            tables["sparse"] = torch.sparse_coo_tensor(
                torch.arange(1 << 20)[None], tables["table"], is_coalesced=True, check_invariants=False
            )
        return tables["table"]

    def f(x, argument):
        term = {
            "looked up": lambda: table()[rows],
            "strided": lambda: table()[1::2],
            "expanded": lambda: table().expand(2, -1),
            "argument": lambda: argument,
            "sparse": lambda: tables["sparse"].to_dense(),
        }.get(use, table)()
        return (x + term).sin()

    array = None if use == "cached" else table().numpy()
    y = checkpoint(f)(leaf(1), table() if use == "argument" else None)
    if write == "older array":
        (table().numpy() if array is None else array)[2001] += 1
    else:
        (table().data if write == "data" else table())[2001] += 1
    with pytest.raises(RuntimeError, match=MISMATCH + "|modified by an inplace"):
        y.sum().backward()


def test_swapped_frozen_tensors_are_an_error():
    weights = [torch.zeros(1 << 20), torch.zeros(1 << 20)]
    weights[1][2001] = 1
    y = checkpoint(lambda x: (x + weights[0]).sin())(leaf(1))
    weights.reverse()
    with pytest.raises(RuntimeError, match=MISMATCH):
        y.sum().backward()


hidden = {"scale": 2.0}


@torch.library.custom_op("checkpoint_test::scaled", mutates_args=())
def scaled(x: torch.Tensor) -> torch.Tensor:
    return x * hidden["scale"]


class PartlyFilled(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        scratch = torch.empty(1000)
        scratch.numpy()[0] = hidden["scale"]
        ctx.save_for_backward(scratch)
        return x * 2

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0][0]


def overwritten(x):
    h = x * 2
    array = h.detach().numpy()
    h = h.add_(1)
    array[0] = hidden["scale"]
    return h.sin()


CUSTOM_KERNELS = {
    "operator": lambda x: x * scaled(x.detach()),
    "saved buffer": PartlyFilled.apply,
    "overwritten result": overwritten,
}


@pytest.mark.parametrize("f", CUSTOM_KERNELS.values(), ids=CUSTOM_KERNELS)
def test_state_inside_a_custom_kernel(f, monkeypatch):
    assert_as_plain(lambda wrap: (torch.autograd.grad(wrap(f)(x := leaf(5)).sum(), x), []), reentrant=False)
    y = checkpoint(f)(leaf(5))
    monkeypatch.setitem(hidden, "scale", 3.0)
    with pytest.raises(RuntimeError, match=MISMATCH):
        y.sum().backward()


def test_an_operator_that_says_it_does_not_repeat_is_accepted():
    @torch.library.custom_op("checkpoint_test::atomic", mutates_args=(), tags=[torch.Tag.nondeterministic_bitwise])
    def atomic(x: torch.Tensor) -> torch.Tensor:
        return x + 1e-6 * is_recomputing()

    x = leaf(5)
    checkpoint(lambda x: x * atomic(x.detach()))(x).sum().backward()
    assert torch.allclose(x.grad, x, atol=1e-5)


def test_a_saved_result_that_is_written_through_data_or_numpy():
    def f(x):
        y = x.exp()
        tail = (x + torch.zeros(1 << 17, 1)).sum()
        return y, tail

    def written_in_the_tail(x):
        y, tail = f(x)
        y.detach().numpy()[0] = 5
        return y.sum() + tail

    def program(wrap):
        x = leaf(3)
        y = wrap(f)(x)[0]
        y.data.mul_(2)
        return [*torch.autograd.grad(y.sum(), x), *torch.autograd.grad(wrap(written_in_the_tail)(x), x)], []

    assert_as_plain(program, reentrant=False)


class FirstSet(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.is_set = how, False
        if how != "registered":
            self.register_buffer("mean", None)

    def forward(self, x):
        if self.how == "flag":
            if not self.is_set:
                self.mean, self.is_set = torch.randn(x.shape), True
        elif getattr(self, "mean", None) is None:
            self.register_buffer("mean", x.detach().mean(0))
        elif self.how == "assigned":
            self.mean = 0.9 * self.mean + 0.1 * x.detach().mean(0)
        if self.how in ("in place", "registered"):
            self.mean.lerp_(x.detach().amax(0), 0.1)
        return (x - self.mean).sin()


LAZY = {
    "linear": lambda: nn.LazyLinear(5),
    "convolution": lambda: nn.LazyConv1d(4, 1),
    "batch norm": nn.LazyBatchNorm1d,
    "cumulative batch norm": lambda: nn.LazyBatchNorm1d(momentum=None),
    "instance norm": nn.LazyInstanceNorm1d,
    **{how: lambda how=how: FirstSet(how) for how in ("assigned", "in place", "registered", "flag")},
}


@both_modes
@pytest.mark.parametrize("make", LAZY.values(), ids=LAZY)
def test_state_that_the_first_run_creates(reentrant, make):
    def program(wrap):
        block, x = nn.Sequential(nn.Dropout(0.2), make(), nn.Dropout(0.3), nn.Tanh()), leaf(3, 4, 5)
        for _ in range(2):
            wrap(block)(wrap(block)(x)).square().sum().backward()
        return [x.grad, *block.parameters()], [block]

    assert_as_plain(program, reentrant)


def test_a_weight_that_is_only_set_to_itself_is_not_copied():
    weight, x = torch.randn(512, 512), leaf(4, 512)
    f = checkpoint(lambda h: (h @ weight.set_(weight)).tanh())
    assert peak_of(lambda: f(x).sum().backward()) < weight.nbytes / 2


@both_modes
def test_harmless_differences_are_allowed(reentrant):
    def program(wrap):
        lazy, tables, log, x = nn.LazyLinear(4), {}, [], leaf(3, 4)

        def f(x):
            if "angles" not in tables:
                tables["angles"] = torch.arange(4.0).cos()
            h = lazy(x * tables["angles"]) * torch.tensor([1.0, 2.0, 3.0, 4.0]).mul_(2)
            if not is_recomputing():
                log.append(h.norm())
                h.detach().numpy().sum()
            return h.sin()

        wrap(f)(x).sum().backward()
        return [x.grad, *log], [lazy]

    assert_as_plain(program, reentrant)


@both_modes
@pytest.mark.parametrize("p", [0.0, 0.1, 0.13, 1.0])
def test_random_numbers(reentrant, p):
    def program(wrap):
        private, x = torch.Generator().manual_seed(1), leaf(100)

        def f(x):
            noise = torch.randn(100, generator=private) * torch.rand(100, generator=torch.Generator().manual_seed(2))
            return (functional.dropout(x, p) * noise + torch.empty(100).normal_(generator=private)).sin()

        y = wrap(f)(wrap(f)(x))
        between = torch.rand(3) + torch.rand(3, generator=private)
        y.sum().backward()
        return [y, between, x.grad, private.get_state()], []

    assert_as_plain(program, reentrant)


@both_modes
def test_batched_gradients_through_dropout(reentrant):
    def program(wrap):
        x = leaf(5)
        y = wrap(lambda x: functional.dropout(x).sin())(x)
        batched = torch.autograd.grad(y, x, torch.eye(5), retain_graph=True, is_grads_batched=True)[0]
        return [batched, torch.vmap(lambda row: torch.autograd.grad(y, x, row)[0])(torch.eye(5))], []

    assert_as_plain(program, reentrant)


def test_the_dropout_of_a_cudnn_rnn_is_refused():
    def rnn(x):
        return torch._cudnn_rnn(x, [x], 4, None, x, None, 2, 1, 0, 2, False, 0.5, True, False, [], None)

    with pytest.raises(RuntimeError, match=r"_cudnn_rnn with dropout=0\.5 can't draw the same mask twice"):
        checkpoint(rnn)(leaf(1))


@both_modes
@pytest.mark.parametrize("elements", [10, 1 << 17])
@pytest.mark.parametrize("inplace", [False, True])
def test_rrelu_as_the_last_operator(reentrant, elements, inplace):
    def program(wrap):
        x = leaf(elements)
        wrap(lambda x: functional.rrelu(x.sin(), training=True, inplace=inplace))(x).sum().backward()
        return [x.grad], []

    assert_as_plain(program, reentrant)


@both_modes
@pytest.mark.parametrize("cache", ["cold", "warm", "warmed without grad", "off"])
@pytest.mark.parametrize("backward_inside", [False, True])
def test_autocast(reentrant, cache, backward_inside):
    def program(wrap):
        block, x = mlp(), leaf(16, 8)
        with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache != "off"):
            if cache.startswith("warm"):
                with torch.set_grad_enabled(cache == "warm"):
                    block(x)
            f = wrap(lambda x: block(x) + block(x).sin())
            loss = f(f(x).float()).float().square().sum()
            if backward_inside:
                loss.backward()
        if not backward_inside:
            loss.backward()
        assert not torch.is_autocast_enabled("cpu")
        return [loss, x.grad], [block]

    assert_as_plain(program, reentrant)


def test_reentrant_leaves_a_cached_cast_to_the_code_outside():
    layer = nn.Linear(4, 4)
    with torch.autocast("cpu"):
        y = layer(checkpoint(layer, reentrant=True)(leaf(3, 4)))
    y.sum().backward()
    assert layer.weight.grad is not None


@both_modes
def test_settings_that_change_before_backward(reentrant):
    def program(wrap):
        x = leaf(1, 2, 4, 8)
        with sdpa_kernel(SDPBackend.MATH), torch.autocast("cpu", torch.float16):
            y = wrap(lambda x: functional.scaled_dot_product_attention(x, x, x * torch.rand(8)))(x)
        torch.set_default_dtype(torch.float64)
        try:
            with torch.device("meta"):
                y.backward(torch.ones_like(y))
            assert torch.get_default_dtype() == torch.float64
        finally:
            torch.set_default_dtype(torch.float32)
        return [x.grad], []

    assert_as_plain(program, reentrant)


@both_modes
def test_a_router_with_a_near_tie(reentrant):
    def program(wrap):
        router, experts, x = nn.Linear(8, 4), nn.ModuleList(nn.Linear(8, 8) for _ in range(4)), leaf(32, 8)
        with torch.no_grad():
            router.weight[1:] = router.weight[0] + 1e-3 * torch.randn(3, 8)
            router.bias.zero_()

        def mixture(x):
            weights, choices = router(x).softmax(-1).topk(2)
            y = torch.zeros_like(x)
            for index in choices.unique().tolist():
                rows, ranks = torch.where(choices == index)
                y.index_add_(0, rows, (experts[index](x[rows]) * weights[rows, ranks, None]).float())
            return y

        with torch.autocast("cpu"):
            y = wrap(mixture)(x)
        y.square().sum().backward()
        return [y, x.grad], [router, experts]

    assert_as_plain(program, reentrant)


def shard(layer, refill_in_forward):
    """Frees the weight after forward and refills it before backward, as FSDP does."""
    weight, values = layer.weight.data, layer.weight.detach().clone()

    def refill(*_):
        if weight.untyped_storage().nbytes() == 0:
            weight.untyped_storage().resize_(values.nbytes)
            weight.copy_(values)

    def free(_module, _inputs, output):
        weight.untyped_storage().resize_(0)
        output.register_hook(refill)

    if refill_in_forward:
        weight.untyped_storage().resize_(0)
        layer.register_forward_pre_hook(refill)
    layer.register_forward_hook(free)


@both_modes
@pytest.mark.parametrize("rows", [3, 20000])
@pytest.mark.parametrize("whole_block", [False, True])
def test_weights_that_are_freed_between_forward_and_backward(reentrant, rows, whole_block):
    def program(wrap):
        block, x = mlp(), leaf(rows, 8)
        shard(block[0], refill_in_forward=whole_block)
        shard(block[2], refill_in_forward=whole_block)
        y = wrap(block)(x) if whole_block else wrap(block[2])(wrap(block[0])(x).tanh())
        y.square().sum().backward()
        return [x.grad], [block]

    assert_as_plain(program, reentrant)


def test_a_weight_that_is_gathered_in_the_first_run_and_refilled_for_backward():
    def program(wrap):
        values, gathered, x = torch.randn(4, 4), [], leaf(3, 4)

        def refill(_gradient):
            gathered[0].untyped_storage().resize_(values.nbytes)
            gathered[0].data.copy_(values)

        def f(x):
            if not gathered:
                gathered.append(torch.empty(4, 4).copy_(values))
            y = (x @ gathered[0]).sin()
            if not is_recomputing():
                gathered[0].untyped_storage().resize_(0)
                y.register_hook(refill)
            return y

        return torch.autograd.grad(wrap(f)(x).sum(), x), []

    assert_as_plain(program, reentrant=False)


@both_modes
def test_a_weight_that_stays_freed_is_an_error(reentrant):
    layer = nn.Linear(4, 4)
    y = checkpoint(lambda x: layer(x).sin(), reentrant)(leaf(3, 4))
    layer.weight.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"sizes \[4, 4\] whose storage was freed"):
        y.sum().backward()


def test_a_second_run_that_raises_leaves_no_trace():
    norm = nn.BatchNorm1d(4)

    def f(x):
        y = functional.dropout(norm(x))
        if is_recomputing():
            raise KeyError("second run")
        return y.sin()

    y = checkpoint(f)(leaf(3, 4))
    norm(torch.rand(3, 4))
    before = [torch.get_rng_state(), *(buffer.clone() for buffer in norm.buffers())]
    with pytest.raises(KeyError, match="second run"):
        y.sum().backward()
    assert all(map(same_bits, before, [torch.get_rng_state(), *norm.buffers()]))
    assert not is_recomputing()
