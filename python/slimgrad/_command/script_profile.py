"""Tells the library's profiler where a script's steps begin and end, and prints its reports."""

import contextlib
import os
import shlex
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.optim import LBFGS, Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.utils._pytree import tree_leaves

from .._compiling import runs_eagerly
from .._native import _C
from .._profile import holdings_of
from .._trial_run import instances_of

_Ending = _C.profile.Ending


def _elements_in(inputs: object) -> int:
    """transformers' `BatchEncoding` is a mapping that PyTorch's trees don't open."""
    return sum(
        leaf.numel() if isinstance(leaf, torch.Tensor) else _elements_in(list(leaf.values()))
        for leaf in tree_leaves(inputs)
        if isinstance(leaf, torch.Tensor | Mapping)
    )


def _optimizers_of(model: nn.Module) -> list[Optimizer]:
    """A wrapper, such as Accelerate's, has no parameters of its own, and leaves the step to the one inside."""
    weights = set(map(id, model.parameters()))
    return [
        optimizer
        for optimizer in (instances_of(Optimizer) if weights else ())  # the search is slow
        if any(id(weight) in weights for group in vars(optimizer).get("param_groups", ()) for weight in group["params"])
    ]


def _ending_by(error: BaseException) -> "_C.profile.Ending":
    is_refused_on_cpu = isinstance(error, RuntimeError) and any(
        words in str(error) for words in ("can't allocate memory", "std::bad_alloc")
    )
    is_out_of_memory = isinstance(error, torch.OutOfMemoryError | MemoryError) or is_refused_on_cpu
    return _Ending.OUT_OF_MEMORY if is_out_of_memory else _Ending.INTERRUPTED


class _RecordingScope(_C.Block):
    """Not a `Scope`, under whose budget `torch.compile` would cut its graphs and so change the script's results."""

    def __init__(self, profiler: "_C.profile.ScriptProfiler") -> None:
        self._profiler = profiler

    @runs_eagerly
    def _open(self) -> "_C.profile.RecordedForward | None":
        return self._profiler.record_forward()


class ScriptProfile:
    """Watches the steps of the thread that makes it. With `last_step`, it reports after that step and ends the script.

    A step begins with a forward, and ends once each optimiser of the models has stepped, or one has stepped twice. If
    there is none, or only LBFGS, which runs many in one update, it ends with the first forward after a backward.
    """

    def __init__(self, script: Sequence[str], page: Path | None, last_step: int | None) -> None:
        self._page, self._last_step = page, last_step
        self._profiler = _C.profile.ScriptProfiler(shlex.join(script).encode(errors="replace").decode())
        self._owner = os.getpid(), threading.get_ident()
        self._has_stopped = False
        # A script may train one model after another, and delete each.
        self._models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._stepped: weakref.WeakSet[Optimizer] = weakref.WeakSet()

    def __enter__(self) -> "ScriptProfile":
        self._hook = register_optimizer_step_post_hook(lambda optimizer, *_: self._after_update(optimizer))
        return self

    def __exit__(self, _type: object, error: BaseException | None, _traceback: object) -> None:
        self._hook.remove()
        if not self._is_owner():
            return
        with contextlib.closing(self._profiler):
            if self._profiler.is_in_step():
                ending = _Ending.WHOLE if error is None or isinstance(error, SystemExit) else _ending_by(error)
                self._profiler.end_step(self._holdings(), ending)
            self._report(is_last=True)

    def before_forward(self, model: nn.Module, inputs: object) -> _RecordingScope | None:
        if not self._is_owner():
            return None
        if self._profiler.has_seen_backward() and all(isinstance(each, LBFGS) for each in self._optimizers):
            self._end_step(_Ending.WHOLE)
        if self._has_stopped:  # the script has caught the first attempt
            sys.exit()
        if id(model) not in self._models:
            self._models[id(model)] = model
            self._optimizers.update(_optimizers_of(model))
        if not self._profiler.is_in_step():
            self._stepped.clear()
            self._profiler.begin_step(_elements_in(inputs), self._holdings())
        return _RecordingScope(self._profiler) if self._profiler.is_recording() else None

    def after_failed_forward(self, error: Exception) -> None:
        """The script may catch the error and go on, as a batch-size finder does."""
        if self._is_owner() and self._profiler.is_in_step():
            self._profiler.end_step(self._holdings(), _ending_by(error))

    def _is_owner(self) -> bool:
        return self._owner == (os.getpid(), threading.get_ident())

    def _holdings(self) -> "_C.profile.Holdings":
        return holdings_of(self._models.values(), self._optimizers)

    def _after_update(self, optimizer: Optimizer) -> None:
        if not self._is_owner() or not self._profiler.has_seen_backward():
            return
        is_again = optimizer in self._stepped
        self._optimizers.add(optimizer)
        self._stepped.add(optimizer)
        if is_again or len(self._stepped) == len(self._optimizers):
            self._end_step(_Ending.WHOLE)

    def _end_step(self, ending: "_C.profile.Ending") -> None:
        self._profiler.end_step(self._holdings(), ending)
        if self._last_step is None:
            self._report(is_last=False)
        elif self._profiler.step_count() >= self._last_step:
            self._report(is_last=True)
            self._has_stopped = True
            sys.exit()

    def _report(self, is_last: bool) -> None:
        if not self._profiler.is_report_due(is_last):
            return
        profile = self._profiler.report()
        if self._page is not None:
            try:
                profile.save_html(self._page)
            except OSError as error:  # no reason to stop the training
                print(f"slimgrad: the page was not written: {error}", file=sys.stderr)
        print(f"slimgrad: {profile}", file=sys.stderr)
