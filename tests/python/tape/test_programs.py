"""Short programs on which tools like this one have gone wrong. Each takes a scope, or a context that does nothing."""

import collections
import contextlib
import copy
import ctypes
import dataclasses
import io
import itertools
import threading

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torchvision
from exactness import MODES, assert_exact, never_replayed, scope_for, state_of
from torch import nn
from torch.autograd import forward_ad
from torch.nn.attention.flex_attention import flex_attention
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import slimgrad

N = 160  # a matrix is 100 KiB: too large to be copied, and large enough to be evicted
PROGRAMS = []


def program(function=None, **variants):
    """Registers a program, once for each value of its one further argument."""

    def register(function):
        for name, values in variants.items() or [(None, [None])]:
            for value in values:
                keywords = {name: value} if name else {}
                label = function.__name__ + (f"-{getattr(value, '__name__', value)}" if name else "")
                PROGRAMS.append(pytest.param(function, keywords, id=label))
        return function

    return register(function) if function else register


def leaf(*shape, **options):
    return torch.randn(shape or (N, N), **options).requires_grad_()


def tail(x, depth=6):
    """Saves `x` and a chain of cheap tensors, so that there is something to evict."""
    for _ in range(depth):
        x = (x * 1.25).sin()
    return x.sum()


def mlp(depth=4):
    return nn.Sequential(*(layer for _ in range(depth) for layer in (nn.Linear(N, N), nn.LayerNorm(N), nn.GELU())))


def train(scope, model, x):
    with scope:
        loss = tail(model(x))
    loss.backward()
    return [loss, x.grad, *state_of(model)]


# Running something twice.


@program(norm=[nn.BatchNorm2d, nn.InstanceNorm2d])
def running_statistics_move_once(scope, norm):
    layers = (layer for _ in range(3) for layer in (nn.Conv2d(8, 8, 3), norm(8, track_running_stats=True), nn.ReLU()))
    return train(scope, nn.Sequential(*layers), leaf(4, 8, 32, 32))


@program
def uninitialised_tensor_in_a_list(scope):
    x = leaf()
    with scope:
        loss = tail(torch.cat([x + 1, torch.empty(8, N)])[:N])
    loss.backward()
    return x.grad


@program
def shape_of_a_conjugate_view(scope):
    x = leaf(dtype=torch.complex64)
    with scope:
        h = x.sin()
        loss = tail((h.conj().new_ones(N, N) * h).abs())
    loss.backward()
    return x.grad


@program
def batch_norm_that_only_reads_its_statistics(scope):
    x, mean, variance = nn.Parameter(leaf()), torch.randn(N), torch.ones(N)
    with scope:
        loss = tail(torch.ops.aten._batch_norm_no_update(x + 1, variance, mean, mean, variance, 0.1, 1e-5)[0])
    loss.backward()
    return x.grad


@program
def one_batch_norm_in_both_modes(scope):
    norm, x = nn.BatchNorm1d(2048), leaf(16, 2048)
    with scope:
        loss = tail(norm.eval()(x.sin())) + tail(norm.train()(x.cos()))
    loss.backward()
    return [x.grad, *state_of(norm)]


@program
def counter_buffer(scope):
    count, x = torch.zeros(()), leaf()
    with scope:
        h = x
        for _ in range(3):
            count += 1
            h = (h.sin() * count.clone() + count).cos()
        loss = tail(h)
    loss.backward()
    return x.grad, count


@program(wrap=[nn.utils.spectral_norm, nn.utils.parametrizations.spectral_norm, nn.utils.parametrizations.weight_norm])
def reparametrised_weight(scope, wrap):
    layer = wrap(nn.Linear(N, N))
    return train(scope, nn.Sequential(layer, nn.Tanh(), layer), leaf())


@program
def growing_cache(scope):
    cache, x, w = [], leaf(), leaf()
    with scope:
        for _ in range(4):
            cache.append((x @ w).tanh())
            loss = tail(torch.cat(cache).softmax(0))
    loss.backward()
    return x.grad, w.grad, *cache


@program
def selector_flips_before_backward(scope):
    weights, selected, x = [leaf(), leaf()], [0], leaf()
    with scope:
        loss = tail(x @ weights[selected[0]])
    selected[0] = 1
    loss.backward()
    return x.grad, weights[0].grad, weights[1].grad


