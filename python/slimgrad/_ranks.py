"""Keeps the ranks of `DistributedDataParallel` from averaging different batches after a `BudgetError` on some of them.

A step in which nothing is refused adds no collective, only one look at the process group's store after backward.
A rank that was refused acts at its next forward:
- If the program has run a collective since, the ranks have met, and what follows is the program's decision.
- Otherwise it counts itself in the store. If the others are waiting for the refused batch's gradients, it sends zeros,
  as in `DistributedDataParallel.join`. Then every rank reads the count, and raises unless it is all of them or none.
"""

import dataclasses
import weakref
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parallel.distributed import _find_tensors

from ._compiling import runs_eagerly
from ._native import _C


@dataclasses.dataclass
class _Forward:
    """One forward of a wrapper on this rank."""

    group: Any
    key: str  # in the store, and the same on every rank
    awaits_gradients: bool  # whether the other ranks will wait for this one in its backward
    has_unreported_refusal: bool  # of this forward or an earlier one, whose gradients nobody waited for
    collectives_at_refusal: int | None = None

    def refuse(self) -> None:
        self.collectives_at_refusal = _collectives_among(self.group)

    def report_refusal(self) -> None:
        self.group.get_group_store().add(self.key, 1)

    def check_that_ranks_agree(self) -> None:
        store, ranks = self.group.get_group_store(), self.group.size()
        if store.check([self.key]) and (refused := store.add(self.key, 0) % ranks):
            raise RuntimeError(
                f"slimgrad: {refused} of {ranks} ranks went on after a BudgetError that the others didn't get, so "
                "DistributedDataParallel would average the gradients of different steps. Don't use these gradients. "
                'Let the error end the job, use budget="min", or have the ranks agree with an all_reduce before '
                "backward, and skip the batch together."
            )


_last_forwards: "weakref.WeakKeyDictionary[DistributedDataParallel, _Forward]" = weakref.WeakKeyDictionary()
_wrappers_seen: "weakref.WeakSet[DistributedDataParallel]" = weakref.WeakSet()


def _collectives_among(group: Any) -> int:
    """How many collectives this rank has begun in the groups that hold all of `group`'s ranks."""
    groups = dist.distributed_c10d._world.pg_group_ranks
    members = groups.get(group, {}).keys()
    return sum(_collectives_in(each) for each, ranks in groups.items() if members <= ranks.keys())


def _collectives_in(group: Any) -> int:
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:  # this backend doesn't count them
        return 0


def note_scope(entered: "_C.scope.Entered") -> None:
    """Call it when a scope has been entered, which may be inside a wrapper's forward."""
    wrapper = DistributedDataParallel._active_ddp_module
    if wrapper is not None and wrapper in _last_forwards:
        _wrappers_seen.add(wrapper)
        forward = _last_forwards[wrapper]

        def refuse() -> None:
            forward.refuse()
            wrapper.require_forward_param_sync = forward.awaits_gradients  # as the end of its forward would have

        entered.on_refusal[id(wrapper)] = refuse


@runs_eagerly
def before_forward(wrapper: DistributedDataParallel) -> None:
    group, last = wrapper.process_group, _last_forwards.pop(wrapper, None)
    has_unreported_refusal = last is not None and last.has_unreported_refusal
    if last is not None and last.collectives_at_refusal is not None:
        if last.collectives_at_refusal != _collectives_among(group):
            has_unreported_refusal = False
        elif last.awaits_gradients:
            has_unreported_refusal = False
            last.report_refusal()
            _send_zero_gradients(wrapper)
            last.check_that_ranks_agree()
        else:
            has_unreported_refusal = True
    synchronizes = torch.is_grad_enabled() and wrapper.require_backward_grad_sync
    forward = _Forward(group, f"slimgrad/refused/{_collectives_in(group)}", synchronizes, has_unreported_refusal)
    _last_forwards[wrapper] = forward
    for entered in _C.scope.entered_on_this_thread()[:1]:
        _wrappers_seen.add(wrapper)
        entered.on_refusal[id(wrapper)] = forward.refuse


def _send_zero_gradients(wrapper: DistributedDataParallel) -> None:
    wrapper._match_all_reduce_for_bwd_pass()
    if wrapper.find_unused_parameters:
        wrapper._match_unused_params_allreduce()
    if wrapper.device_type != "cpu":
        torch.accelerator.synchronize()


@runs_eagerly
def after_forward(wrapper: DistributedDataParallel, output: object) -> None:
    forward = _last_forwards.get(wrapper)
    if forward is None or not forward.awaits_gradients or wrapper not in _wrappers_seen:
        return
    queue = torch.autograd.Variable._execution_engine.queue_callback

    def at_start_of_backward() -> None:
        if forward.awaits_gradients:
            forward.awaits_gradients = False
            if forward.has_unreported_refusal:
                forward.has_unreported_refusal = False
                forward.report_refusal()
            queue(lambda: queue(forward.check_that_ranks_agree))  # twice, to come after DDP's own wait

    for tensor in _find_tensors(output):
        if tensor.grad_fn is not None:
            # A hook of autograd's would ask for the gradient, and so make tiled logits' gradient whole.
            _C.custom_functions.before_backward_of(tensor, at_start_of_backward)
