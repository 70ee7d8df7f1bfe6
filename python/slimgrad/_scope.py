"""A memory budget around any code."""

import contextlib
import functools
import inspect
import itertools
import numbers
import re
import warnings
import weakref
from collections.abc import Iterable, Iterator
from typing import Any, Literal, TypeVar

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from . import _ranks
from ._checks import check_flags
from ._compiling import runs_eagerly, scopes_by_key
from ._native import _C
from ._optimizers import bytes_of_next_step, most_bytes_of_next_step, tensors_of
from ._paging import Managed, open_steps
from ._places import Place, to_places

Size = int | str | None
OffloadTarget = Place | None
OnOverflow = Literal["raise", "warn"]
ScopeStats = _C.scope.ScopeStats
_TensorT = TypeVar("_TensorT", bound=torch.Tensor)
_serial_numbers = itertools.count()


class BudgetError(torch.OutOfMemoryError):
    """Raised in forward for a budget or a limit that can't be met. `needed_bytes` is a budget that works."""

    def __init__(self, message: str, needed_bytes: int = 0) -> None:
        super().__init__(message)  # one argument, which is what Accelerate's batch-size finder expects
        # A DataLoader, DataParallel and RPC rebuild an error from its text alone.
        in_text = re.findall(r"\(needed_bytes=(\d+)\)", str(message))
        self.needed_bytes = needed_bytes or (int(in_text[-1]) if in_text else 0)


def _to_bytes(argument: str, size: object, word: str, word_bytes: int) -> int | None:
    if size is None:
        return None
    if isinstance(size, str) and size.strip().lower() == word:
        return word_bytes
    # 2e9 and 1.5 * 2**30 are whole numbers; 1.0 is more likely meant as a share.
    is_whole = isinstance(size, numbers.Integral) or (isinstance(size, float) and size.is_integer() and size >= 1024)
    if isinstance(size, str) or (is_whole and not isinstance(size, bool)):
        with contextlib.suppress(ValueError):
            count = _C.scope.parse_bytes(size if isinstance(size, str) else str(int(size)))  # type: ignore[call-overload]
            if count > 0:  # or it stands for the other argument's word
                return count
    raise ValueError(
        f"slimgrad: {argument}={size!r} is not a size. Give a positive whole number of bytes, a string such as "
        f'"2GiB", "1.5 GB", "512m" or "2g" (GB is 10^9; GiB and a bare G are 2^30), "{word}", or None.'
    )


def _to_places(offload: object) -> tuple[bytes | None, bytes | None]:
    places = (None, None) if offload is None else to_places(offload)
    if places is None:
        raise ValueError(
            f'slimgrad: offload={offload!r} is no place to offload to. Give "cpu", None, a folder such as "./offload", '
            'or ("cpu", folder).'
        )
    return places


def _to_place(offload: object) -> bytes | None:
    return _to_places(offload)[0]


def _load_scope(
    budget: Size,
    limit: Size,
    offload: OffloadTarget,
    verify: bool,
    on_overflow: OnOverflow = "raise",
    exact: bool = True,
) -> "Scope":
    """Pickles refer to this by name. A model must open on a machine that lacks its folder."""
    try:
        return Scope(budget, limit, offload, verify, on_overflow, exact)
    except ValueError as error:
        warnings.warn(f"{error} This copy of the scope won't offload.", stacklevel=1)
        return Scope(budget, limit, None, verify, on_overflow, exact)


_limited_scopes: "weakref.WeakSet[Scope]" = weakref.WeakSet()


def _scope_that_pages(weights: list[torch.Tensor]) -> "Scope | None":
    return next((scope for scope in list(_limited_scopes) if _C.paging.pages_any(scope._native, weights)), None)