@program
def dropout_and_private_noise(scope):
    generator, x = torch.Generator().manual_seed(3), leaf()
    with scope:
        h = F.dropout(x.sin(), 0.1) + torch.randn(N, N, generator=generator)
        h = h.sin() * torch.empty(N, N).normal_(generator=generator) + torch.rand_like(h)
        loss = tail(F.alpha_dropout(F.dropout1d(h, 0.2), 0.3, True) * torch.empty_like(h).uniform_())
    between = torch.rand(3), torch.rand(3, generator=generator)
    loss.backward()
    return x.grad, generator.get_state(), *between


@program(inplace=[False, True])
def rrelu_last(scope, inplace):
    x = leaf()
    with scope:
        y = F.rrelu(x.sin().sin() * 2, training=True, inplace=inplace)
    y.backward(torch.ones_like(y))
    return y, x.grad


@program(cache=["cold", "warm", "off"])
def autocast_with_backward_outside(scope, cache):
    model, x = mlp(2), leaf()
    with torch.autocast("cpu", torch.bfloat16, cache_enabled=cache != "off"):
        if cache == "warm":
            with torch.no_grad():
                model(x)
        with scope:
            first = model(x)
        with scope:
            loss = tail(model(first.float())) + F.cross_entropy(F.dropout(first), torch.arange(N))
    loss.backward()
    return x.grad, *state_of(model)


@program
def autocast_only_in_backward(scope):
    model, x = mlp(), leaf()
    with scope:
        loss = tail(model(x))
    with torch.autocast("cpu", torch.bfloat16):
        loss.backward()
    return x.grad, *state_of(model)


@program
def router_with_near_ties(scope):
    x, router, experts = leaf(), (1 + 1e-7 * torch.randn(N, 4)).requires_grad_(), leaf(4, N, N)
    with scope:
        weights, chosen = (x @ router).softmax(1).topk(2)
        out = torch.zeros(N, N)
        for expert in range(4):
            rows, slots = torch.where(chosen == expert)
            out.index_add_(0, rows, (x[rows] @ experts[expert]).tanh() * weights[rows, slots, None])
        loss = tail(out)
    loss.backward()
    return x.grad, router.grad, experts.grad


# The graph.


@program
def input_without_gradient(scope):
    return train(scope, mlp(), torch.randn(N, N))


@program(frozen=["weight", "bias", "both"])
def frozen_convolutions(scope, frozen):
    model = nn.Sequential(
        *(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(2)),
        *(nn.ConvTranspose2d(8, 8, 3, groups=2), nn.BatchNorm2d(8), nn.ReLU(), nn.AvgPool2d(2)),
    ).eval()
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(frozen != "both" and not name.endswith(frozen))
    return train(scope, model, leaf(4, 4, 48, 48))


@program
def in_place_at_the_end_and_on_views(scope):
    x = leaf()
    with scope:
        h = x.sin() * 2
        h[:, ::2].mul_(3)
        h.t()[5:20].relu_()
        h = h + 1
        h.view(-1)[7] = 0
        y = F.silu(F.relu6(h.cos() * 9, inplace=True), inplace=True).mul(2).relu_()
    y.backward(torch.ones_like(y))
    return y, x.grad


@program
def nested_containers(scope):
    Pair = collections.namedtuple("Pair", "a b")
    Box = dataclasses.make_dataclass("Box", ["content"])
    box = Box({"pair": Pair(leaf(), leaf())})
    with scope:
        a, b = box.content["pair"]
        out = Box({"pair": Pair(tail(a * b), [tail(a + b), "text"])})
    (out.content["pair"].a + out.content["pair"].b[0]).backward()
    return a.grad, b.grad


@program
def partial_and_repeated_backwards(scope):
    model, x = mlp(), leaf()
    with scope:
        hidden = model[:6](x)
        loss, other = tail(model[6:](hidden)), tail(hidden)
    (first,) = torch.autograd.grad(loss, hidden, retain_graph=True)
    other.backward(inputs=[model[0].weight], retain_graph=True)
    loss.backward(retain_graph=True)
    (loss + other).backward()
    return first, x.grad, *state_of(model)


