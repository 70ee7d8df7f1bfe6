"""`checkpoint` as a function: its graph, its memory and its errors."""

import contextlib
import copy
import dataclasses
import gc
import io
import pickle
from collections import namedtuple
from collections.abc import Mapping

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.utils.checkpoint
from checkpoint_support import assert_as_plain, both_modes, leaf, mlp, plain
from support import memory_of, peak_of, same_bits
from torch import nn

from slimgrad import Scope, checkpoint, checkpoint_sequential, is_recomputing, slim

Pair = namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor
    name: str


class Decorated(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = mlp()
        self.checkpointed = checkpoint(self.inner)

    @checkpoint
    def forward(self, x):
        return self.checkpointed(x).sin()


@checkpoint
def decorated_function(x):
    """Its docstring."""
    return x.sin().cos()


@both_modes
@pytest.mark.parametrize("rows", [0, 3, 5000])  # the largest stops its second run early
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16])
def test_gradients_are_summed_in_plain_order(reentrant, rows, dtype):
    def program(wrap):
        block, x = mlp(16).to(dtype), leaf(rows, 16, dtype=dtype)
        h = x * 1.1
        y = wrap(lambda h: block(h * h.sin() + h))(h) + h.cos()
        y.square().sum().backward()
        return [y, x.grad], [block]

    assert_as_plain(program, reentrant)


@both_modes
def test_a_transformer_layer(reentrant):
    def program(wrap):
        layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), leaf(2, 5, 16)
        y = wrap(layer)(x, src_mask=nn.Transformer.generate_square_subsequent_mask(5))
        z = wrap(layer.self_attn)(y, y, y)[0]
        z.square().sum().backward()
        return [z, x.grad], [layer]

    assert_as_plain(program, reentrant)


@both_modes
def test_recurrent_sparse_and_complex_operators(reentrant):
    def program(wrap):
        lstm, x = nn.LSTM(4, 4, 2, dropout=0.3), leaf(4, 2, 4)
        adjacency = torch.eye(4).to_sparse()

        def f(x, adjacency):
            h = torch.sparse.mm(adjacency * 2, lstm(x)[0][:, 0])
            z = torch.fft.fft(h)
            return (z * z.conj()).abs()

        wrap(f)(x, adjacency).sum().backward()
        return [x.grad], [lstm]

    assert_as_plain(program, reentrant)


def test_a_layer_trains_on_an_input_that_needs_no_gradient():
    def program(wrap):
        block = mlp()
        wrap(block)(torch.randn(3, 8)).sum().backward()
        wrap(lambda: block(torch.ones(8)))().sum().backward()
        return [], [block]

    assert_as_plain(program, reentrant=False)


def test_reentrant_gives_nothing_to_what_is_captured():
    block, x, captured = mlp(), leaf(3, 8), leaf(8)
    derived = captured * 2
    y, unrelated = checkpoint(lambda x: (block(x * derived), derived.sin()), reentrant=True)(x)
    y.sum().backward()
    assert x.grad is not None
    assert captured.grad is None
    assert not unrelated.requires_grad
    assert not checkpoint(block, reentrant=True)(torch.ones(8)).requires_grad


def test_reentrant_refuses_a_keyword_that_needs_a_gradient():
    f = checkpoint(lambda x, scale: x * scale[0], reentrant=True)
    assert f(leaf(2), scale=[torch.ones(2)]).requires_grad
    with pytest.raises(ValueError, match=r"slimgrad\.checkpoint: the keyword argument 'scale'"):
        f(leaf(2), scale=[leaf(2)])


@both_modes
@pytest.mark.parametrize("changed", ["weight", "input", "output", "inside"])
def test_changing_a_saved_tensor_in_place_is_an_error(reentrant, changed):
    layer, x = nn.Linear(4, 4), leaf(3, 4) * 1
    y = checkpoint(lambda x: layer(x).exp().add_(1) if changed == "inside" else layer(x).exp(), reentrant)(x)
    with torch.no_grad():
        {"weight": layer.weight, "input": x, "output": y, "inside": torch.zeros(1)}[changed].add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@both_modes
