"""Training with paged weights, gradients and state: plain's bits, within the limit as the kernel reports it."""

import copy
import ctypes
import functools
import mmap
import pickle
import warnings
import weakref

import pytest
import torch
from paging_support import MIB, digest, is_in, limit_with, loss_of, mlp, peak_bytes, train
from torch import nn, optim

import slimgrad

pytestmark = pytest.mark.filterwarnings("error:slimgrad")
before_the_first_forward = pytest.mark.skipif(
    torch.accelerator.is_available(), reason="the model might still move to the accelerator"
)


class Lion(optim.Optimizer):
    """One that the library has never heard of, written without `no_grad`."""

    def __init__(self, weights):
        super().__init__(weights, {})

    def step(self):
        weights = self.param_groups[0]["params"]
        for weight in weights:
            if not self.state[weight]:
                self.state[weight].update(fast=torch.zeros_like(weight), slow=weight.grad.clone())
        for weight in weights:
            fast, slow = self.state[weight].values()
            weight.data.sub_((fast.lerp_(weight.grad, 0.1) + slow.lerp_(weight.grad, 0.01)).sign(), alpha=1e-3)


OPTIMIZERS = {
    f"{kind.__name__} {form}": functools.partial(kind, **options, **({} if form == "loop" else {form: True}))
    for kind, options in [(optim.SGD, {"lr": 0.1, "momentum": 0.9}), (optim.Adam, {"amsgrad": True}), (optim.AdamW, {})]
    for form in ("loop", "foreach", "fused")
} | {"Adafactor": optim.Adafactor, "unknown": Lion}


def assert_as_plain(program, folder, make=mlp, room_mib=88):
    """`program(model)` returns more tensors to compare, or None. Returns the statistics of its last step."""

    def run(model):
        torch.manual_seed(1)
        return [*(program(model) or []), *model.state_dict().values()]

    expected = digest(run(make()))
    limit = limit_with(room_mib)
    model = slimgrad.slim(make(), limit=limit, offload=folder)
    tensors = run(model)
    assert peak_bytes() <= limit
    assert digest(tensors) == expected
    stats = slimgrad.scope_of(model).stats()
    assert stats.over_budget_bytes == 0
    return stats


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimisers(name, tmp_path):
    def program(model):
        optimizer = OPTIMIZERS[name](model.parameters())
        train(model, optimizer)
        return [value for state in optimizer.state.values() for value in state.values()]

    assert assert_as_plain(program, tmp_path).paged_bytes > 16 * MIB


def test_muon_beside_adamw(tmp_path):
    def program(model):
        muon = optim.Muon([weight for weight in model.parameters() if weight.dim() == 2], ns_steps=1)
        adamw = optim.AdamW([weight for weight in model.parameters() if weight.dim() == 1])
        for _ in range(2):
            loss_of(model).backward()
            muon.step()
            adamw.step()
            model.zero_grad()

    def narrow():
        torch.manual_seed(0)
        return nn.Sequential(*(nn.Linear(*sizes) for _ in range(12) for sizes in [(4096, 64), (64, 4096)]))

    assert assert_as_plain(program, tmp_path, narrow).paged_bytes > 0


@pytest.mark.parametrize("foreach", [False, True])
def test_accumulation_clipping_and_a_scheduler(foreach, tmp_path):
    def program(model):
        optimizer = optim.AdamW(model.parameters())
        schedule, norms = optim.lr_scheduler.LinearLR(optimizer), []
        for _ in range(2):
            for _ in range(2):
                loss_of(model).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.01, foreach=foreach))
            optimizer.step()
            schedule.step()
            optimizer.zero_grad(set_to_none=foreach)
        return norms

    assert assert_as_plain(program, tmp_path).paged_bytes > 0


@pytest.mark.parametrize("fused", [False, True])
def test_grad_scaler_skips_the_same_steps(fused, tmp_path):
    def program(model):
        optimizer = optim.AdamW(model.parameters(), fused=fused)
        scaler, scales = torch.amp.GradScaler("cpu"), []
        for factor in (1, float("inf"), 1):
            scaler.scale(factor * loss_of(model)).backward()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            scales.append(scaler.get_scale())
        assert scales[1] < scales[0]
        return [torch.tensor(scales)]

    assert assert_as_plain(program, tmp_path).paged_bytes > 0


