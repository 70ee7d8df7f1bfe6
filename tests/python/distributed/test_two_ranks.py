"""DDP and FSDP2 train to the same bits in less memory, on each of two ranks with batches of its own."""

import contextlib
import functools

import pytest
import torch
import torch.distributed as dist
from support import memory_of
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel
from training import Run, Tower, batch, documented, local, slimmed
from two_ranks import on_two_ranks

import slimgrad

STEPS = 3  # the first has no plan, and DDP rebuilds its buckets in the second
SWEEP = ("free", 0.8, 0.6, 0.45, "min", "everything")
GRADIENT_BYTES = sum(parameter.nbytes for parameter in Tower().parameters())  # what an earlier batch leaves


def one_batch(model, x, y):
    loss = model(x)
    loss.backward()
    return loss


def measure(run, model, step):
    results = []
    peak, left = memory_of(lambda: results.append(step()))
    gradients = [local(parameter.grad) for parameter in model.parameters()]
    run.note(*results, *gradients)
    # The profiler misses what gloo's threads free, and the buckets that DDP replaces. Only gradients really stay.
    run.peaks.append(peak - max(left - sum(each.nbytes for each in gradients if each is not None), 0))


def train(model, step):
    torch.manual_seed(1 + dist.get_rank())
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    run = Run()
    for _ in range(STEPS):
        optimizer.zero_grad()
        measure(run, model, functools.partial(step, model, batch(), batch()))
        optimizer.step()
    run.note(*model.state_dict().values(), torch.get_rng_state())
    return run


def assert_exact_and_smaller(build, step=one_batch, modes=("everything", 0.5), earlier_bytes=0):
    """`build(mode)` makes the model. A number among `modes` is a budget, as a share of plain's peak."""

    def run_in(mode):
        torch.manual_seed(0)
        model = build(mode)
        return train(model, step), model

    plain, _ = run_in("plain")
    for mode in modes:
        budget = None if isinstance(mode, str) else int(mode * max(plain.peaks))
        run, model = run_in(budget or mode)
        run.assert_same_as(plain, mode)
        if budget:
            run.assert_within([earlier_bytes + budget] * STEPS, mode)
            assert 0 < slimgrad.scope_of(model).stats(worst=True).peak_bytes <= budget, mode
        else:
            run.assert_within([(0.8 if mode == "free" else 0.5) * max(plain.peaks)] * STEPS, mode)


@on_two_ranks
def test_a_step_counts_what_gloos_threads_allocate():
    parts = list(torch.ones(2, 2**18))
    scope = slimgrad.Scope()

    def reduce():
        with scope:
            dist.group.WORLD.allreduce_coalesced(parts).wait()  # only gloo's thread makes a flat copy

    peak = memory_of(reduce)[0]
    assert scope.stats().peak_bytes == peak


# DDP


def ddp(mode, **options):
    return DistributedDataParallel(slimmed(Tower(), mode), **options)


@on_two_ranks
def test_ddp_around_a_slimmed_model():
    assert_exact_and_smaller(ddp, modes=SWEEP)


@on_two_ranks
def test_ddp_with_a_static_graph_and_gradients_in_its_buckets():
    assert_exact_and_smaller(
        functools.partial(ddp, static_graph=True, gradient_as_bucket_view=True), earlier_bytes=GRADIENT_BYTES
    )


@on_two_ranks
def test_slim_around_ddp():
    assert_exact_and_smaller(lambda mode: slimmed(DistributedDataParallel(Tower()), mode))


@on_two_ranks
def test_ddp_accumulates_under_no_sync():
    def accumulate(model, x, y):
        with model.no_sync():
            model(y).backward()
        return one_batch(model, x, y)

    assert_exact_and_smaller(ddp, accumulate, earlier_bytes=GRADIENT_BYTES)


@on_two_ranks
def test_ddp_finds_unused_parameters():
    def take_own_route(model, x, y):
        loss = model(x, route=[dist.get_rank(), 2, 3, 4])  # and nobody uses the last block
        loss.backward()
        return loss

    assert_exact_and_smaller(functools.partial(ddp, find_unused_parameters=True), take_own_route)


def with_repeated_block(model, x, y):
    loss = model(x, route=[0, 1, 2, 0, 3, 4, 5, 3])
    loss.backward()
    return loss


@on_two_ranks
def test_ddp_marks_a_repeated_block_ready_once():
    assert_exact_and_smaller(ddp, with_repeated_block)


# FSDP2


def sharded(model, **options):
    for block in model.blocks:
        fully_shard(block, **options)
    return fully_shard(model, **options)


def fsdp(mode, **options):
    return slimmed(sharded(Tower(), **options), mode)


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("slim_first", [True, False])
@on_two_ranks
def test_fsdp(slim_first, reshard):
    def build(mode):
        if slim_first:
            return sharded(slimmed(Tower(), mode), reshard_after_forward=reshard)
        return fsdp(mode, reshard_after_forward=reshard)

    assert_exact_and_smaller(build, modes=(0.5,) if slim_first else SWEEP)


@on_two_ranks
def test_fsdp_in_mixed_precision():
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)

    def build(mode):
        model = Tower()
        del model.stem[1]  # FSDP doesn't cast a batch norm's buffers
        return slimmed(sharded(model, mp_policy=policy), mode)

    assert_exact_and_smaller(build)