@runs_eagerly
def _before_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if torch.compiler.is_compiling() or not _limited_scopes:
        return
    scopes, tensors = list(_limited_scopes), tensors_of(optimizer)
    pager = _scope_that_pages(tensors)
    if pager is not None:
        pager._managed.add(optimizer)
        coming = list(most_bytes_of_next_step(optimizer).items())
        step = _C.paging.begin_optimizer(pager._native, tensors, coming)
    for device, size in bytes_of_next_step(optimizer, is_paged=pager is not None).items():
        for scope in scopes:
            scope._native.check_room_for_optimizer(device, size, type(optimizer).__name__)
    if pager is not None:
        open_steps[optimizer] = step


@runs_eagerly
def _after_step(optimizer: torch.optim.Optimizer, *_: object) -> None:
    if not torch.compiler.is_compiling() and open_steps:
        open_steps.pop(optimizer, None)


@contextlib.contextmanager
def paging_results_with(weights: Iterable[object]) -> Iterator[None]:
    """What is made meanwhile is paged if `weights` are."""
    tensors = [weight for weight in weights if isinstance(weight, torch.Tensor)] if _limited_scopes else []
    scope = _scope_that_pages(tensors)
    with contextlib.closing(_C.paging.ResultsManaged(scope._native)) if scope else contextlib.nullcontext():
        yield


def page_new_state(optimizer: torch.optim.Optimizer) -> None:
    """What is made from now on is paged if its weights are, until it is taken out of `open_steps`."""
    if _limited_scopes and (scope := _scope_that_pages(tensors_of(optimizer))):
        open_steps[optimizer] = _C.paging.ResultsManaged(scope._native)


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)


class Scope(_C.Block):
    """Keeps each step within a budget by dropping, packing, recomputing or offloading what `with scope:` saves.

    It learns from one step for the next, so keep it for the whole run. Backward may run inside the block or after it.

    Args:
        budget: The most tensor bytes that forward and its backward may hold at once, above what was live when the step
            began: an int, a string such as "2GiB", "min" for the least that is possible without thrashing, or None
            for only the savings that cost next to nothing.
        limit: Instead of a budget, the most that the process may hold on the device in all (on the CPU, resident
            memory), or "auto" for what the device or the container has.
        offload: "cpu" (from an accelerator to host memory) or a folder: where a saved tensor may wait, used under
            a budget where that is cheaper than recomputing it. Under a limit, the weights, gradients and optimiser
            state that the scope manages may wait there too: with ("cpu", folder), in host memory and then the folder.
        verify: Checks every replayed operator, and not only saved tensors, so that an error names the first to differ.
        on_overflow: For a step that can't fit, "raise" gives a `BudgetError`. With "warn" the step runs in as little
            memory as it can, and warns if no earlier step was as far over.
        exact: Whether results must have plain PyTorch's bits. With False, sums may be taken in another order, so a
            tensor that is too wide for the budget, such as a language model's logits, is computed in tiles.
    """

    @runs_eagerly
    def __init__(
        self,
        budget: Size = None,
        limit: Size = None,
        offload: OffloadTarget = None,
        verify: bool = False,
        on_overflow: OnOverflow = "raise",
        exact: bool = True,
    ) -> None:
        if budget is not None and limit is not None:
            raise ValueError(f"slimgrad: give a budget or a limit, not both (budget={budget!r}, limit={limit!r}).")
        check_flags("Scope", verify=verify, exact=exact)
        if not isinstance(on_overflow, str) or on_overflow not in ("raise", "warn"):
            raise ValueError(f'slimgrad: on_overflow={on_overflow!r} is not known. Give "raise" or "warn".')
        self._arguments = budget, limit, offload, verify, on_overflow, exact
        place, spill_folder = _to_places(offload)
        self._native = _C.scope.Scope(
            _to_bytes("budget", budget, "min", _C.scope.MIN_BUDGET),
            _to_bytes("limit", limit, "auto", _C.scope.AUTO_LIMIT),
            place,
            bool(verify),
            on_overflow == "warn",
            bool(exact),
            spill_folder,
        )
        self._managed = Managed()
        _C.paging.set_source(self._native, self._managed.tensors)
        if limit is not None:
            _limited_scopes.add(self)
            _watch_optimizers()
        self._has_goal = budget is not None or limit is not None
        self._holds_in_evaluation = limit is not None or (self._has_goal and not exact)
        self._key = str(next(_serial_numbers))
        scopes_by_key[self._key] = self

    @runs_eagerly
    def _open(self) -> "_C.scope.Entered | None":
        if torch.compiler.is_compiling():
            return None
        if self._has_limit and torch.distributed.is_available() and torch.distributed.is_initialized():
            _C.scope.note_world_size(torch.distributed.get_world_size())
        entered = self._native.enter(self)
        _ranks.note_scope(entered)
        return entered

    @property
    def _has_limit(self) -> bool:
        return self._arguments[1] is not None

    @property
    def _can_refuse(self) -> bool:
        budget, limit, *_ = self._arguments
        return limit is not None or _to_bytes("budget", budget, "min", 0) not in (None, 0)

    def _wrap(self, model: torch.nn.Module) -> None:
        """The calls of `model` will enter this scope."""
        self._managed.add(model)
        self._native.wrap_model()

    @runs_eagerly
    def manage(self, *modules_or_optimizers: torch.nn.Module | torch.optim.Optimizer) -> None:
        """Under a limit with `offload`, their parameters, buffers, gradients and state may be paged.

        An optimiser of a managed module is found by itself. The scope keeps none of them alive.
        """
        for owner in modules_or_optimizers:
            if not isinstance(owner, torch.nn.Module | torch.optim.Optimizer):
                raise TypeError(f"slimgrad: Scope.manage takes modules and optimisers, not {type(owner).__name__}.")
        for owner in modules_or_optimizers:
            self._managed.add(owner)
        _C.paging.manage_now(self._native)

    def stats(self, worst: bool = False) -> "_C.scope.ScopeStats":
        """Of the last step, or with `worst`, of the one with the highest peak. It prints as a small table."""
        return self._native.stats(bool(worst))

    def explain(self) -> str:
        """A table of the last step's saved tensors: where each came from, its size, what was done with it and why."""
        return self._native.explain()

    def __reduce__(self) -> tuple[Any, ...]:
        return Scope if self._arguments[2] is None else _load_scope, self._arguments  # a copy learns for itself

    def __repr__(self) -> str:
        parameters = list(inspect.signature(Scope.__init__).parameters.values())[1:]
        given = [
            f"{parameter.name}={value!r}"
            for parameter, value in zip(parameters, self._arguments, strict=True)
            if value != parameter.default
        ]
        return f"Scope({', '.join(given)})"


