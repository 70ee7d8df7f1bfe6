"""A profile of the first steps of a script."""

import os
import sys
import threading
from pathlib import Path

from torch import nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._native import _C
from .._profile import holdings_of
from .._trial_run import instances_of

# The first step is slow and makes the optimiser's state, so the third is measured in its place if there is one.
_RECORDED_STEP = 2
_LAST_STEP = 3


class ScriptProfile:
    """Reports after the main thread's third step, or when it is left.

    A step begins with a forward, and ends once every optimiser has stepped or one has stepped twice. If there is no
    optimiser, it ends with the first forward after a backward.
    """

    def __init__(self, page: Path | None) -> None:
        self._page = page
        self._profiler: _C.profile.Profiler | None = _C.profile.Profiler()
        self._owner = os.getpid(), threading.get_ident()
        self._steps = 0
        self._is_in_step = False
        self._models: list[nn.Module] = []
        self._optimizers: list[Optimizer] = []
        self._stepped: set[Optimizer] = set()

    def __enter__(self) -> "ScriptProfile":
        self._hook = register_optimizer_step_post_hook(lambda optimizer, *_: self._after_update(optimizer))
        return self

    def __exit__(self, *_: object) -> None:
        self._hook.remove()
        profiler = self._active_profiler()
        if profiler is not None and self._is_in_step and (self._steps == 1 or profiler.has_seen_backward()):
            self._end_step(profiler)
        if self._steps > 0:
            self._report()
        self._profiler = None

    def before_forward(self, model: nn.Module) -> None:
        profiler = self._active_profiler()
        if profiler is not None and not self._optimizers and profiler.has_seen_backward():
            self._end_step(profiler)
        if profiler is None or self._profiler is None:
            return
        if not any(model is known for known in self._models):
            self._models.append(model)
        if not self._is_in_step:
            self._begin_step(profiler)

    def _active_profiler(self) -> "_C.profile.Profiler | None":
        return self._profiler if self._owner == (os.getpid(), threading.get_ident()) else None

    def _after_update(self, optimizer: Optimizer) -> None:
        profiler = self._active_profiler()
        if profiler is None or not profiler.has_seen_backward():
            return
        if optimizer not in self._optimizers:  # made since the step began
            self._optimizers.append(optimizer)
        is_again = optimizer in self._stepped
        self._stepped.add(optimizer)
        if is_again or len(self._stepped) == len(self._optimizers):
            self._end_step(profiler)

    def _begin_step(self, profiler: "_C.profile.Profiler") -> None:
        self._steps += 1
        self._is_in_step = True
        # A wrapper, such as Accelerate's, has no parameters of its own, and leaves the step to the one inside.
        self._optimizers = [optimizer for optimizer in instances_of(Optimizer) if "param_groups" in vars(optimizer)]
        self._stepped.clear()
        if self._steps == _RECORDED_STEP:
            profiler.begin_recording()
        else:
            profiler.begin_measuring(None, holdings_of(self._models, self._optimizers))

    def _end_step(self, profiler: "_C.profile.Profiler") -> None:
        self._is_in_step = False
        if self._steps == _RECORDED_STEP:
            profiler.end_recording()
        else:
            profiler.end_measuring(holdings_of(self._models, self._optimizers))
        if self._steps == _LAST_STEP:
            self._report()

    def _report(self) -> None:
        profiler = self._active_profiler()
        if profiler is None:
            return
        self._profiler = None
        self._models, self._optimizers, self._stepped = [], [], set()
        profile = profiler.result()
        print(f"slimgrad: {profile}", file=sys.stderr)
        if self._steps < _RECORDED_STEP:
            print("slimgrad: predictions take a second step, and the script ran only one.", file=sys.stderr)
        if self._page is not None:
            try:
                profile.save_html(self._page)
            except OSError as error:  # no reason to stop the training
                print(f"slimgrad: the page was not written: {error}", file=sys.stderr)