@program(where=["inside", "outside"])
def gradient_penalty(scope, where):
    model = nn.Sequential(
        nn.Conv2d(4, 8, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2), nn.Conv2d(8, 8, 3), nn.Tanh()
    )
    model[0].requires_grad_(False)
    x = leaf(4, 4, 48, 48)
    with scope if where == "inside" else contextlib.nullcontext():
        with scope:
            score = F.cross_entropy(model(x).flatten(1), torch.arange(4))
        (slope,) = torch.autograd.grad(score, x, create_graph=True)
        loss = score + tail(slope * 100)
    loss.backward()
    return slope, x.grad, *state_of(model)


@program
def custom_function_reads_twice(scope):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        def backward(ctx, grad):
            return 3 * grad * ctx.saved_tensors[0] * ctx.saved_tensors[0]

    x = leaf()
    with scope:
        h = x.sin()
        loss = tail(Cube.apply(h) + h.cos())
        del h
    loss.backward()
    return x.grad


@program
def saved_tensor_is_looked_at(scope):
    x = leaf()
    with scope:
        y = (x.sin() * 2).cos()
        loss = tail(y)
    seen = y.grad_fn._saved_self.clone()
    loss.backward()
    return seen, x.grad


@program
def function_transforms(scope):
    x, w = torch.randn(8, 32), leaf(32, 32)
    with scope:
        per_sample = torch.func.vmap(torch.func.grad(lambda row: tail((row @ w).relu())))(x)
        jacobian = torch.func.jacrev(lambda row: (row @ w).tanh())(x[0])
        tangent = torch.func.jvp(lambda rows: (rows @ w).relu().sin(), (x,), (torch.ones_like(x),))[1]
        loss = tail(per_sample) + tail(jacobian) + tail(tangent)
    loss.backward()
    return per_sample, jacobian, tangent, w.grad


@program
def dual_tensors(scope):
    model, x = nn.Sequential(nn.Conv2d(4, 4, 3), nn.ReLU(), nn.Dropout(), nn.MaxPool2d(2)), leaf(4, 4, 48, 48)
    with forward_ad.dual_level(), scope:
        primal, tangent = forward_ad.unpack_dual(model(forward_ad.make_dual(x.sin(), torch.ones_like(x))))
        loss = tail(primal * tangent)
    loss.backward()
    return x.grad, *state_of(model)


@program
def hook_of_shared_layer_fires_once(scope):
    layer, x, calls = nn.Linear(N, N), leaf(), []
    layer.weight.register_hook(lambda grad: calls.append(grad.clone()))
    with scope:
        h = layer(x).tanh()
    with scope:
        loss = tail(layer(h))
    loss.backward()
    return calls


@program(unit=["layer", "block"])
def weights_freed_between_forward_and_backward(scope, unit):
    def shard(module):
        weights = [parameter for parameter in module.parameters() if parameter.dim() == 2]
        shards = [weight.detach().clone() for weight in weights]

        def free(*_):
            for weight in weights:
                weight.untyped_storage().resize_(0)

        def gather(*_):
            for weight, values in zip(weights, shards, strict=True):
                weight.untyped_storage().resize_(values.nbytes)
                weight.data.copy_(values)

        module.register_forward_hook(free)
        module.register_full_backward_pre_hook(gather)

    model = nn.Sequential(*(nn.Sequential(mlp(2), nn.Linear(N, N)) for _ in range(4)))
    for module in model if unit == "block" else [m for m in model.modules() if isinstance(m, nn.Linear)]:
        shard(module)
    return train(scope, model, leaf())


@program
def weights_freed_and_refilled_after_the_scope(scope):
    model, x = mlp(), leaf()
    with scope:
        loss = tail(model(x))
    for weight in model.parameters():
        values = weight.detach().clone()
        weight.untyped_storage().resize_(0)
        torch.full_like(values, float("nan"))
        weight.untyped_storage().resize_(values.nbytes)
        weight.data.copy_(values)
    loss.backward()
    return x.grad, *state_of(model)


@program
def weight_data_is_swapped(scope):
    model, x = mlp(), leaf()
    with scope:
        loss = tail(model(x))
    for weight in model.parameters():
        weight.data = torch.randn_like(weight)
    loss.backward()
    return x.grad, *state_of(model)


def cond(h):
    return torch.cond(h.sum() > 0, torch.sin, torch.cos, (h,))


