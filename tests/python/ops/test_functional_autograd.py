"""The operations among PyTorch's other features: derivatives of every kind, hooks, transforms and errors."""

import pytest
import torch
import torch.autograd.forward_ad as forward_ad
import torch.utils.checkpoint
from support import same_bits
from sweeps import PLAIN, SLIM, saved_by, values
from torch.fx.experimental.proxy_tensor import make_fx

WEIGHT = torch.linspace(-1, 1, 36, dtype=torch.float64).view(2, 2, 3, 3)
STATS = torch.tensor([0.5, 2.0], dtype=torch.float64)
TARGET = torch.tensor([1, 7])


def seeded_dropout(F, x):
    torch.default_generator.manual_seed(3)
    return F.dropout(x, 0.3)


CALLS = {
    "relu": lambda F, x: F.relu(x),
    "relu_": lambda F, x: F.relu(x * 2, True),
    "dropout": seeded_dropout,
    "max_pool1d": lambda F, x: F.max_pool1d(x.flatten(2), 3, 2, 1),
    "max_pool2d": lambda F, x: F.max_pool2d(x, 2, 1),
    "max_pool3d": lambda F, x: F.max_pool3d(x, 2, 1),
    "frozen_weight": lambda F, x: F.conv2d(x, WEIGHT, padding=1),
    "frozen_input": lambda F, x: F.conv_transpose2d(WEIGHT, x),
    "batch_norm": lambda F, x: F.batch_norm(x, STATS, STATS, STATS),
    "cross_entropy": lambda F, x: F.cross_entropy(x.flatten(1), TARGET, label_smoothing=0.2),
}
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS.keys())


@pytest.fixture
def x():
    return values(2, 2, 3, 3, dtype=torch.float64).requires_grad_()


def gradient(output, x, **options):
    return torch.autograd.grad(output.sin().sum(), x, **options)[0]