def test_hooks_and_a_closure_see_one_step(tmp_path):
    def program(model):
        optimizer, calls = optim.AdamW(model.parameters()), []
        optimizer.register_step_post_hook(lambda *_: calls.append("step"))

        def closure():
            calls.append("closure")
            optimizer.zero_grad()
            loss_of(model).backward()

        for _ in range(2):
            optimizer.step(closure)
        assert calls == ["closure", "step"] * 2

    assert assert_as_plain(program, tmp_path).paged_bytes > 0


def test_tied_weights_evaluation_and_a_moving_average(tmp_path):
    def tied():
        model = mlp()
        model[-2].weight = model[0].weight
        return model

    def program(model):
        optimizer, losses = optim.AdamW(model.parameters()), []
        average = optim.swa_utils.get_ema_multi_avg_fn(0.5)
        for _ in range(2):
            train(model, optimizer, steps=1)
            with torch.inference_mode():
                losses.append(loss_of(model))
            average([model[2].weight, model[4].weight], [model[6].weight, model[8].weight], None)
        assert model[-2].weight is model[0].weight
        return losses

    assert assert_as_plain(program, tmp_path, tied).paged_bytes > 0


def test_a_first_backward_inside_the_scope_is_not_charged_for_paged_gradients(tmp_path):
    limit = limit_with()
    scope, model = slimgrad.Scope(limit=limit, offload=tmp_path), slimgrad.paged(tmp_path)(mlp)(depth=16)
    scope.manage(model)
    with scope:
        loss_of(model).backward()
    assert peak_bytes() <= limit
    assert scope.stats().peak_bytes < 16 * MIB


def test_activations_share_the_room(tmp_path):
    def deep():
        model = mlp(depth=1, width=256)
        return nn.Sequential(*model, *(copy.deepcopy(layer) for _ in range(47) for layer in (model[0], nn.GELU())))

    def program(model):
        optimizer = optim.AdamW(model.parameters())
        for _ in range(2):
            loss_of(model, rows=1024).backward()
            optimizer.step()
            optimizer.zero_grad()

    stats = assert_as_plain(program, tmp_path, deep)
    assert stats.paged_bytes > 0
    assert stats.recomputed_bytes + stats.offloaded_bytes > 32 * MIB


def test_only_as_much_is_paged_as_the_limit_requires(tmp_path):
    def program(model):
        train(model, optim.AdamW(model.parameters()))

    roomy, tight, tighter = (assert_as_plain(program, tmp_path, room_mib=room) for room in (1024, 160, 96))
    assert roomy.paged_bytes == roomy.paged_written_bytes == 0
    assert 0 < tight.paged_bytes < 48 * MIB < tighter.paged_bytes <= 128 * MIB
    assert 0 < tight.paged_written_bytes < tighter.paged_written_bytes


def test_frozen_weights_are_written_once(tmp_path):
    def adapted():
        with slimgrad.paged(tmp_path):
            model = mlp(depth=16).requires_grad_(False)
        model[0].bias.requires_grad_()
        return model

    stats = assert_as_plain(lambda model: train(model, optim.AdamW([model[0].bias])), tmp_path, adapted)
    assert stats.paged_bytes > 16 * MIB
    assert stats.paged_written_bytes == 0


@pytest.mark.parametrize("options", [{"budget": "min", "offload": True}, {"limit": True, "on_overflow": "warn"}])
def test_nothing_moves_without_both_a_limit_and_a_place(options, tmp_path):
    warnings.filterwarnings("ignore", "slimgrad")  # pytest restores the filters
    values = {"offload": tmp_path, "limit": limit_with()}
    model = slimgrad.slim(mlp(), **{name: values.get(name, value) for name, value in options.items()})
    train(model, optim.AdamW(model.parameters()))
    assert slimgrad.scope_of(model).stats().paged_bytes == 0
    assert not any(is_in(tmp_path, weight) for weight in model.parameters())


