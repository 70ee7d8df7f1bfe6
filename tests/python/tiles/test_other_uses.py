"""Whatever else a program does with a tensor that was never whole gives plain's values, or a clear error."""

import copy
import io
import pickle

import pytest
import torch
import torch.nn.functional as F
from tiled_programs import BUDGET, CLASSES, Layers
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import slimgrad

pytestmark = pytest.mark.filterwarnings("ignore:slimgrad")


def with_loss(m):
    logits = m.logits()
    return logits, m.loss(logits * 2)


def both_ways(run, budget=BUDGET):
    """`run` gets a model, plain and then slimmed. What it returns, and the gradients, must agree."""
    plain, tiled = Layers(), slimgrad.slim(Layers(), budget, exact=False, on_overflow="warn")
    expected, found = run(plain), run(tiled)
    assert_close(found, expected, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert_close(*([weight.grad for weight in m.parameters()] for m in (tiled, plain)), rtol=1e-4, atol=1e-5)
    return slimgrad.scope_of(tiled).stats()


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


class ByPointer(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return torch.from_numpy(x.detach().numpy() ** 2).sum(-1)

    @staticmethod
    def backward(ctx, gradient):
        return 2 * ctx.saved_tensors[0] * gradient[..., None]


class Reversed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


def written_through_a_view(x):
    y = x * 1
    before = y[:, 1:]
    y[0, :, ::2] *= 3
    return before


def written_under_a_view(x):
    y = x * 1
    before, earlier = y[:, 1:], y.sin().detach()
    y.mul_(3)
    return before.logsumexp(-1), earlier.sum(-1)


READS = {
    "itself": lambda x: x,
    "accuracy": lambda x: x[..., :-1, :].contiguous().argmax(-1),
    "maximum": lambda x: x.max(-1).values,
    "last_token": lambda x: x[:, -1].sort().values,
    "item": lambda x: x[1, 2, 3].item(),
    "list": lambda x: x[0, 0].tolist(),
    "numpy": lambda x: torch.from_numpy(x.detach().numpy()),
    "dlpack": lambda x: torch.from_dlpack(x.detach()),
    "data": lambda x: x.data,
    "pickle": lambda x: pickle.loads(pickle.dumps(x.detach())),
    "save": saved_and_loaded,
    "deep_copy": lambda x: copy.deepcopy(x.detach()),
    "text": lambda x: len(str(x.detach()).split()),
    "layout": lambda x: (x.mT.stride(), x[1:, 2].storage_offset(), x.untyped_storage().nbytes()),
    "over_the_batch": lambda x: x.softmax(-1).mean((0, 1)),
    "overlapping": lambda x: x.unfold(1, 3, 1).sum(-1),
    "like": lambda x: torch.ones_like(x.mT).stride(),
    "subclass": lambda x: x.as_subclass(type("Tagged", (torch.Tensor,), {})).sum(-1).as_subclass(torch.Tensor),
    "transform": lambda x: torch.vmap(torch.mean)(x),
    "kept": slimgrad.keep,
    "custom_function": ByPointer.apply,
    "custom_history": lambda x: Reversed.apply(x).logsumexp(-1),
    "checkpoint": lambda x: checkpoint(lambda x: x.tanh().sum(-1), x, use_reentrant=False),
    "new_leaf": lambda x: x.detach().requires_grad_().sum(-1),
    "written_through_a_view": written_through_a_view,
    "written_under_a_view": written_under_a_view,
}


@pytest.mark.parametrize("when", ["in the scope", "after the scope", "after backward"])
@pytest.mark.parametrize("name", READS)
def test_reading_the_logits(name, when):
    def program(m):
        logits, loss = with_loss(m)
        return logits, loss, READS[name](logits) if when == "in the scope" else None

    def run(model):
        logits, loss, read = model(program)
        if when == "after the scope":
            read = READS[name](logits)
        first = read[0] if isinstance(read, tuple) else read
        is_trained = isinstance(first, torch.Tensor) and first.requires_grad
        (loss + (first.square().mean() if is_trained else 0)).backward()
        return READS[name](logits) if when == "after backward" else read

    both_ways(run)


def test_what_trainers_log_makes_nothing_whole():
    def run(model):
        logits, loss = model(with_loss)
        with torch.no_grad():
            log_probs = logits.log_softmax(-1)
            logged = READS["accuracy"](logits), -(log_probs.exp() * log_probs).sum(-1), READS["last_token"](logits)
        loss.backward()
        return logged

    assert both_ways(run).peak_bytes <= BUDGET


@pytest.mark.parametrize("when", ["before the loss", "after the loss"])
@pytest.mark.parametrize("view", [lambda x: x, lambda x: x[:, 1:].mT], ids=["base", "view"])
def test_hooks_fire_once_and_may_change_the_gradient(view, when):
    def run(model):
        seen = []

        def watch(tensor):
            tensor.register_hook(lambda gradient: seen.append(gradient.clone()) or 3 * gradient)
            tensor.retain_grad()

        def program(m):
            logits = view(m.logits() + 1)
            if when == "before the loss":
                watch(logits)
            return logits, logits.flatten(1).tanh().mean() + logits.logsumexp(-1).mean()

        logits, loss = model(program)
        if when == "after the loss":
            watch(logits)
        loss.backward()
        return seen, logits.grad

    both_ways(run)


def test_the_gradient_of_the_logits_and_from_them():
    def run(model):
        logits, loss = model(with_loss)
        (gradient,) = torch.autograd.grad(loss, logits, retain_graph=True)
        logits.backward(gradient, retain_graph=True)
        loss.backward()
        return gradient

    both_ways(run)


@pytest.mark.parametrize("by_logits", [False, True])
def test_second_derivatives(by_logits):
    def run(model):
        logits, loss = model(with_loss)
        (gradient,) = torch.autograd.grad(loss, logits if by_logits else model.mix.weight, create_graph=True)
        (loss + 100 * gradient.square().sum()).backward()
        return gradient

    both_ways(run)


def test_a_second_backward_needs_a_retained_graph():
    model = slimgrad.slim(Layers(), BUDGET, exact=False)
    _, loss = model(with_loss)
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_every_label_ignored_gives_nan_and_zero_gradients():
    def run(model):
        model.labels.fill_(-100)
        _, loss = model(with_loss)
        loss.backward()
        return loss

    assert both_ways(run).tiled_bytes > 0


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_runs_in_tiles_too(mode):
    def run(model):
        with mode():
            logits, loss = model(with_loss)
            predictions = logits[:, :-1].argmax(-1)
        return loss, predictions, logits

    both_ways(run)
    model = slimgrad.slim(Layers(), BUDGET, exact=False)
    with mode():
        model(with_loss)
    assert slimgrad.scope_of(model).stats().tiled_bytes > BUDGET


def test_an_input_that_is_written_later_is_read_as_it_was():
    def program(m):
        hidden = m.hidden().detach()
        logits = m.head(hidden)
        hidden.numpy()[...] = 0
        return logits

    both_ways(lambda model: model(program).detach().logsumexp(-1))


@pytest.mark.parametrize("write", [lambda x: x.add_(1), lambda x: x.data.add_(1)], ids=["seen", "unseen"])
def test_an_input_that_is_written_before_backward_is_an_error(write):
    model, offsets = slimgrad.slim(Layers(), BUDGET, exact=False), torch.zeros(CLASSES)
    rows = model(lambda m: (m.logits() + offsets).logsumexp(-1))
    write(offsets[:9])
    with pytest.raises(RuntimeError, match=r"inplace operation|changed since forward"):
        rows.sum().backward()


@pytest.mark.parametrize("options", [{"foreach": False}, {"foreach": True}, {"fused": True}], ids=str)
def test_after_the_optimisers_step_the_logits_are_right_or_an_error(options):
    def run(model):
        logits, loss = model(with_loss)
        loss.backward()
        torch.optim.AdamW(model.parameters(), lr=1, **options).step()
        return logits

    both_ways(run)  # this weight is small enough to copy
    logits = run(slimgrad.slim(Layers(), BUDGET // 8, exact=False, on_overflow="warn"))
    for read in (torch.Tensor.sum, torch.Tensor.tolist):
        with pytest.raises(RuntimeError, match="optimiser's step"):
            read(logits)


def test_a_profiler_makes_nothing_whole():
    model = slimgrad.slim(Layers(), BUDGET, exact=False)
    with torch.profiler.profile(record_shapes=True):
        model(with_loss)[1].backward()
    assert slimgrad.scope_of(model).stats().peak_bytes <= BUDGET


def test_bad_calls_raise_pytorchs_errors():
    logits, _ = slimgrad.slim(Layers(), BUDGET, exact=False)(with_loss)
    with pytest.raises(RuntimeError, match="invalid for input of size"):
        logits.view(7, -1, 5)
    with pytest.raises(RuntimeError, match="must match the size"):
        logits + torch.ones(5)
    with pytest.raises(IndexError, match="out of bounds"):
        F.cross_entropy(logits.flatten(0, 1), torch.full([logits.numel() // CLASSES], CLASSES))


def test_exact_is_the_default_and_wins_over_an_inner_scope():
    model, outer = slimgrad.slim(Layers(), "min", exact=False), slimgrad.Scope("min")
    with outer:
        model(with_loss)[1].backward()
    assert outer.stats().tiled_bytes == 0
    assert repr(slimgrad.scope_of(pickle.loads(pickle.dumps(model)))) == "Scope(budget='min', exact=False)"
    with pytest.raises((TypeError, ValueError), match="exact"):
        slimgrad.Scope(exact="no")