def while_loop(h):
    return torch.while_loop(lambda i, _: i < 3, lambda i, h: (i + 1, h.sin()), (torch.tensor(0), h))[1]


def flex(h):
    return h * flex_attention(*[h.detach()[None, None]] * 3)[0, 0]  # it has no backward on the CPU


@program(operator=[cond, while_loop, flex])
def higher_order_operator(scope, operator):
    x = leaf()
    with scope:
        loss = tail(operator(x.sin() * 2))
    return torch.autograd.grad(loss, x)


@program
def compiled_block_with_two_lengths(scope):
    block, first, second = mlp(1), leaf(N, N), leaf(2 * N, N)
    compiled = torch.compile(block, backend="aot_eager", dynamic=True)
    with scope:
        loss = tail(compiled(first.sin())) + tail(compiled(second.sin()))
    loss.backward()
    return first.grad, second.grad, *state_of(block)


@program(other=["reentrant", "checkpoint", "save_on_cpu", "hooks", "flop_counter"])
def other_peoples_tools(scope, other):
    model, x = nn.Sequential(mlp(1), nn.Dropout(), mlp(1)), leaf()
    contexts = {
        "save_on_cpu": torch.autograd.graph.save_on_cpu,
        "hooks": lambda: torch.autograd.graph.saved_tensors_hooks(torch.Tensor.half, torch.Tensor.float),
        "flop_counter": lambda: FlopCounterMode(display=False),
    }
    with scope:
        if other in contexts:
            with contexts[other]():
                h = model(x.sin())
        else:
            h = checkpoint(model, x.sin(), use_reentrant=other == "reentrant")
        tail(h).backward()
    return x.grad, *state_of(model)


@program
def unusual_tensors(scope):
    class Tagged(torch.Tensor):
        pass

    x = leaf()
    with scope:
        h = x.sin()
        sparse = torch.sparse.mm(h.relu().to_sparse(), h)
        nested = torch.nested.as_nested_tensor([h[:3], h[3:]], layout=torch.jagged).sin().values()
        tagged = (h.as_subclass(Tagged) * 2).as_subclass(torch.Tensor)
        blocked = h.to_mkldnn().relu().to_dense()
        quantised = torch.quantize_per_tensor(h.detach(), 0.1, 0, torch.qint8).dequantize()
        torch.empty(3, device="meta", requires_grad=True).sin()
        loss = tail(sparse + nested + tagged + blocked * quantised + torch.cat([h[:0], h]))
    loss.backward()
    return x.grad


# Views.


@program
def layouts(scope):
    x, image = leaf(), leaf(4, 8, 32, 32)
    with scope:
        h = x.sin() * 2
        views = h.t(), h[3:, 5::2], h[0].expand(N, N), h.unfold(0, 8, 3), h.diagonal(1), h.view(torch.float32)
        loss = sum(tail(view.sin()) for view in views) + tail(h @ h.t()) + tail(h.t().relu())
        loss = loss + tail(F.max_pool2d(image.contiguous(memory_format=torch.channels_last).sin().relu(), 2))
        del h, views
    loss.backward()
    return x.grad, image.grad


@program
def new_tensor_at_a_freed_address(scope):
    x = leaf()
    with scope:
        loss = sum(tail(x.sin() + torch.from_numpy(np.full(N, step, np.float32))) for step in range(6))
    loss.backward()
    return x.grad


@program
def conjugate_and_negative_views(scope):
    x, w = leaf(dtype=torch.complex64), leaf(dtype=torch.complex64)
    with scope:
        h = (x * w.conj()).conj() * x
        loss = tail(h.conj().imag * h.real) + tail(torch.view_as_real(h * 2))
        del h
    loss.backward()
    return x.grad, w.grad


@program
def scalars_stay_scalars(scope):
    x = leaf(dtype=torch.float16)
    with scope:
        loss = tail((x.sin() * 1e-3 + torch.tensor(0.1, dtype=torch.float64)) / 3 * torch.arange(N) * 0.1)
    loss.backward()
    return x.grad


# Writes.


def by_operator(tensor):
    with torch.no_grad():
        tensor.add_(1)


def by_data(tensor):
    tensor.data.add_(1)


def by_numpy(tensor):
    tensor.detach().numpy()[...] += 1


