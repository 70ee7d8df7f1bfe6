"""Steps whose peak is one operator's backward, so that nothing hides a wrong estimate of it."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from support import peak_of
from torch import nn

import slimgrad

ROWS, COLUMNS = 256, 1024
RANDOM = torch.Generator().manual_seed(0)
PICKS = torch.randint(COLUMNS, (ROWS, 4), generator=RANDOM)
LABELS = PICKS[:, 0].contiguous()
MASK = torch.rand(ROWS, COLUMNS, generator=RANDOM) < 0.5
KERNELS = {dtype: nn.Parameter(torch.ones(64, 1, 5, 5, dtype=dtype)) for dtype in (torch.float32, torch.bfloat16)}


def image(h):
    return h.view(2, 64, 32, 64)


def frozen(h, *sizes):
    return h.detach().new_full(sizes, 0.01)


OPERATORS = {
    # In 16 bits, the CPU scatters in float32.
    "gather": lambda h: h.gather(1, PICKS),
    "index_select": lambda h: h.index_select(1, LABELS),
    "scatter": lambda h: h.scatter(1, PICKS, h[:, :4]),
    "sort": lambda h: h.sort().values,
    "top_k": lambda h: h.topk(4).values,
    "median": lambda h: h.median(1).values,
    "max_of_rows": lambda h: h.max(1).values,
    "repeat": lambda h: h.repeat(2, 2),
    "narrow_product": lambda h: h @ frozen(h, COLUMNS, 16),
    # Their temporaries depend on the overload or on the arguments.
    "max": lambda h: h.max(),
    "one_of_a_split": lambda h: h.split(64)[1],
    "lerp": lambda h: h.lerp(h.detach(), h),
    "prelu": lambda h: F.prelu(h, h[0, :1]),
    "index_put": lambda h: h.index_put((LABELS % ROWS,), h),
    "accumulating_index_put": lambda h: h.index_put((LABELS % ROWS,), h, accumulate=True),
    "group_norm": lambda h: F.group_norm(image(h), 4),
    "relu": torch.relu,
    "masked_fill": lambda h: h.masked_fill(MASK, 0),
    "convolution": lambda h: F.conv2d(image(h), frozen(h, 64, 64, 3, 3)),
    "permuted_norm": lambda h: F.layer_norm(h.view(8, 256, 128).mT, (256,)),
    "cross_entropy": lambda h: F.cross_entropy(h, LABELS),
    "trained_convolution": lambda h: F.conv2d(image(h), KERNELS[h.dtype], groups=64),
    # Its input has been freed by the time that its two gradients are summed.
    "square_product": lambda h: h.view(4, 64, COLUMNS) @ h.view(4, COLUMNS, 64),
    # They need only the shape of what the operator before them has saved.
    "log_probabilities": lambda h: h.log_softmax(1).gather(1, PICKS),
    "classes_in_the_middle": lambda h: F.cross_entropy(h.view(2, -1, COLUMNS).mT, LABELS.view(2, -1)),
    "frozen_convolution": lambda h: F.conv2d(image(h).tanh(), frozen(h, 8, 64, 1, 1)),
    "padding": lambda h: F.pad(h.tanh(), (1, 1), "reflect"),
    # Views are never probed.
    "overlapping_windows": lambda h: h.as_strided((ROWS - 1, 2 * COLUMNS), (COLUMNS, 1)),
    "frames": lambda h: h.view(-1).unfold(0, 4, 2),
}


def peak_with(scope, operator, dtype, holds_input=False):
    row = torch.linspace(-1, 1, COLUMNS, dtype=dtype).requires_grad_()
    KERNELS[dtype].grad = None

    def step():
        with scope:
            held = [row.expand(ROWS, COLUMNS) + 1]
            loss = (operator(held[0] if holds_input else held.pop()) * 2).sum()
        loss.backward()

    return peak_of(step)


def plains_peak(*arguments):
    return min(peak_with(contextlib.nullcontext(), *arguments) for _ in range(2))  # a first call may fill caches


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPERATORS)
def test_a_first_step_is_within_its_budget_or_refused_and_plains_peak_is_enough(name, dtype, one_thread):
    plain = plains_peak(OPERATORS[name], dtype)
    for budget in (None, "min"):
        assert peak_with(slimgrad.Scope(budget), OPERATORS[name], dtype) <= plain
    assert peak_with(slimgrad.Scope(int(1.001 * plain)), OPERATORS[name], dtype) <= 1.001 * plain
    for budget in (int(share * plain) for share in (0.5, 0.6, 0.7, 0.8, 0.87, 0.97)):
        with contextlib.suppress(slimgrad.BudgetError):
            assert peak_with(slimgrad.Scope(budget), OPERATORS[name], dtype) <= budget
    assert torch.backends.mkldnn.enabled  # `bmm` turns it off if it catches an error from an allocation


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", OPERATORS)
def test_the_advised_budget_works(name, dtype, one_thread):
    with pytest.raises(slimgrad.BudgetError) as refusal:
        peak_with(slimgrad.Scope("64KiB"), OPERATORS[name], dtype)
    needed = refusal.value.needed_bytes
    assert (
        peak_with(slimgrad.Scope(needed), OPERATORS[name], dtype)
        <= needed
        <= 1.001 * plains_peak(OPERATORS[name], dtype)
    )


@pytest.mark.parametrize("name", ["gather", "convolution"])
def test_a_tensor_that_the_program_holds_needs_no_stand_in(name, one_thread):
    arguments = OPERATORS[name], torch.float32, True
    plain = plains_peak(*arguments)
    for budget in (None, "min", int(1.02 * plain)):
        assert peak_with(slimgrad.Scope(budget), *arguments) <= 1.02 * plain


def test_logits_that_leave_the_scope_beside_the_loss_are_counted_once(one_thread):
    row = torch.linspace(-1, 1, COLUMNS).requires_grad_()
    budget = int(1.5 * ROWS * COLUMNS * row.element_size())

    def forward():
        with slimgrad.Scope(budget):
            logits = row.repeat(ROWS, 1)
            return F.cross_entropy(logits, LABELS), logits

    assert peak_of(lambda: forward()[0].backward()) <= budget