@every_call
def test_gradcheck(call, x):
    assert torch.autograd.gradcheck(lambda x: call(SLIM, x), x, check_batched_grad=True, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(lambda x: call(SLIM, x), x, fast_mode=True, check_fwd_over_rev=True)


@every_call
@pytest.mark.parametrize(
    "transform",
    [
        lambda f, x: torch.func.jvp(f, (x,), (x.cos(),))[1],
        lambda f, x: torch.func.jacrev(f)(x),
        lambda f, x: torch.vmap(torch.func.grad(lambda x: f(x).sum()), randomness="same")(torch.stack([x, -x])),
        lambda f, x: torch.autograd.functional.jacobian(f, x, vectorize=True),
        lambda f, x: torch.autograd.functional.hessian(lambda x: f(x).sin().sum(), x, vectorize=True),
    ],
    ids=["jvp", "jacrev", "vmap_grad", "batched_gradients", "batched_hessian"],
)
def test_transforms(call, transform, x):
    assert same_bits(transform(lambda x: call(SLIM, x), x), transform(lambda x: call(PLAIN, x), x))


@every_call
def test_a_dual_gradient_keeps_its_tangent(call, x):
    def tangent(F):
        output = call(F, x)
        with forward_ad.dual_level():
            grad = forward_ad.make_dual(output.detach().sin(), output.detach().cos())
            return forward_ad.unpack_dual(torch.autograd.grad(output, x, grad)[0]).tangent

    try:
        expected = tangent(PLAIN)
    except NotImplementedError:
        with pytest.raises(NotImplementedError):
            tangent(SLIM)
    else:
        assert same_bits(tangent(SLIM), expected)


@every_call
def test_under_other_hooks(call, x):
    expected = gradient(call(PLAIN, x), x)
    with torch.autograd.graph.save_on_cpu():
        output = call(SLIM, x)
    assert same_bits(gradient(output, x), expected)
    for reentrant in [False, True]:
        x.grad = None
        torch.utils.checkpoint.checkpoint(call, SLIM, x, use_reentrant=reentrant).sin().sum().backward()
        assert same_bits(x.grad, expected)

    first, second = (saved_by(lambda: call(SLIM, x)) for _ in range(2))
    assert first
    assert all(same_bits(a, b) for a, b in zip(first, second, strict=True))


@every_call
def test_backward_twice_needs_a_retained_graph(call, x):
    output = call(SLIM, x * 1)
    grad = torch.ones_like(output)
    first = torch.autograd.grad(output, x, grad, retain_graph=True)[0]
    assert same_bits(torch.autograd.grad(output, x, grad)[0], first)
    with pytest.raises(RuntimeError, match="a second time"):
        torch.autograd.grad(output, x, grad)


@every_call
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_grad_mode(call, mode, x):
    with mode():
        output = call(SLIM, x)
        assert same_bits(output, call(PLAIN, x))
    assert not output.requires_grad


@every_call
def test_traced_and_compiled(call, x):
    expected = gradient(call(PLAIN, x), x)
    if call is not seeded_dropout:  # which calls the generator
        torch.compiler.reset()
        compiled = torch.compile(lambda x: call(SLIM, x), backend="eager", fullgraph=True)
        assert same_bits(gradient(compiled(x), x), expected)
    assert "slimgrad" not in make_fx(lambda x: call(SLIM, x))(x).code


@pytest.mark.parametrize("name", ["relu", "dropout"])
def test_in_place_rules(name, x):
    function = getattr(SLIM, name)
    before = x.detach().clone()
    with pytest.raises(RuntimeError, match="leaf Variable"):
        function(x, inplace=True)
    assert same_bits(x, before)

    saved_by_exp = x.exp()
    assert function(saved_by_exp, inplace=True) is saved_by_exp
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        saved_by_exp.sum().backward()


def test_a_kept_tensor_that_changes_is_an_error(x):
    weight, logits = WEIGHT.clone(), x.flatten(1) * 1
    outputs = SLIM.conv2d(x, weight).sum(), SLIM.cross_entropy(logits, TARGET)
    weight.add_(1)
    logits.mul_(2)
    for output in outputs:
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            output.backward()


@pytest.mark.parametrize(
    ("name", "call", "error", "value"),
    [
        ("dropout", lambda x: SLIM.dropout(x, 1.5), ValueError, "1.5"),
        ("dropout", lambda x: SLIM.dropout(x, -0.1), ValueError, "-0.1"),
        ("conv2d", lambda x: SLIM.conv2d(x, WEIGHT[:, :1]), RuntimeError, r"\[2, 1, 3, 3\]"),
        ("conv1d", lambda x: SLIM.conv1d(x, WEIGHT[0]), RuntimeError, r"\[2, 2, 3, 3\]"),
        ("max_pool2d", lambda x: SLIM.max_pool2d(x, 5), RuntimeError, "2x3x3"),
        ("max_pool2d", lambda x: SLIM.max_pool2d(x, 2, padding=7), RuntimeError, "7"),
        ("batch_norm", lambda x: SLIM.batch_norm(x, STATS[:1], STATS), RuntimeError, "2 elements not 1"),
        ("cross_entropy", lambda x: SLIM.cross_entropy(x[:, 0, 0], TARGET), IndexError, "Target 7"),
        ("convMemSave", lambda x: SLIM.convMemSave(x[0, 0], x, None, 1, 0, 1, 1, False, 0), ValueError, r"\[3, 3\]"),
    ],
)
def test_errors_name_the_call_and_the_value(name, call, error, value, x):
    with pytest.raises(error, match=rf"(?s)^slimgrad\.nn\.functional\.{name}: .*{value}"):
        call(x)
    assert torch.relu(x).grad_fn.name() == "ReluBackward0"


def test_a_gradient_of_the_loss_inside_a_checkpoint():
    x = torch.randn(17, 40, requires_grad=True)

    def run(F):
        loss = F.cross_entropy(x * 3, torch.arange(17)).square()
        gradient = torch.utils.checkpoint.checkpoint(
            lambda scale: torch.autograd.grad(loss, x, scale, create_graph=True)[0], torch.ones(()), use_reentrant=False
        )
        return torch.autograd.grad(gradient.square().sum() + loss, x)[0]

    assert same_bits(run(SLIM), run(PLAIN))


@pytest.mark.parametrize("seed", range(6))
def test_a_second_derivative_of_a_weighted_loss_under_autocast(seed):
    torch.manual_seed(seed)
    x, weight = torch.randn(17, 40).bfloat16().requires_grad_(), torch.rand(40).bfloat16()

    def run(F):
        loss = F.cross_entropy(x * 3, torch.arange(17), weight).square()
        with torch.autocast("cpu"):
            gradient = torch.autograd.grad(loss, x, create_graph=True)[0]
            return torch.autograd.grad(gradient.square().sum(), x)[0]

    assert same_bits(run(SLIM), run(PLAIN))


def test_the_names_of_memsave_torch(x):
    for dims in [1, 2, 3]:
        data, weight = values(2, 2, *[5] * dims), values(2, 1, *[2] * dims)
        for transposed in [False, True]:
            options = [2] * dims, [1] * dims, [3] * dims
            extra = [int(transposed)] * dims
            expected = torch.convolution(data, weight, None, *options, transposed, extra, 2)
            assert same_bits(SLIM.convMemSave(data, weight, None, *options, 2, transposed, extra), expected)
    assert same_bits(SLIM.reluMemSave(x), x.relu())
    assert same_bits(SLIM.dropoutMemSave(x, 1, True), x * 0)
    assert same_bits(SLIM.maxpool2dMemSave(x, 2), PLAIN.max_pool2d(x, 2))
    assert same_bits(SLIM.batch_normMemSave(x, STATS, STATS), PLAIN.batch_norm(x, STATS, STATS))