@pytest.mark.parametrize("rows", [3, 20000])
def test_in_place_operators(reentrant, rows):
    def program(wrap):
        layer, x, scale = nn.Linear(4, 4), leaf(rows, 4), nn.PReLU(2)

        def on_a_view(h):
            h = layer(h)
            h[:, 1:3].mul_(scale.weight).sin_()
            return h.relu_()

        h = wrap(on_a_view)(x) - 0.5
        y = wrap(lambda h: layer(h.mul_(3).relu_()).tanh())(h)
        base = y * 2
        z = wrap(lambda a, b: a.add_(1).sin() * b.cos())(base[:, 1:], base[:, :3])
        z.add_(1)
        (z.sum() + h.sum()).backward(retain_graph=True)
        z.sum().backward()
        return [h, base, z, x.grad], [layer, scale]

    assert_as_plain(program, reentrant)


@both_modes
def test_nested_arguments_and_results(reentrant):
    def f(pair, mapping, batch, *rest, scale, flag=None):
        y = (pair.first * mapping["a"][0]).sin() * batch.x.cos() * scale * rest[1]
        return {"y": Batch(y, batch.name), "more": (Pair(pair.second.exp(), flag), [y.argmax(), rest[0]])}

    def program(wrap):
        a, b, c, d = (leaf(3) for _ in range(4))
        result = wrap(f)(Pair(a, b), {"a": [c]}, Batch(d, "text"), None, 2, scale=torch.rand(3), flag="set")
        assert result["y"].name == "text"
        assert result["more"][0].second == "set"
        (result["y"].x + result["more"][0].first).sum().backward()
        return [result["more"][1][0], a.grad, b.grad, c.grad, d.grad], []

    assert_as_plain(program, reentrant)


@both_modes
def test_the_ways_to_ask_for_a_gradient(reentrant):
    def program(wrap):
        block, x, other = mlp(), leaf(3, 8), leaf(3, 8)
        y, z = wrap(lambda x, other: (block(x) * other, other.sin()))(x, other)
        first = torch.autograd.grad(y.sum(), x, retain_graph=True)[0]
        y.sum().backward(inputs=[other], retain_graph=True)
        assert x.grad is None
        z.sum().backward()
        y.sum().backward()
        with pytest.raises(RuntimeError, match="second time"):
            y.sum().backward()
        return [first, x.grad, other.grad], [block]

    assert_as_plain(program, reentrant)


@both_modes
def test_a_gradient_penalty(reentrant):
    def program(wrap):
        block, x = mlp(), leaf(3, 8)
        (slope,) = torch.autograd.grad(wrap(block)(x).square().sum(), x, create_graph=True)
        (curvature,) = torch.autograd.grad(slope.square().sum(), x, create_graph=True)
        (slope.square().sum() + curvature.square().sum()).backward()
        return [slope, curvature, x.grad], [block]

    assert_as_plain(program, reentrant)


@both_modes
def test_gradcheck(reentrant):
    f = checkpoint(lambda a, b: (a @ b).tanh() * a.exp(), reentrant)
    inputs = leaf(2, 2, dtype=torch.float64), leaf(2, 2, dtype=torch.float64)
    assert torch.autograd.gradcheck(f, inputs, check_forward_ad=True, check_batched_grad=True)
    assert torch.autograd.gradgradcheck(f, inputs, check_fwd_over_rev=True)


@both_modes
def test_a_gradient_taken_inside(reentrant):
    def program(wrap):
        block, x = mlp(), leaf(3, 8)

        def force(x):
            return torch.autograd.grad(wrap(block)(x).square().sum(), x, create_graph=True)[0].sin()

        y = wrap(force)(x)
        y.sum().backward()
        return [y, x.grad], [block]

    assert_as_plain(program, reentrant)


@both_modes
@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_custom_function_reads_its_saved_tensors_twice(reentrant, retain_graph):
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x * x

        @staticmethod
        def backward(ctx, gradient):
            return gradient * (ctx.saved_tensors[0] + ctx.saved_tensors[0])

    runs = []

    def f(x):
        runs.append(is_recomputing())
        return Square.apply(x.sin())

    x = leaf(5)
    checkpoint(f, reentrant)(x).sum().backward(retain_graph=retain_graph)
    assert runs == [False, True]
    assert not is_recomputing()
    assert same_bits(x.grad, torch.autograd.grad(f(x).sum(), x)[0])