def by_dlpack(tensor):
    np.from_dlpack(tensor.detach()).__iadd__(1)


def by_pointer(tensor):
    ctypes.memset(tensor.data_ptr(), 0, tensor.nbytes)


def by_storage(tensor):
    tensor.untyped_storage().fill_(0)


def in_inference_mode(tensor):
    with torch.inference_mode():
        tensor.data.add_(1)


def on_another_thread(tensor):
    thread = threading.Thread(target=by_data, args=[tensor])
    thread.start()
    thread.join()


WRITES = [by_operator, by_data, by_numpy, by_dlpack, by_pointer, by_storage, in_inference_mode, on_another_thread]


@program(write=WRITES)
def unsaved_inputs_change_before_backward(scope, write):
    x, sources = leaf(), [torch.randn(()), torch.randn(N), torch.randn(32, N), torch.randn(N, N)]
    with scope:
        loss = sum(tail(x.sin()[: len(b) if b.dim() == 2 else N] + b) for b in sources)
    for source in sources:
        write(source)
    loss.backward()
    return x.grad


@program
def inputs_change_through_an_older_array(scope):
    x, arrays = leaf(), [np.ones(N, np.float32), np.ones((N, N), np.float32)]
    sources = [torch.from_numpy(array) for array in arrays]
    with scope:
        loss = 0
        for _ in range(3):
            loss = loss + sum(tail(x.sin() + source) for source in sources)
            for array in arrays:
                array += 1
    loss.backward()
    return x.grad


@program(saved_by=["the first layer", "a metric"])
def batch_buffer_is_refilled(scope, saved_by):
    array, model, shift = np.random.default_rng(0).random((N, N), np.float32), mlp(), leaf(N)
    x = torch.from_numpy(array)
    with scope:
        metric = model[0](x)
        loss = tail(model(x if saved_by == "the first layer" else x + shift))
    del metric
    array[...] = 1
    loss.backward()
    return state_of(model)


@program(when=["inside", "after"])
def data_of_a_saved_activation_is_assigned(scope, when):
    x, w = leaf(), leaf()
    with scope:
        h = x.sin() * 2
        loss = tail(h * w)
        if when == "inside":
            h.data = h.data.sign()
    if when == "after":
        h.data = h.data.sign()
    del h
    loss.backward()
    return x.grad, w.grad


@program
def input_changes_only_its_shape(scope):
    x, w, b = torch.randn(N, N), leaf(), leaf(N)
    with scope:
        metric = x @ w
        loss = tail(x + b)
    x.t_().unsqueeze_(0)
    loss.backward()
    return b.grad, metric


@program
def finaliser_calls_an_operator(scope):
    class Slot(np.ndarray):
        def __del__(self):
            torch.zeros(1)

    x = leaf()
    with scope:
        tail(x @ torch.from_numpy(np.ones((N, N), np.float32).view(Slot)))
        loss = tail(x)
    loss.backward()
    return x.grad


@program(write=WRITES)
def activation_changes_during_forward(scope, write):
    x = leaf()
    with scope:
        h = never_replayed(x) * 1
        before = tail(h + 1)
        write(h)
        loss = before + tail(h + 2)
        del h
    loss.backward()
    return x.grad


@program(write=WRITES)
def activation_changes_after_forward(scope, write):
    x = leaf()
    with scope:
        h = never_replayed(x)
        loss = tail(h + 1)
    write(h)
    loss.backward()
    return x.grad


@program(write=WRITES[1:])
def saved_tensors_change_behind_autograd(scope, write):
    x, w = leaf(), leaf()
    with scope:
        h = x.sin() * 1
        loss = tail(h @ w)
        write(h)
        del h
    write(w)
    loss.backward()
    return x.grad, w.grad


@program(write=WRITES)
def logits_change_after_the_loss(scope, write):
    x, w = leaf(512, 16), leaf(16, 4096)
    with scope:
        logits = x @ w
        loss = F.cross_entropy(logits, torch.arange(512))
    write(logits)
    loss.backward()
    return x.grad, w.grad, logits


