"""Every entry of PyTorch's own operator and module databases, with every possible eviction forced."""

import collections
import contextlib
import copy
import itertools
import random
import re

import pytest
import torch
import torch.nn.functional as F
from exactness import differences, outcome, scope_for
from torch.utils import _pytree as pytree

import slimgrad
from slimgrad._native import _C

pytestmark = pytest.mark.filterwarnings("ignore")

# Their results are uninitialised, so there is nothing to compare. `test_operators` fills them before they are saved.
ALLOCATORS = {
    "empty": lambda x: torch.empty(x.shape),
    "empty_like": torch.empty_like,
    "empty_strided": lambda x: torch.empty_strided(x.shape, x.stride()),
    "new_empty": lambda x: x.new_empty(x.shape),
    "empty_permuted": lambda x: torch.empty_permuted(x.shape, tuple(range(x.dim()))),
    "new_empty_strided": lambda x: x.new_empty_strided(x.shape, x.stride()),
}
UNINITIALISED = {*ALLOCATORS, "resize_", "resize_as_"}

S = slimgrad.nn.functional
FROZEN = torch.linspace(0.5, 2, 4)
# Listed operators that the database has no entry for, or reaches only with some of its samples. They get [2, 4, 6, 6].
OTHER_ENTRIES = [
    *(lambda x, allocate=allocate: allocate(x).copy_(x) for allocate in ALLOCATORS.values()),
    lambda x: F.dropout(x, 0.3),
    lambda x: F.dropout(x, 0.3, inplace=True),
    lambda x: F.max_pool2d(x, 2),
    lambda x: F.max_pool2d_with_indices(x, 2),
    lambda x: F.max_pool3d_with_indices(x, 2),
    lambda x: F.adaptive_avg_pool2d(x, 4),
    lambda x: F.adaptive_avg_pool3d(x, 3),
    lambda x: F.batch_norm(x, None, None, training=True),
    lambda x: F.scaled_dot_product_attention(x, x, x),
    lambda x: torch.lstm(x[0], [torch.zeros(1, 6, 6)] * 2, [x.view(-1, 6)[:24]] * 2, False, 1, 0, True, False, False),
    lambda x: torch._weight_norm(x, x[:, :1, :1, :1].contiguous()),
    lambda x: S.relu(x),
    lambda x: S.relu(x, inplace=True),
    lambda x: S.conv2d(x, FROZEN.repeat(4).view(4, 4, 1, 1)),
    lambda x: S.batch_norm(x, FROZEN, FROZEN),
    lambda x: torch.scalar_tensor(3),
    lambda x: x.div_(3),
    lambda x: x.mul_(3),
    lambda x: x.masked_fill_(x > 0, 2),
    lambda x: F.pixel_shuffle(x, 2),
    lambda x: F.pixel_unshuffle(x, 2),
    lambda x: F.unfold(x, 3),
    lambda x: F.unfold(x, 2, stride=3).mul_(2),  # smaller than the storage that it is made in
    *(lambda x, m=m: F.interpolate(x[0], 9, mode=m) for m in ("nearest", "linear")),
    *(lambda x, m=m: F.interpolate(x, 9, mode=m) for m in ("nearest", "bilinear", "bicubic")),
    *(lambda x, m=m: F.interpolate(x[None], 9, mode=m) for m in ("nearest", "trilinear")),
    *(lambda x, f=f: f(x, inplace=True) for f in (F.elu, F.hardsigmoid, F.hardswish, F.hardtanh, F.leaky_relu)),
    *(lambda x, f=f: f(x, inplace=True) for f in (F.mish, F.relu, F.silu)),
    lambda x: F.threshold_(x, 0.1, 2),
    *(lambda x, f=f: getattr(x.detach(), f)() for f in ("bernoulli_", "normal_", "uniform_", "zero_")),
    *(lambda x, f=f: getattr(x.detach(), f)() for f in ("cauchy_", "exponential_", "log_normal_", "random_")),
    lambda x: x.detach().geometric_(0.3),
    lambda x: torch._grouped_mm(x.view(-1, 8), x.view(-1)[:128].view(2, 8, 8), torch.tensor([16, 36]).int()),
    *(lambda x, m=m: F.pad(x, (1, 2, 0, 1, 1, 0), m) for m in ("reflect", "replicate")),
    *(lambda x, m=m: F.pad(x[0], (1, 2), m) for m in ("reflect", "replicate")),
    *(lambda x, m=m: F.pad(x, (1, 2, 0, 1), m) for m in ("reflect", "replicate")),
]


def is_dense(value):
    return isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_quantized


def is_differentiable(tensor):
    return tensor.is_floating_point() or tensor.is_complex()


def sandwich(function, arguments, differentiate, parameters=()):
    """A program: one operator feeds each argument to `function`, and one after it saves each result."""

    def run(scope):
        values, layout = pytree.tree_flatten(arguments)
        leaves = [value.detach() if is_dense(value) else value for value in values]
        inputs = [
            leaf.requires_grad_() for leaf in leaves if differentiate and is_dense(leaf) and is_differentiable(leaf)
        ]
        with scope:
            args, kwargs = layout.unflatten([leaf.clone() if is_dense(leaf) else leaf for leaf in leaves])
            results = [result for result in pytree.tree_leaves(function(*args, **kwargs)) if is_dense(result)]
            results = [result if differentiate else result.detach() for result in results]
            # The gradient of a probe is the result that was saved for it.
            probes = [
                torch.full(r.shape, 0.5, dtype=r.dtype if is_differentiable(r) else torch.float64) for r in results
            ]
            products = [result * probe.requires_grad_() for result, probe in zip(results, probes, strict=True)]
            del args, kwargs, results
        wanted = [*probes, *inputs, *(parameters if differentiate else ())]
        ones = [torch.ones_like(product) for product in products]
        return [*products, *torch.autograd.grad(products, wanted, ones, allow_unused=True)]

    return run


