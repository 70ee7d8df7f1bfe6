"""The operators that only CUDA has: each is recomputed with plain's bits, or is excused in src/rules/cuda_rules.cpp."""

import re
from pathlib import Path

import cuda_kernels  # noqa: F401
import pytest
import torch
import torch.nn.functional as F
import torchgen
from exactness import MODES, differences
from on_device import assert_exact, outcome, peak_of

import slimgrad

aten = torch.ops.aten
LISTED = {name.removeprefix("aten::"): on for name, on in slimgrad._C.scope.listed_operators().items()}


def normalization(operator):
    def make(device, training):
        weight, bias, mean, variance = (torch.rand(4, device=device) + 1 for _ in range(4))
        return lambda x: operator(x, weight, bias, mean, variance, training, 0.1, 1e-5)[0], [mean, variance]

    return make


def attention(operator, *arguments):
    def make(device, has_dropout):
        def layer(x):
            x = x.bfloat16()
            return operator(x, x * 2, x * 3, *arguments, 0.3 * has_dropout, True)[0].float()

        return layer, []

    return make


def rms_norm(device, training):
    weight = torch.rand(16, device=device, requires_grad=training)
    return lambda x: aten._fused_rms_norm(x, [16], weight, 1e-6)[0], []


def cell(operator, gates):
    def layer(x):
        state = x.view(-1, 16)
        return operator(state.repeat(1, gates), state.cos().repeat(1, gates), state)[0]

    return lambda device, training: (layer, [])


def rnn(device, has_dropout):
    module = torch.nn.RNN(16, 16, 2, dropout=0.3 * has_dropout).to(device)
    if device.type == "cuda":
        return lambda x: module(x.view(-1, 4, 16))[0], []
    options = 1, 16, 0, 2, False, module.dropout, True, False, [], None
    hidden = torch.zeros(1, 4, 16, device=device)
    return lambda x: aten._cudnn_rnn(x.view(-1, 4, 16), module._flat_weights, 4, None, hidden, None, *options)[0], []


def scaled_product(device, training):
    one, weight = torch.ones((), device=device), torch.randn(16, 16, device=device).to(torch.float8_e4m3fn).t()

    def layer(x):
        left = x.detach().view(-1, 16).to(weight.dtype)
        return x * aten._scaled_mm(left, weight, one, one, out_dtype=torch.float32).view_as(x)

    return layer, []


def affine_grid(device, training):
    return lambda x: x[:, 0, :, :, None] * aten.cudnn_affine_grid_generator(x.detach()[:, 0, :2, :3], 2, 4, 16, 16), []


def grid_sampler(device, training):
    return lambda x: x * aten.cudnn_grid_sampler(x.detach(), x.detach()[:, :2].permute(0, 2, 3, 1)), []


LAYERS = {
    "cudnn_batch_norm": normalization(aten.cudnn_batch_norm),
    "miopen_batch_norm": normalization(aten.miopen_batch_norm),
    "_scaled_dot_product_efficient_attention": attention(aten._scaled_dot_product_efficient_attention, None, True),
    "_scaled_dot_product_cudnn_attention": attention(aten._scaled_dot_product_cudnn_attention, None, True),
    "_scaled_dot_product_flash_attention": attention(aten._scaled_dot_product_flash_attention),
    "_fused_rms_norm": rms_norm,
    "_thnn_fused_lstm_cell": cell(aten._thnn_fused_lstm_cell, 4),
    "_thnn_fused_gru_cell": cell(aten._thnn_fused_gru_cell, 3),
    "_cudnn_rnn": rnn,
    "_scaled_mm": scaled_product,
    "cudnn_affine_grid_generator": affine_grid,
    "cudnn_grid_sampler": grid_sampler,
    "slimgrad::apply_fused_mask": lambda device, training: (lambda x: F.dropout(x, 0.13 if training else 0.6), []),
}
DRAW_WITH_FLAG = [name for name in LAYERS if "attention" in name or name == "_cudnn_rnn"]


def test_each_differentiable_operator_that_the_cpu_lacks_is_listed_or_excused():
    folder = Path(torchgen.__file__).parent / "packaged"
    formulas = set(re.findall(r"^- name: ([\w.]+)\(", (folder / "autograd/derivatives.yaml").read_text(), re.M))
    functions = [name for name in torch._C._dispatch_get_all_op_names() if name.removeprefix("aten::") in formulas]
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    declarations = (folder / "ATen/native/native_functions.yaml").read_text().split("\n- func: ")
    for_cuda = {"aten::" + text.partition("(")[0] for text in declarations if re.search(r"\n +[\w, ]*\bCUDA\b", text)}
    only_cuda = {
        name.removeprefix("aten::").partition(".")[0]
        for name in for_cuda.intersection(functions)
        if not has_kernel(name, "CPU") and not has_kernel(name, "CompositeExplicitAutograd")
    }
    assert {"_fused_rms_norm", "cudnn_batch_norm"} <= only_cuda
    assert only_cuda - LISTED.keys() == set()
    assert {name for name, on in LISTED.items() if on == "accelerators"} == LAYERS.keys()