@program(kind=["fills_empty", "fills_zeros", "overwrites_input", "returns_workspace"])
def custom_function_writes_through_numpy(scope, kind):
    workspace = np.zeros((N, N), np.float32)

    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            with torch.enable_grad():
                out = {"fills_empty": torch.empty, "fills_zeros": torch.zeros}.get(kind, torch.ones)(N, N)
            if kind == "overwrites_input":
                ctx.mark_dirty(out := x)
            elif kind == "returns_workspace":
                out = torch.from_numpy(workspace)
            out.detach().numpy()[...] = 2 * x.detach().numpy()
            return out

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    x = leaf()
    with scope:
        loss = tail(Double.apply(x.sin() + 1) + 1) + tail(Double.apply(x.cos() + 1) + 1)
    loss.backward()
    return x.grad


@program
def kernels_that_fill_a_recorded_buffer(scope):
    signal, features, layer = torch.randn(N, 1, 2 * N), leaf(1, 10, 32, 32), nn.Linear(N, N)
    boxes = torch.tensor([[0, 1.0, 2, 20, 25]]).repeat(64, 1)
    with scope:
        pooled = F.max_pool1d(signal.sin(), 2).squeeze(1)
        aligned = torchvision.ops.roi_align(features.sin(), boxes, 4).flatten(1)
        loss = tail(layer(pooled)) + tail(layer(aligned))
    loss.backward()
    return features.grad, *state_of(layer)


@program(cell=[nn.LSTM, nn.GRU, nn.RNN])
def recurrent_layers(scope, cell):
    model, x = cell(32, 32, num_layers=2, dropout=0.1), leaf(12, 16, 32)
    with scope:
        loss = tail(model(x.sin())[0])
    loss.backward(retain_graph=True)
    loss.backward()
    return x.grad, *state_of(model)


@program
def backward_in_inference_mode(scope):
    x = leaf(160, 160)
    with scope:
        loss = tail((x @ x).relu().sin())
    with torch.inference_mode():
        return torch.autograd.grad(loss, x)


@program
def bilinear_under_autocast(scope):
    layer, x = nn.Bilinear(32, 32, 32), leaf(N, 32)
    with scope, torch.autocast("cpu", torch.bfloat16):
        loss = tail(layer(x.sin(), x.cos()))
    loss.backward()
    return x.grad, *state_of(layer)


@program(setting=["dtype", "threads", "denormals", "onednn", "precision"])
def settings_change_before_backward(scope, setting):
    threads = torch.get_num_threads()
    change, restore = {
        "dtype": (lambda: torch.set_default_dtype(torch.float64), lambda: torch.set_default_dtype(torch.float32)),
        "threads": (lambda: torch.set_num_threads(1 if threads > 1 else 2), lambda: torch.set_num_threads(threads)),
        "denormals": (lambda: torch.set_flush_denormal(True), lambda: torch.set_flush_denormal(False)),
        "onednn": (lambda: torch._C._set_mkldnn_enabled(False), lambda: torch._C._set_mkldnn_enabled(True)),
        "precision": (
            lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "bf16"),
            lambda: setattr(torch.backends.mkldnn.matmul, "fp32_precision", "none"),
        ),
    }[setting]
    x, w, kernel = leaf(4 * N, N), leaf(), leaf(8, 8, 3, 3)
    with scope:
        h = x.sin()
        loss = tail(h * h.sum() * (torch.arange(N) / 7) + torch.ones(N)) + tail(h[:8] * 1e-20 * 1e-20 * 1e30 * 1e10)
        loss = loss + tail(h @ w) + tail(F.conv2d(h.view(8, 8, 40, 40), kernel))
        del h
    change()
    try:
        loss.backward()
    finally:
        restore()
    return x.grad, w.grad, kernel.grad


@program
def writes_to_arguments_that_are_not_returned(scope):
    x, table = leaf(), nn.Embedding(N, N, max_norm=1.0)
    quantiser = torch.ao.quantization.FusedMovingAvgObsFakeQuantize()
    with scope:
        a, b, c = (x.detach().sin() * scale for scale in (1, 2, 3))
        loss = tail(x + a + b + c)
        torch._foreach_add_([a, b], 1)
        torch.mul(a, b, out=c)
        loss = loss + tail(x + a + b + c) + tail(quantiser(x.sin())) + tail(quantiser(x.cos() * 3))
        loss = loss + tail(table(torch.arange(N)))
        del a, b, c
    loss.backward()
    return x.grad, table.weight, table.weight.grad, *quantiser.buffers()