@both_modes
def test_function_transforms(reentrant):
    def program(wrap):
        f, x = wrap(lambda x: (x.sin() * x).sum()), torch.randn(3, 4)
        results = [torch.func.vmap(torch.func.grad(f))(x), torch.func.jacrev(f)(x), torch.func.hessian(f)(x)]
        x.requires_grad_()
        torch.func.vmap(f)(x).sum().backward()
        return [*results, x.grad, *torch.func.jvp(f, (x,), (torch.rand_like(x),))], []

    assert_as_plain(program, reentrant)


@both_modes
def test_function_transforms_inside(reentrant):
    def program(wrap):
        block, x = mlp(), leaf(3, 8)
        y = wrap(lambda x: torch.vmap(block)(x.sin()).cos())(x)
        z = wrap(lambda y: torch.func.jvp(block, (y,), (y.cos(),))[1].sin())(y)
        z.sum().backward()
        return [z, x.grad], [block]

    assert_as_plain(program, reentrant)


@both_modes
@pytest.mark.parametrize("needs_gradient", ["primal", "tangent", "both"])
def test_dual_tensors(reentrant, needs_gradient):
    def program(wrap):
        block = mlp()
        x = torch.randn(3, 8, requires_grad=needs_gradient != "tangent")
        direction = torch.randn(3, 8, requires_grad=needs_gradient != "primal")
        with forward_ad.dual_level():
            y, tangent = forward_ad.unpack_dual(wrap(block)(forward_ad.make_dual(x, direction)))
        (y.sum() + tangent.square().sum()).backward()
        return [y, tangent, x.grad, direction.grad], [block]

    assert_as_plain(program, reentrant)


@both_modes
def test_a_shared_layer_and_input_fire_their_hooks_once(reentrant):
    layer, x, fired = nn.Linear(4, 4), leaf(3, 4), []
    layer.weight.register_hook(lambda _: fired.append("weight"))
    x.register_hook(lambda _: fired.append("input"))
    f = checkpoint(layer, reentrant)
    (f(f(x)) + f(x)).sum().backward()
    assert sorted(fired) == (["input"] if reentrant else ["input", "weight"])


@both_modes
@pytest.mark.parametrize("inner_reentrant", [False, True])
def test_checkpoints_nest(reentrant, inner_reentrant):
    def program(wrap):
        inner = (lambda f: checkpoint(f, inner_reentrant)) if wrap is not plain else wrap
        norm, x = nn.BatchNorm1d(8, affine=False), leaf(4, 8)
        noisy = inner(lambda h: nn.functional.dropout(norm(h.relu_()), 0.3).sin())
        y = wrap(lambda x: noisy(inner(lambda h: noisy(h.cos() - 0.5) * h)(x * 2)).exp())(x)
        y.sum().backward(retain_graph=True)
        y.sum().backward()
        return [y, x.grad], [norm]

    assert_as_plain(program, reentrant)


def test_nesting_with_the_hooks_of_pytorch():
    def program(wrap):
        block, x = mlp(), leaf(3, 8)

        def theirs(f):
            return lambda x: torch.utils.checkpoint.checkpoint(f, x, use_reentrant=False)

        with torch.autograd.graph.save_on_cpu():
            y = wrap(theirs(block))(x)
        theirs(wrap(block))(y).sum().backward()
        return [x.grad], [block]

    assert_as_plain(program, reentrant=False)


@both_modes
def test_a_compiled_block_with_two_lengths(reentrant):
    def program(wrap):
        torch._dynamo.reset()
        block, short, long = mlp(), leaf(3, 8), leaf(5, 8)
        f = wrap(torch.compile(lambda x: block(x).reshape(-1).sin() / len(x), backend="aot_eager"))
        (f(short).sum() + f(long).sum()).backward()
        return [short.grad, long.grad], [block]

    assert_as_plain(program, reentrant)


def test_inside_a_compiled_function():
    def program(wrap):
        block, x = mlp(), leaf(3, 8)
        f = wrap(block)
        torch.compile(lambda x: f(x.sin()).cos(), backend="aot_eager")(x).sum().backward()
        return [x.grad], [block]

    assert_as_plain(program, reentrant=False)