class Tally:
    def __init__(self):
        self.counts = collections.Counter()
        self.replayed = set()
        self.wrong = []

    def check(self, name, make_program):
        """`make_program(differentiate)` gives a new program. Not every operator has a derivative."""
        for differentiate in (True, False):
            with contextlib.suppress(Exception):
                expected = outcome(make_program(differentiate), contextlib.nullcontext())
                break
        else:
            self.counts["that plain PyTorch can't run"] += 1
            return
        scope = scope_for("everything", verify=True)
        try:
            problem = differences(expected, outcome(make_program(differentiate), scope))
        except Exception as error:
            problem = repr(error)
        again = (outcome(make_program(differentiate), contextlib.nullcontext()) for _ in range(5))
        if isinstance(problem, list) and problem and any(differences(expected, other) for other in again):
            self.counts["that plain PyTorch doesn't repeat"] += 1
        elif problem:
            self.wrong.append(f"{name}: {problem}")
        else:
            self.counts["exact"] += 1
            self.replayed.update(re.findall(r"^(\S+).*  recomputed  ", scope.explain(), re.MULTILINE))

    def conclude(self, entries):
        print(f"\n{entries} entries; samples: {dict(self.counts)}; operators replayed: {len(self.replayed)}")
        assert not self.wrong, "\n".join(self.wrong)
        assert self.counts["exact"] > 10 * (self.counts.total() - self.counts["exact"])


@contextlib.contextmanager
def filling_new_memory(on):
    if on:
        torch.use_deterministic_algorithms(True)
    try:
        yield
    finally:
        if on:
            torch.use_deterministic_algorithms(False)


def choose(samples, full, count):
    samples = list(samples if full else itertools.islice(samples, 12))
    return samples if full else random.Random(0).sample(samples, min(count, len(samples)))


@pytest.fixture(autouse=True)
def backend_flags_stay_writable(monkeypatch):
    # PyTorch's test library freezes them when it is imported.
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)


def test_operators(full):
    from torch.testing._internal.common_methods_invocations import op_db

    tally = Tally()
    dtypes = [torch.float32, torch.bfloat16, torch.complex64, torch.int64] if full else [torch.float32]
    entries = [entry for entry in op_db if entry.name not in UNINITIALISED]
    for entry in entries:
        supported = entry.supported_dtypes("cpu")
        for dtype in [dtype for dtype in dtypes if dtype in supported] or sorted(supported, key=str)[:1]:
            for sample in choose(entry.sample_inputs("cpu", dtype), full, 2):
                arguments = (sample.input, *sample.args), sample.kwargs
                in_place = [] if sample.broadcasts_input or not entry.inplace_variant else [entry.inplace_variant]
                for function in [entry.op, *in_place]:
                    name = f"{entry.name}.{entry.variant_test_name} {dtype} {sample.summary()}"
                    with filling_new_memory(entry.name == "linalg.lstsq"):  # its gelsy reads uninitialised pivots
                        tally.check(name, lambda d, f=function, a=arguments: sandwich(f, a, d))
    for index, function in enumerate(OTHER_ENTRIES):
        arguments = (torch.randn(2, 4, 6, 6),), {}
        tally.check(f"other entry {index}", lambda d, f=function, a=arguments: sandwich(f, a, d))
    tally.conclude(len(entries) + len(OTHER_ENTRIES))

    # A mask and an allocation are replayed for the sake of the operator after them, which then is the one reported.
    listed = {name.removeprefix("aten::") for name, on in _C.scope.listed_operators().items() if on in ("cpu", "all")}
    # A convolution in tiles needs `exact=False`, and the tests of tiles replay it.
    unproven = listed - tally.replayed - {*ALLOCATORS, "slimgrad::dropout_mask", "slimgrad::convolution_in_tiles"}
    assert not unproven, " ".join(unproven)


@pytest.mark.parametrize("name", ALLOCATORS)
def test_allocation_is_replayed_only_for_operators_that_fill_it(name):
    x, scope = torch.randn(8, 8, requires_grad=True), scope_for("everything")
    fills = [
        (lambda t: t.fill_(2), 2),
        (lambda t: (t[:, 3:].fill_(1), t[:, :3].fill_(2), t)[2], 3),
        (lambda t: (t[:4].fill_(1), t[:4].fill_(2), t)[2], 0),  # as many elements as it has, but not all of them
        (lambda t: t[:4].fill_(2), 0),
        (lambda t: t[:4].mul_(2), 0),
    ]
    for fill, replays in fills:
        with scope:
            loss = (fill(ALLOCATORS[name](x.detach()))[:4] * x[:4]).sum()
        loss.backward()
        assert scope.stats().recomputed_ops == replays


def test_modules(full):
    from torch.testing._internal.common_modules import module_db

    def program(module, arguments, differentiate):
        module = copy.deepcopy(module)
        run = sandwich(module, arguments, differentiate, [p for p in module.parameters() if p.requires_grad])
        return lambda scope: [*run(scope), *module.buffers()]

    tally = Tally()
    for entry, training in itertools.product(module_db, [True, False] if full else [True]):
        samples = entry.module_inputs_func(entry, "cpu", torch.float32, requires_grad=False, training=training)
        for sample in choose((sample for sample in samples if sample.forward_input is not None), full, 2):
            module = entry.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs).train(training)
            arguments = sample.forward_input.args, sample.forward_input.kwargs
            if entry.is_lazy:
                module(*arguments[0], **arguments[1])
            tally.check(f"{entry.name} {sample.desc}", lambda d, m=module, a=arguments: program(m, a, d))
    tally.conclude(len(module_db))