def run(device, name, flag, scope, wrap=lambda function: function):
    layer, state = LAYERS[name](device, flag)
    x = torch.randn(2, 4, 16, 16, device=device, requires_grad=True)
    with scope:
        loss = wrap(lambda x: layer(x.sin()).sin())(x).sum()
    between = torch.rand(4, device=device)
    loss.backward(retain_graph=True)
    loss.backward()
    return [loss, between, x.grad, *state]


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.parametrize("flag", [False, True])
class TestOperator:
    @pytest.fixture(autouse=True)
    def where_it_runs(self, device, name):
        if device.type == "cuda" and name.startswith("miopen") == (torch.version.hip is None):
            pytest.skip("of the other vendor's library")

    @pytest.mark.parametrize("mode", MODES)
    def test_in_a_scope(self, device, name, flag, mode):
        scope = assert_exact(lambda scope: run(device, name, flag, scope), mode, verify=True)
        rows = [row for row in scope.explain().splitlines() if row.startswith(name + " ")]
        if mode == "everything" and rows:
            expected = "kept" if flag and name in DRAW_WITH_FLAG else "recomputed"
            assert expected in max(rows, key=lambda row: "KiB" in row), scope.explain()
        assert mode != "everything" or rows or "attention" in name or name in ("_scaled_mm",), scope.explain()

    def test_in_a_checkpoint(self, device, name, flag):
        def program(wrap):
            return run(device, name, flag, torch.enable_grad(), wrap)

        if name == "_cudnn_rnn" and flag:
            with pytest.raises(RuntimeError, match="same mask twice"):
                program(slimgrad.checkpoint)
            return
        assert differences(outcome(program, lambda function: function), outcome(program, slimgrad.checkpoint)) == []


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.float64])
def test_fused_dropout_does_not_end_a_history(device, dtype):
    def program(scope):
        x = torch.randn(64, 256, device=device, dtype=dtype, requires_grad=True)
        with scope:
            h = x.sin()
            for _ in range(4):
                h = h + F.dropout(h.cos().t(), 0.1).t()
            loss = h.cos().float().sum()
            del h
        loss.backward()
        return [loss, x.grad]

    stats = assert_exact(program, "everything").stats()
    assert stats.recomputed_bytes >= 5 * 64 * 256 * dtype.itemsize
    assert stats.kept_bytes == 0


@pytest.mark.parametrize("wrap", [slimgrad.Scope("min"), slimgrad.Scope(), slimgrad.Scope("1KiB"), None])
def test_nothing_makes_cudnns_rnn_dropout_take_a_new_seed(device, testdev, wrap):
    x = torch.randn(8, 16, 8, 8, device=device, requires_grad=True)
    testdev.take_rnn_reseed()
    try:
        if wrap is None:
            slimgrad.checkpoint(lambda x: F.dropout2d(x.sin()).sin())(x).sum().backward()
        else:
            with wrap:
                F.dropout2d(x.sin()).sin().sum().backward()
    except slimgrad.BudgetError:
        pass
    assert not testdev.take_rnn_reseed()
    torch.manual_seed(0)
    assert testdev.take_rnn_reseed()


@pytest.mark.parametrize("threads_differ", [False, True])
@pytest.mark.parametrize("stays_on", [True, False])
def test_a_tuned_convolution_is_replayed_only_if_backwards_thread_agrees(device, testdev, threads_differ, stays_on):
    side = 20 + 2 * threads_differ + stays_on  # a shape that no thread has seen

    def program(scope):
        x, weight = (torch.randn(*sizes, device=device) for sizes in ((2, 4, side, side), (4, 4, 3, 3)))
        with scope:
            loss = F.conv2d(x.requires_grad_().sin(), weight).sin().sum()
        loss.backward()
        return [loss, x.grad]

    testdev.set_tuning_differs(threads_differ)
    try:
        torch.backends.cudnn.benchmark = True
        program(torch.enable_grad())
        torch.backends.cudnn.benchmark = stays_on
        explanation = assert_exact(program, "everything").explain()
    finally:
        torch.backends.cudnn.benchmark = False
        testdev.set_tuning_differs(False)
    (row,) = (row for row in explanation.splitlines() if row.startswith("convolution"))
    assert ("another algorithm" if threads_differ else "recomputed") in row


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("rows", "skipped"), [(256, 0), (203, 0), (203, 1)])
def test_cross_entropy_has_plains_bits_at_any_alignment_and_holds_the_logits_once(device, dtype, rows, skipped):
    classes = 1031 if device.type == "testdev" else 50257
    x, labels = torch.randn(rows, classes, device=device, dtype=dtype), torch.randint(classes, (rows,), device=device)
    labels[::7] = -100

    def program(scope):
        gain = torch.ones(classes, device=device, dtype=dtype, requires_grad=True)
        with scope:
            loss = F.cross_entropy((x + gain)[1:], labels[1:]) if skipped else F.cross_entropy(x + gain, labels)
        loss.backward()
        return [loss, gain.grad]

    scope = assert_exact(program, "free")
    assert peak_of(lambda: program(scope)) < (2.5 if skipped else 1.5) * x.nbytes


def test_a_convolution_of_zeros_proves_nothing_about_its_algorithm(device, testdev, monkeypatch):
    def program(scope):
        x, weight = torch.randn(2, 4, 29, 29, device=device), torch.randn(4, 4, 3, 3, device=device)
        with scope:
            loss = sum(F.conv2d(x.requires_grad_().sin(), gain * weight).sin().sum() for gain in (0, 1))
        loss.backward()
        return [loss, x.grad]

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    testdev.set_tuning_differs(True)
    try:
        assert_exact(program, "everything")
    finally:
        testdev.set_tuning_differs(False)


def test_cross_entropy_never_writes_over_logits_that_another_stream_was_given(device):
    gain, labels = torch.ones(64, 512, device=device, requires_grad=True), torch.arange(64, device=device)
    host, stream = torch.empty(64, 512).pin_memory(), torch.Stream(device)
    with slimgrad.Scope():
        logits = gain * 2
        loss = F.cross_entropy(logits, labels)
    stream.wait_stream(torch.accelerator.current_stream())
    with stream:
        host.copy_(logits.detach(), non_blocking=True)
    logits.record_stream(stream)
    del logits
    loss.backward()
    stream.synchronize()
    assert host.eq(2).all()