def test_inference_tensors_and_modes():
    f = checkpoint(lambda x, offset: (x + offset).sin())
    with torch.inference_mode():
        offset = torch.ones(3)
        assert same_bits(f(offset, offset), (offset * 2).sin())
    x = leaf(3)
    f(x, offset).sum().backward()
    assert same_bits(x.grad, (x + 1).cos())


ELEMENTS = 1 << 16
BYTES = 4 * ELEMENTS


def eight_sines(x):
    for _ in range(8):
        x = x.sin()
    return x


@both_modes
def test_only_the_input_is_kept(reentrant):
    x, kept = leaf(ELEMENTS), []
    assert memory_of(lambda: kept.append(eight_sines(x)))[1] == 8 * BYTES
    assert memory_of(lambda: kept.append(checkpoint(eight_sines, reentrant)(x)))[1] == BYTES
    inner = checkpoint(eight_sines, reentrant)
    assert memory_of(lambda: kept.append(checkpoint(lambda x: inner(inner(x)), reentrant)(x)))[1] == BYTES


@both_modes
@pytest.mark.parametrize("ending", ["dropped", "raises", "raises again", "backward", "partial"])
def test_every_byte_comes_back_without_the_garbage_collector(reentrant, ending):
    def f(x):
        y = eight_sines(x.relu_())
        if ending == "raises" or (ending == "raises again" and is_recomputing()):
            raise KeyError("half-way")
        return y.exp(), y.cos()

    def step():
        try:
            x = leaf(ELEMENTS)
            y, z = checkpoint(f, reentrant)(x * 2)
            if ending != "dropped":
                # After an error, PyTorch's engine holds on to the branches that it had queued.
                (y + z if ending == "backward" else y).sum().backward()
        except KeyError:
            return
        assert not ending.startswith("raises")

    step()
    gc.disable()
    try:
        assert memory_of(step)[1] == 0
    finally:
        gc.enable()


@both_modes
@pytest.mark.parametrize("retain_graph", [False, True])
def test_the_peak_is_one_block_and_the_boundaries(reentrant, retain_graph):
    def step():
        h = x
        for _ in range(8):
            h = checkpoint(eight_sines, reentrant)(h)
        torch.autograd.grad(h.sum(), x, retain_graph=retain_graph)

    x = leaf(ELEMENTS)
    generator_states = 4 * torch.get_rng_state().numel()
    assert peak_of(step) <= (8 + 7 + 3) * BYTES + generator_states  # boundaries, a block, a sine's backward


def test_the_second_run_skips_a_costly_tail():
    ends = []

    def f(x):
        y = x.sin() @ weight
        ends.append(is_recomputing())
        return y

    weight, x = torch.randn(4, 1 << 16), leaf(2, 4)
    checkpoint(f)(x).sum().backward()
    assert ends == [False]
    assert same_bits(x.grad, torch.autograd.grad(f(x).sum(), x)[0])


@pytest.mark.parametrize("segments", [1, 2, 3, 7])
def test_checkpoint_sequential(segments):
    def program(wrap):
        chain = nn.Sequential(*mlp(), nn.ReLU(inplace=True), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 8))
        f = chain if wrap is plain else checkpoint_sequential(chain, segments)
        y = f(torch.randn(4, 8))
        y.square().sum().backward()
        return [y], [chain]

    assert_as_plain(program, reentrant=False)


def test_checkpoint_sequential_keeps_the_boundaries():
    x, kept = leaf(ELEMENTS), []
    assert memory_of(lambda: kept.append(checkpoint_sequential([torch.sin] * 16, 4, x)))[1] == 4 * BYTES


def test_wrong_arguments():
    for segments in (0, -1, 3):
        with pytest.raises(ValueError, match=f"checkpoint_sequential: segments is {segments}.*1 to .* 2"):
            checkpoint_sequential([torch.sin, torch.cos], segments)
    with pytest.raises(ValueError, match="no layers"):
        checkpoint_sequential([], 1)
    with pytest.raises(TypeError, match="f is a Tensor"):
        checkpoint(leaf(2))
    with pytest.raises(TypeError, match=r"checkpoint\(f\)\(x\)"):
        checkpoint(torch.sin, leaf(2))