def test_a_model_that_is_over_the_limit_already_is_brought_under_it(tmp_path):
    limit = limit_with()
    model = mlp(depth=24)
    view = model[0].weight.detach().numpy()
    slimgrad.slim(model, limit=limit, offload=tmp_path)
    train(model, optim.SGD(model.parameters(), lr=0.1), steps=1)
    assert limit_with(0) <= limit
    assert is_in(tmp_path, model[0].weight)
    view[512] = 3  # the address is still the weight's
    assert torch.equal(model[0].weight[512], torch.full([1024], 3.0))


def test_a_bare_scope_pages_what_it_manages_and_keeps_nothing_alive(tmp_path):
    expected = mlp()
    train(expected, optim.AdamW(expected.parameters()))
    expected = digest(expected.parameters())
    other = mlp(depth=1)
    limit = limit_with()
    model, scope = mlp(), slimgrad.Scope(limit=limit, offload=tmp_path)
    optimizer = optim.AdamW(model.parameters())
    scope.manage(optimizer)
    with scope:
        train(model, optimizer)
    assert peak_bytes() <= limit
    assert digest(model.parameters()) == expected
    assert not is_in(tmp_path, other[0].weight)
    weight = weakref.ref(model[0].weight)
    del model, optimizer
    limit_with()
    assert weight() is None
    with pytest.raises(TypeError, match="modules and optimisers, not Tensor"):
        scope.manage(torch.ones(1))


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_is_paged_too(clone, tmp_path):
    limit = limit_with(144)
    model = clone(slimgrad.slim(mlp(), limit=limit, offload=("cpu", tmp_path)))
    limit_with()
    train(model, optim.AdamW(model.parameters()))
    stats = pickle.loads(pickle.dumps(slimgrad.scope_of(model).stats()))
    assert stats.paged_bytes > 0
    assert stats.paged_written_bytes > 0


