"""Seeded sweeps: every operation has PyTorch's values, gradients and strides."""

import itertools
import math
import random

import pytest
import torch
from sweeps import DTYPES, LAYOUTS, assert_as_plain, subsets, values

ELEMENTWISE_SIZES = [(), (0, 3), (1,), (31,), (7, 73), (2, 3, 5, 7), (3, 1, 4, 1), (2, 5, 1, 1), (2, 3, 2, 3, 4)]


def any_layouts(rng):
    layout = rng.choice(LAYOUTS[:2] * 2 + LAYOUTS)
    return {"layout": layout, "grad_layout": rng.choice([layout, rng.choice(LAYOUTS)]), "second": rng.random() < 0.3}


def intermediate(x):
    """A tensor with the strides of `x`, which may be written in place."""
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype).copy_(x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    "call",
    [
        lambda F, x: F.relu(x),
        lambda F, x: F.relu(intermediate(x), True),
        lambda F, x: F.dropout(x, 0.13),
        lambda F, x: F.dropout(intermediate(x), 0.7, True, True),
    ],
    ids=["relu", "relu_", "dropout", "dropout_"],
)
def test_elementwise(call, dtype):
    rng = random.Random(str(dtype))
    for sizes, layout in itertools.product(ELEMENTWISE_SIZES, LAYOUTS):
        x = values(*sizes, dtype=dtype, special=0.2)
        for grad_layout, second in [(layout, False), (rng.choice(LAYOUTS), rng.random() < 0.5)]:
            assert_as_plain(call, x, layout=layout, grad_layout=grad_layout, special=0.2, second=second)


@pytest.mark.parametrize("p", [0, 1e-9, 0.1, 0.13, 0.5, 0.9, 1 - 1e-6, 1])
def test_dropout_for_every_probability(p):
    for dtype, training, trained in itertools.product(DTYPES, [False, True], subsets(1)):
        x = values(1003, dtype=dtype, special=0.1)
        assert assert_as_plain(lambda F, x, on=training: F.dropout(x, p, on), x, trained=trained, special=0.1)