def test_a_decorated_function_keeps_its_name_and_pickles():
    assert decorated_function.__name__ == "decorated_function"
    assert decorated_function.__doc__ == "Its docstring."
    assert pickle.loads(pickle.dumps(decorated_function)) is decorated_function


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_trains_its_own_weights(duplicate):
    model = Decorated()
    twin = duplicate(model)
    twin(torch.randn(3, 8)).sum().backward()
    assert all(parameter.grad is not None for parameter in twin.parameters())
    assert all(parameter.grad is None for parameter in model.parameters())


@both_modes
@pytest.mark.parametrize("budget", [None, "min"])
def test_inside_a_scope(reentrant, budget):
    def program(wrap):
        block = nn.Sequential(nn.ReLU(inplace=True), *mlp(64), nn.BatchNorm1d(64), nn.Dropout(0.2))
        x, scope = leaf(512, 64), contextlib.nullcontext() if wrap is plain else Scope(budget=budget)
        for _ in range(3):  # the later steps follow a plan
            with scope:
                h = x.sin().cos() - 0.7
                loss = (eight_sines(wrap(block)(wrap(block)(h).sin() * 2)) * h.exp()).sum()
            loss.backward()
        return [loss, x.grad], [block]

    assert_as_plain(program, reentrant)


@both_modes
def test_around_a_slimmed_module(reentrant):
    def program(wrap):
        block, x = nn.Sequential(*mlp(64), nn.ReLU(), nn.Dropout(0.2)), leaf(512, 64)
        if wrap is not plain:
            slim(block, budget="min")
        for _ in range(2):
            wrap(block)(x).square().sum().backward()
        return [x.grad], [block]

    assert_as_plain(program, reentrant)


def test_a_scope_leaves_a_checkpoint_its_saving():
    def forward():
        with scope:
            kept.append(checkpoint(eight_sines)(x))

    x, scope, kept = leaf(ELEMENTS), Scope(), []
    assert memory_of(forward)[1] == BYTES


class Entries(Mapping):
    def __init__(self, x, scale):
        self.entries, self.scale = {"x": x}, scale

    def __getitem__(self, key):
        return self.entries[key]

    def __iter__(self):
        return iter(self.entries)

    def __len__(self):
        return len(self.entries)


class Scaled(tuple):
    def __new__(cls, x, scale):
        result = super().__new__(cls, (x,))
        result.scale = scale
        return result


class ReadOnly(dict):
    def __init__(self, x, scale):
        super().__init__(x=x)
        self.scale = scale

    def __setitem__(self, key, value):
        raise TypeError("read-only")


@both_modes
@pytest.mark.parametrize(("kind", "key"), [(Entries, "x"), (Scaled, 0), (ReadOnly, "x")])
def test_containers_with_constructors_of_their_own(reentrant, kind, key):
    def program(wrap):
        x = leaf(3)
        result = wrap(lambda batch: kind((batch[key] * batch.scale).sin(), 1))(kind(x * 2, 3))
        return torch.autograd.grad(result[key].sum(), x), []

    assert_as_plain(program, reentrant)


def test_a_list_that_is_passed_twice_stays_one_list():
    def f(x, written, read):
        written.append(x.sin())
        return read[-1].exp()

    def program(wrap):
        x, cache = leaf(3), []
        return torch.autograd.grad(wrap(f)(x, cache, cache).sum(), x), []

    assert_as_plain(program, reentrant=False)


@pytest.mark.parametrize("trainable", [False, True])
def test_a_custom_backward_finds_the_attributes_of_a_saved_weight(trainable):
    class ScaledProduct(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, weight)
            return x * weight * weight.scale

        @staticmethod
        def backward(ctx, gradient):
            x, weight = ctx.saved_tensors
            return gradient * weight * weight.scale, gradient * x * weight.scale

    def program(wrap):
        weight, x = nn.Parameter(torch.randn(3), requires_grad=trainable), leaf(3)
        weight.scale = 0.125
        wrap(lambda x: ScaledProduct.apply(x.sin(), weight).cos())(x).sum().backward()
        return [x.grad, weight.grad], []

    assert_as_plain(program, reentrant=False)