@program
def indices_advance_in_place(scope):
    x, positions = leaf(), torch.arange(N)
    with scope:
        table, loss = torch.randn(4 * N, N).sin(), 0
        for _ in range(3):
            loss = loss + tail(x.sin() + table[positions])
            positions += N
        del table
    loss.backward()
    return x.grad


@program
def fused_optimiser_between_two_forwards(scope):
    model, x = mlp(), leaf()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, fused=True)
    model(x).sum().backward()
    with scope:
        first = tail(model(x))
    with torch.autograd._unsafe_preserve_version_counter(tuple(model.parameters())):
        optimizer.step()
    with scope:
        second = tail(model(x))
    (first + second).backward()
    return x.grad, *state_of(model)


@program(fused=[False, True])
def optimiser_steps_during_backward(scope, fused):
    model, x = mlp(), leaf()
    for parameter in model.parameters():
        optimizer = torch.optim.SGD([parameter], lr=0.1, fused=fused)
        parameter.register_post_accumulate_grad_hook(lambda _, optimizer=optimizer: optimizer.step())
    with scope:
        early = model(x)
        loss = tail(early.detach() * x)
        other = tail(early)
        del early
    other.backward()
    loss.backward()
    return x.grad, *model.parameters()


def in_shared_memory(tensor):
    return tensor.share_memory_()


def copy_on_write(tensor):
    return tensor._lazy_clone()


def loaded_from_a_file(tensor):
    file = io.BytesIO()
    torch.save(tensor, file)
    return torch.load(io.BytesIO(file.getvalue()))


def borrowed_from_numpy(tensor):
    return torch.from_numpy(tensor.numpy().copy())


@program(home=[torch.clone, in_shared_memory, copy_on_write, loaded_from_a_file, borrowed_from_numpy])
def encoder_is_stepped_before_the_backward_of_its_probe(scope, home):
    results = []
    for fused, retain_graph in itertools.product([False, True], repeat=2):
        x, probe, encoder = leaf(), leaf(), home(torch.randn(N, N)).requires_grad_()
        with scope:
            features = x @ encoder
            own, loss = features.sum(), tail((features.detach() * 2) @ probe)
            del features
        own.backward(retain_graph=retain_graph)
        torch.optim.Adam([encoder], lr=0.1, fused=fused).step()  # a fused one leaves the version as it is
        loss.backward()
        results += [probe.grad, encoder]
    return results


@program(change=["refilled and stepped", "another process", "its owner"])
def encoder_changes_unannounced_before_the_backward_of_its_probe(scope, change):
    x, probe, owner = leaf(), leaf(), np.ones((N, N), np.float32)
    encoder = (torch.from_numpy(owner) if change == "its owner" else torch.ones(N, N)).requires_grad_()
    if change == "another process":
        address = encoder.share_memory_().data_ptr()  # writing here is as unseen as another mapping
    with scope:
        features = x @ encoder
        own, loss = features.sum(), tail((features.detach() * 2) @ probe)
        del features
    if change == "refilled and stepped":
        encoder.untyped_storage().resize_(0)
        encoder.untyped_storage().resize_(owner.nbytes)
        encoder.data.fill_(1)
    own.backward(retain_graph=change != "its owner")
    if change == "another process":
        ctypes.memset(address, 0, owner.nbytes)
    elif change == "its owner":
        owner += 1
    else:
        torch.optim.Adam([encoder], lr=0.1, fused=True).step()
    return torch.autograd.grad(loss, probe)


@program(write=[by_operator, by_data, by_numpy])
def weight_of_a_dropped_graph_changes(scope, write):
    x, w, v = leaf(), leaf(), leaf()
    with scope:
        h = (x @ w).tanh()
        loss = tail((h.detach() * 2) @ v)
        del h
    write(w)
    loss.backward()
    return v.grad