@pytest.mark.parametrize("name", ["relu", "dropout"])
@pytest.mark.parametrize("part", [slice(1, 3), (..., slice(0, None, 2))])
@pytest.mark.parametrize("second", [False, True])
def test_in_place_on_a_view(name, part, second):
    def call(F, x):
        base = x.sin()
        getattr(F, name)(base[part], inplace=True)
        return base

    assert assert_as_plain(call, values(4, 37), second=second)


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("dtype", DTYPES)
def test_max_pool(dims, dtype):
    rng = random.Random(f"{dims} {dtype}")
    taken = 0
    for _ in range(150):
        kernel = [rng.randint(1, 4) for _ in range(dims)]
        options = (
            rng.choice([kernel, kernel[0]]),
            rng.choice([None, rng.randint(1, 5), [rng.randint(1, 3) for _ in kernel]]),
            rng.choice([0, [rng.randint(0, k // 2) for k in kernel]]),
            rng.choice([1, [rng.randint(1, 2) for _ in kernel]]),
            rng.random() < 0.5,
            rng.random() < 0.2,
        )
        batch = rng.choice([[], [1], [2], [2], [2], [0]])
        sizes = [*batch, rng.choice([1, 3, 19]), *(rng.randint(2, 7) for _ in kernel[1:]), rng.choice([3, 9, 17, 70])]
        special = rng.choice([0, 0.1])
        x = values(*sizes, dtype=dtype, special=special)
        x = rng.choice([x, x.round(), x.masked_fill(x < 1, -math.inf)])  # ties, and windows without a winner
        taken += assert_as_plain(
            lambda F, x, options=options: getattr(F, f"max_pool{dims}d")(x, *options),
            x,
            special=special,
            note=options,
            **any_layouts(rng),
        )
    assert taken > 100


@pytest.mark.parametrize("kernel", [(15, 17), (16, 16), (17, 17)])
@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_max_pool_around_the_largest_window_that_a_byte_counts(kernel, layout):
    rising = torch.arange(40 * 40.0).view(40, 40).repeat(2, 3, 1, 1)
    for x, second in itertools.product([rising, values(2, 3, 40, 40)], [False, True]):
        assert assert_as_plain(
            lambda F, x: F.max_pool2d(x, kernel, 5, 2, 1, False, True), x, layout=layout, second=second
        )


@pytest.mark.parametrize("dims", [1, 2, 3])
@pytest.mark.parametrize("transposed", [False, True])
def test_convolution(dims, transposed):
    rng = random.Random(f"{dims} {transposed}")
    name = f"conv_transpose{dims}d" if transposed else f"conv{dims}d"
    taken = 0
    for dtype, trained, _ in itertools.product(DTYPES, subsets(3), range(2)):
        groups, stride = rng.choice([1, 2, 4]), rng.randint(1, 2)
        options = {"groups": groups, "stride": stride, "dilation": rng.randint(1, 2), "padding": rng.randint(0, 1)}
        if transposed:
            options["output_padding"] = rng.randrange(stride)
        elif stride == 1:
            options["padding"] = rng.choice([1, "same", "valid"])
        has_bias = trained[2] or rng.random() < 0.5
        special = rng.choice([0, 0, 0.01])
        x = values(*rng.choice([[], [1], [2], [2], [0]]), 4, *[rng.randint(5, 7)] * dims, dtype=dtype, special=special)
        weight = values(4, 4 // groups, *[rng.randint(1, 3)] * dims, dtype=dtype)
        taken += assert_as_plain(
            lambda F, x, w, b, options=options, has_bias=has_bias: getattr(F, name)(
                x, w, b if has_bias else None, **options
            ),
            x,
            weight,
            values(4, dtype=dtype),
            trained=trained,
            note=options,
            **any_layouts(rng),
        )
    assert taken > 55


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("training", [False, True])
def test_batch_norm(dtype, training):
    rng = random.Random(f"{dtype} {training}")
    shapes = [(4, 5), (3, 5, 7), (2, 5, 3, 11), (2, 5, 1, 1), (2, 5, 2, 3, 4), (0, 5, 3, 3)]
    for sizes, trained, affine in itertools.product(shapes, subsets(3), [False, True]):
        stats_dtype = rng.choice([dtype, torch.promote_types(dtype, torch.float32)])
        stats = values(5, dtype=stats_dtype), values(5, dtype=stats_dtype).abs()

        def call(F, x, weight, bias, stats=stats, affine=affine):
            mean, variance = (s.clone() for s in stats)
            parameters = (weight, bias) if affine else ()
            return F.batch_norm(x, mean, variance, *parameters, training=training, momentum=0.3), mean, variance

        x = values(*sizes, dtype=dtype, special=rng.choice([0, 0.05]))
        parameters = values(5, dtype=stats_dtype), values(5, dtype=stats_dtype)
        taken = assert_as_plain(call, x, *parameters, trained=trained, note=affine, **any_layouts(rng))
        assert taken or x.numel() == 0 or stats_dtype != dtype


def test_batch_norm_without_running_statistics():
    assert assert_as_plain(lambda F, x: F.batch_norm(x, None, None, training=True), values(4, 3, 5))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_cross_entropy(dtype, reduction):
    rng = random.Random(f"{dtype} {reduction}")
    shapes = [(1, 5), (3, 1), (37, 10), (67, 259), (17, 33, 19), (9, 5, 6, 7), (2, 4, 2, 3, 2), (0, 4)]
    for sizes, weighted, smoothing, _ in itertools.product(shapes, [False, True], [0, 0.1, 1], range(2)):
        ignore_index = rng.choice([-100, 0])
        target = torch.randint(sizes[1], (sizes[0], *sizes[2:]))
        target[torch.rand(target.shape) < rng.choice([0, 0.3, 0.3, 1])] = ignore_index
        options = {
            "weight": values(sizes[1], dtype=dtype).abs() if weighted else None,
            "ignore_index": ignore_index,
            "reduction": reduction,
            "label_smoothing": smoothing,
        }
        special = rng.choice([0, 0, 0.01])
        assert assert_as_plain(
            lambda F, x, target=target, options=options: F.cross_entropy(x, target, **options),
            values(*sizes, dtype=dtype, special=special) * 3,
            special=special,
            note=(weighted, smoothing, ignore_index),
            **any_layouts(rng),
        )


def test_cross_entropy_of_probabilities_and_of_one_row():
    assert assert_as_plain(lambda F, x, p: F.cross_entropy(x, p), values(6, 9), values(6, 9).softmax(1))
    assert assert_as_plain(lambda F, x: F.cross_entropy(x, torch.tensor(2)), values(9))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("trained", subsets(2))
def test_autocast(dtype, trained):
    mean, variance, target = values(4), values(4).abs(), torch.randint(12, (2,))

    def call(F, x, weight):
        with torch.autocast("cpu", dtype):
            features = F.conv2d(x, weight[..., 1:], padding="same") + F.conv_transpose2d(x, weight, padding=1)
            features = F.dropout(F.relu(F.batch_norm(features, mean, variance)), 0.2)
            pooled = F.max_pool3d(F.max_pool2d(features, 2).unsqueeze(1), 2, 1)
            return F.cross_entropy(F.max_pool1d(pooled.flatten(1, 3), 1).flatten(1).to(dtype), target), features, pooled

    assert assert_as_plain(call, values(2, 4, 6, 6), values(4, 4, 3, 3), trained=trained)


@pytest.mark.parametrize("threads", [2, 3])
def test_threads(threads):
    target = torch.randint(40_000, (33,))
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for layout in LAYOUTS[:2]:
            x = values(3, 17, 45, 47)
            assert assert_as_plain(lambda F, x: F.max_pool2d(F.dropout(F.relu(x)), 3, 2, 1), x, layout=layout)
        assert assert_as_plain(lambda F, x: F.cross_entropy(x, target, label_smoothing=0.1), values(33, 40_000))
        for smoothing in [0, 0.1]:
            assert assert_as_plain(
                lambda F, x, s=smoothing: F.cross_entropy(x, target.expand(17, 33) % 301, label_smoothing=s),
                values(17, 301, 33),
            )
    finally:
        torch.set_num_threads(before)


def test_types_without_a_kernel_of_ours():
    x, weight = torch.randn(2, 2, 9, dtype=torch.complex64), torch.randn(3, 2, 3, dtype=torch.complex64)

    def call(F, x):
        return torch.view_as_real(F.conv1d(x, weight))

    assert assert_as_plain(call, x)
    assert assert_as_plain(lambda F, x: F.relu(x), torch.arange(-5, 5), trained=[False])