@pytest.mark.alone  # for the thread that unmaps what saving touches
def test_saving_and_resuming(tmp_path):
    expected = mlp()
    train(expected, optim.AdamW(expected.parameters()), steps=2)
    expected = digest(expected.parameters())

    limit = limit_with(112)
    model = slimgrad.slim(mlp(), limit=limit, offload=tmp_path)
    optimizer = optim.AdamW(model.parameters())
    train(model, optimizer, steps=1)
    torch.save((model.state_dict(), optimizer.state_dict(), torch.get_rng_state()), tmp_path / "checkpoint.pt")
    del model, optimizer

    with slimgrad.paged(tmp_path):
        model = mlp()
        optimizer = optim.AdamW(model.parameters())
        weights, state, random_state = torch.load(tmp_path / "checkpoint.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    del weights, state
    torch.set_rng_state(random_state)
    train(slimgrad.slim(model, limit=limit, offload=tmp_path), optimizer, steps=1)
    assert peak_bytes() <= limit
    assert digest(model.parameters()) == expected


def test_an_optimiser_whose_temporaries_cannot_fit_is_refused_before_it_changes_anything(tmp_path):
    with slimgrad.paged(tmp_path):
        model = nn.Linear(4096, 3072)
        model.weight.grad = torch.ones_like(model.weight)
    slimgrad.slim(model.requires_grad_(False), limit=limit_with(), offload=tmp_path)
    before = digest([model.weight[::64], model.bias])
    model(torch.randn(1, 4096, requires_grad=True)).sum().backward()
    with pytest.raises(slimgrad.BudgetError, match="too small for AdamW"):
        optim.AdamW(model.parameters()).step()
    assert digest([model.weight[::64], model.bias]) == before


def two_calls(model):
    return loss_of(model) + loss_of(model)


def with_a_penalty(model):
    return loss_of(model) + 1e-4 * sum(weight.square().sum() for weight in model.parameters())


def under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        return loss_of(model, 1) + loss_of(model, 1) + loss_of(model, 1)


def assert_born_paged_as_plain(program, folder, make, room_mib=88):
    plain = make()
    program(plain)
    expected = digest(plain.parameters())
    del plain
    model, limit = slimgrad.paged(folder)(make)(), limit_with(room_mib)
    program(slimgrad.slim(model, limit=limit, offload=folder))
    assert peak_bytes() <= limit
    assert digest(model.parameters()) == expected


@pytest.mark.parametrize("loss", [two_calls, with_a_penalty, under_autocast])
def test_the_gradients_of_weights_that_are_used_again_wait_outside_memory(loss, tmp_path):
    def program(model):
        optimizer = optim.SGD(model.parameters(), 0.1)
        for keeps_gradients in (True, False):
            loss(model).backward()
            optimizer.step()
            optimizer.zero_grad(set_to_none=not keeps_gradients)

    assert_born_paged_as_plain(program, tmp_path, functools.partial(mlp, depth=24))


def test_gradients_that_autograd_grad_returns(tmp_path):
    def program(model):
        weights = list(model.parameters())
        for weight, gradient in zip(weights, torch.autograd.grad(loss_of(model), weights), strict=True):
            weight.detach().sub_(gradient)

    assert_born_paged_as_plain(program, tmp_path, functools.partial(mlp, depth=24))


def test_an_optimiser_for_each_weight_that_steps_in_backward(tmp_path):
    def program(model):
        def step(weight):
            optimizers[id(weight)].step()
            weight.grad = None

        optimizers = {id(weight): optim.AdamW([weight]) for weight in model.parameters()}
        handles = [weight.register_post_accumulate_grad_hook(step) for weight in model.parameters()]
        for _ in range(2):
            loss_of(model).backward()
        for handle in handles:
            handle.remove()

    assert_born_paged_as_plain(program, tmp_path, functools.partial(mlp, depth=12))


@before_the_first_forward
def test_state_that_a_constructor_makes(tmp_path):
    with torch._subclasses.FakeTensorMode():  # after which CUDA's guard claims to have a device
        pass
    assert_born_paged_as_plain(
        lambda model: train(model, optim.Adagrad(model.parameters())), tmp_path, functools.partial(mlp, depth=24)
    )


@before_the_first_forward
def test_a_constructors_state_goes_to_the_folder_of_its_own_model(tmp_path):
    folders = [tmp_path / name for name in ("first", "second")]
    models, limit = [mlp(2), slimgrad.paged(folders[1])(mlp)(24)], limit_with()
    slimgrad.slim(models[0], limit=limit + 1024 * MIB, offload=folders[0])
    slimgrad.slim(models[1], limit=limit, offload=folders[1])
    state = optim.Adagrad(models[1].parameters()).state[models[1][0].weight]["sum"]
    assert is_in(folders[1], state)
    assert peak_bytes() <= limit


def test_a_table_that_is_larger_than_the_room(tmp_path):
    def make():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(150_001, 256).requires_grad_(False), nn.Linear(256, 8))

    def program(model):
        optimizer = optim.SGD(model[1].parameters(), 0.1)
        for dtype in (torch.int64, torch.int32):
            model(torch.randint(150_001, (2, 1024), dtype=dtype)).square().mean().backward()
            optimizer.step()
        with pytest.raises(IndexError):
            model(torch.tensor([150_001]))

    assert_born_paged_as_plain(program, tmp_path, make)


@before_the_first_forward
def test_room_is_made_for_a_weight_that_linux_has_unmapped(tmp_path):
    with slimgrad.paged(tmp_path):
        large, others = nn.Linear(4096, 8192, bias=False), mlp(depth=24)
    limit = limit_with(200)
    model = slimgrad.slim(nn.ModuleList([large, others]), limit=limit, offload=tmp_path).requires_grad_(False)
    expected = large.weight.sum()
    pages = ctypes.c_void_p(large.weight.data_ptr()), ctypes.c_size_t(large.weight.nbytes)
    assert ctypes.CDLL(None).madvise(*pages, mmap.MADV_DONTNEED) == 0
    for weight in model[1].parameters():
        weight.sum()
    assert torch.equal(large.weight.sum(), expected)
    assert peak_bytes() <= limit


def test_a_step_that_raises_leaves_paged_alone(tmp_path):
    model = slimgrad.slim(mlp(), limit=limit_with(), offload=tmp_path / "scope")
    optimizer = optim.AdamW(model.parameters())
    with pytest.raises(ZeroDivisionError):
        optimizer.step(lambda: 1 / 0)
    assert is_in(tmp_path / "other", slimgrad.paged(tmp_path / "other")(torch.ones)(2**20))