def keep(tensor: _TensorT) -> _TensorT:
    """Leaves `tensor` and its views to plain PyTorch: it stays in memory as it is. Returns it."""
    if not isinstance(tensor, torch.Tensor):
        raise TypeError(f"slimgrad.keep takes a tensor, not {type(tensor).__name__}.")
    if not torch.compiler.is_compiling():
        _C.scope.keep(tensor)
    return tensor


def empty_cache() -> None:
    """While a scope lives, the pages of freed CPU tensors are kept for the next ones. This gives them back."""
    _C.scope.empty_cache()


class _Paused(_C.Block, contextlib.ContextDecorator):
    @runs_eagerly
    def _open(self) -> "_C.scope.Pause":
        return _C.scope.Pause()


def paused() -> _Paused:
    """Runs this thread's operators as in plain PyTorch. Their memory still counts against the budget."""
    return _Paused()


def restore_buffer_on_refusal(module: torch.nn.Module, name: str) -> None:
    """Call it before `module.name = ...`. The library undoes writes to tensors, but can't see an assignment.

    A buffer that is `None` or outside the state dict is left as forward made it. It is usually a cache, with a length
    or a flag in a plain attribute that would no longer match.
    """
    entered = _C.scope.entered_on_this_thread()
    old = module._buffers.get(name)
    if entered and old is not None and name not in module._non_persistent_buffers_set:
        buffers = module._buffers
        entered[0].on_refusal.setdefault((id(buffers), name), lambda: buffers.update({name: old}))