@program
def copy_on_write_and_resizing(scope):
    x, w = leaf(), leaf()
    with scope:
        h = x.detach().sin() * 2
        clone = h._lazy_clone()
        loss = tail((x + h) @ w) + tail(x + clone)
        h.add_(1).resize_(2 * N, N)[N:] = 1
        clone.t_().unsqueeze_(0)
        loss = loss + tail(x + h[N // 2 : -N // 2]) + tail(x + clone)
        del h, clone
    copied = w.detach()._lazy_clone(), copy.deepcopy(w)
    loss.backward()
    return x.grad, w.grad, *copied


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("function", "keywords"), PROGRAMS)
def test_program_is_exact(function, keywords, mode):
    scope = assert_exact(lambda scope: function(scope, **keywords), mode)
    if mode == "everything" and function is not logits_change_after_the_loss:
        assert scope.stats(worst=True).recomputed_ops + scope.stats().recomputed_ops > 0, "nothing was put to the test"


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("victim", ["activation", "weight", "relu", "frozen_input", "pooled_input"])
def test_change_in_place_raises_as_in_plain(victim, mode):
    def run(scope):
        x, w = leaf(4, 8, 32, 32), leaf(8, 8, 1, 1)
        with scope:
            h = (x * 2).relu() if victim == "relu" else x * 2
            saver = {
                "relu": lambda: h + 1,
                "frozen_input": lambda: F.conv2d(h, w.detach()),
                "pooled_input": lambda: F.max_pool2d(h, 2),
            }.get(victim, lambda: F.conv2d(h, w))
            loss = tail(saver())
            by_operator(w if victim == "weight" else h)
            h = None
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()

    run(contextlib.nullcontext())
    run(scope_for(mode))


@pytest.mark.parametrize("victim", ["target", "strided target", "class weights"])
@pytest.mark.parametrize("places", [(), (3,), (3, 2), (3, 2, 2)])
def test_change_to_what_the_loss_saved_raises_where_plain_does(places, victim):
    def raises(scope):
        target, weight = torch.randint(64, (8, *places, 2))[..., 0], torch.rand(64)
        target = target if victim == "strided target" else target.contiguous()
        with scope:
            loss = F.cross_entropy(leaf(8, 64, *places) * 2, target, weight)
        (weight if victim == "class weights" else target).zero_()
        try:
            loss.backward()
        except RuntimeError as error:
            return "modified by an inplace operation" in str(error)
        return None

    assert raises(slimgrad.Scope()) == raises(contextlib.nullcontext())


@pytest.mark.parametrize("mode", MODES)
def test_second_backward_raises_as_in_plain(mode):
    with scope_for(mode):
        loss = tail(leaf())
    loss.backward()
    with pytest.raises(RuntimeError, match="backward through the graph a second time"):
        loss.backward()


def test_flag_that_changes_before_a_backward_with_a_graph_is_an_error():
    layer, x = nn.Conv2d(2, 2, 3), leaf(1, 2, 8, 8)
    with slimgrad.Scope():
        loss = layer(x).sum()
    layer.requires_grad_(False)
    torch.autograd.grad(loss, x, retain_graph=True)
    with pytest.raises(RuntimeError, match=r"requires_grad of a saved .* was changed"):
        torch.autograd.grad(loss, x, create_graph=True)


def test_racing_operator_is_never_replayed():
    x, scope = leaf(), scope_for("everything")
    with scope:
        loss = torch.zeros(4, N).index_put_((torch.arange(N) % 4,), x.sin(), accumulate=True).sin().sum()
    loss.backward()
    assert "  kept  " in next(line for line in scope.explain().splitlines() if line.startswith("index_put_"))


@pytest.mark.parametrize("mode", ["free", "min"])
def test_long_chain_overflows_no_stack(mode):
    def run(scope):
        x = leaf(512)
        with scope:
            h = x
            for _ in range(25_000):
                h = (h + 0.5).sin()
        h.sum().backward()
        return x.grad

    assert_exact(run, mode, runs=1)


def test_long_chain_is_replayed_and_dropped_without_recursion():
    x, scope = leaf(512), scope_for("everything")
    for backward in (True, False):
        with scope:
            h = x.sin()
            for _ in range(50_000):
                h = h + 0.5
            h = h.sin().sum()
        if backward:
            h.backward()
            assert scope.stats().recomputed_ops > 50_000
        del h


def test_explicit_operations_see_other_hooks_inside_a_scope():
    seen = []
    with slimgrad.Scope("min"), torch.autograd.graph.saved_tensors_hooks(lambda t: seen.append(t) or t, lambda t: t):
        slimgrad.nn.functional.relu(leaf())
    assert [tensor.nbytes for tensor in seen] == [N * N // 8]