@on_two_ranks
def test_fsdp_accumulates_without_sync():
    def accumulate(model, x, y):
        model.set_requires_gradient_sync(False)
        model(y).backward()
        model.set_requires_gradient_sync(True)
        return one_batch(model, x, y)

    assert_exact_and_smaller(fsdp, accumulate, earlier_bytes=GRADIENT_BYTES)


def with_two_forwards(model, x, y):
    loss = model(x) * model(y)
    loss.backward()
    return loss


def with_two_backwards(model, x, y):
    loss = model(x)
    loss.backward(retain_graph=True)
    loss.backward()
    return loss


@pytest.mark.parametrize("reshard", [True, False])
@pytest.mark.parametrize("step", ["with_repeated_block", "with_two_forwards", "with_two_backwards"])
@on_two_ranks
def test_no_replay_reaches_into_a_block_whose_weights_are_freed(step, reshard):
    # In each of these, backward frees a block's weights while later blocks still have tensors to recompute.
    assert_exact_and_smaller(functools.partial(fsdp, reshard_after_forward=reshard), globals()[step])


# One rank's budget is too small

BUDGET = 4 * 2**20
TOO_MANY_ROWS = 2048


def ddp_and_its_call(where, **options):
    """The budget is either the module's or that of a scope around the wrapper."""
    torch.manual_seed(0)
    model = ddp(BUDGET if where == "slim" else "plain", **options)
    scope = slimgrad.Scope(BUDGET) if where == "scope" else contextlib.nullcontext()

    def call(rows):
        with scope:
            return model(batch(rows))

    return model, call


@pytest.mark.parametrize("unused", [False, True])
@pytest.mark.parametrize("steps_before", [0, 1])
@pytest.mark.parametrize("where", ["slim", "scope"])
@on_two_ranks
def test_all_ranks_raise_if_one_skips_a_batch_alone(where, steps_before, unused):
    _, call = ddp_and_its_call(where, find_unused_parameters=unused)
    for _ in range(steps_before):
        call(64).backward()
    if dist.get_rank() == 1:
        with pytest.raises(slimgrad.BudgetError):
            call(TOO_MANY_ROWS)
    with pytest.raises(RuntimeError, match="1 of 2 ranks went on after a BudgetError"):
        call(64).backward()
    dist.barrier()  # nobody is left waiting


@on_two_ranks
def test_all_ranks_raise_if_one_skips_a_batch_under_no_sync():
    model, call = ddp_and_its_call("slim")
    with model.no_sync(), contextlib.suppress(slimgrad.BudgetError):
        call(TOO_MANY_ROWS if dist.get_rank() == 1 else 64).backward()
    with pytest.raises(RuntimeError, match="1 of 2 ranks went on after a BudgetError"):
        call(64).backward()


@pytest.mark.parametrize("where", ["slim", "scope"])
@on_two_ranks
def test_ranks_that_are_all_refused_go_on_together(where):
    def gradients(where):
        model, call = ddp_and_its_call(where)
        model.eval()
        for step in range(3):
            if where != "plain":
                with pytest.raises(slimgrad.BudgetError):
                    call(TOO_MANY_ROWS)
            torch.manual_seed(2 * step + dist.get_rank())
            call(64).backward()
        return Run([parameter.grad for parameter in model.parameters()])

    gradients(where).assert_same_as(gradients("plain"), where)


@on_two_ranks
def test_a_step_that_fits_adds_no_collective():
    def collectives(where):
        _, call = ddp_and_its_call(where)
        before = dist.group.WORLD._get_sequence_number_for_group()
        for _ in range(STEPS):
            call(64).backward()
        return dist.group.WORLD._get_sequence_number_for_group() - before

    assert collectives("slim") == collectives("scope") == collectives("plain")


@pytest.mark.parametrize(("snippet", "strategy"), [("distributed_1", "ddp"), ("distributed_2", "fsdp")])
@on_two_ranks
def test_documented_setups(snippet, strategy):
    torch.manual_seed(0)
    model = documented(snippet, "distribute")(Tower())
    run = train(model, one_batch)
    torch.manual_seed(0)
    run.assert_same_as(train(globals()[strategy]("plain"), one_batch), strategy)
    assert slimgrad.scope_of(model).stats().plain_saved_bytes > 0


@pytest.mark.parametrize("strategy", ["ddp", "fsdp"])
@on_two_ranks
def test_documented_recipe_keeps_the_ranks_together(strategy):
    loss_if_all_fit = documented("distributed_3", "loss_if_all_fit")

    def run_with(loss_of):
        def step(model, x, y):
            assert loss_of(model, batch(TOO_MANY_ROWS) if dist.get_rank() == 1 else y, fits=False) is None
            loss = loss_of(model, x, fits=True)
            loss.backward()
            return loss

        torch.manual_seed(0)
        return train(globals()[strategy]("plain"), step)

    def plain_loss(model, x, fits):
        is_undone = not fits and dist.get_rank() == 1
        with torch.random.fork_rng(enabled=is_undone):
            buffers = [buffer.clone() for buffer in model.buffers()]
            loss = model(x)
        for buffer, before in zip(model.buffers(), buffers, strict=True) if is_undone else ():
            buffer.copy_(before)
        return loss if fits else None

    scope = slimgrad.Scope(BUDGET)
    run = run_with(lambda model, x, fits: loss_if_all_fit(scope, model, x))
    run.assert_same_as(run_with(plain_loss), strategy)
    assert scope.stats().peak_bytes <= BUDGET < scope.stats().plain_saved_bytes
