"""A memory budget around every forward of a model."""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import nn

from ._names import module_being_called, name_modules
from ._scope import Scope, Size

_ModuleT = TypeVar("_ModuleT", bound=nn.Module)
_ATTRIBUTE = "_slimgrad_forward"


class SlimForward:
    """Stands in a model's `forward` attribute. Pickled models refer to this class and its three fields by name."""

    def __init__(self, model: nn.Module, scope: Scope) -> None:
        self.model = model
        self.scope: Scope | None = scope
        is_scripted = isinstance(model, torch.jit.ScriptModule)  # its class has no forward to fall back on
        self.replaced: Callable[..., Any] | None = model.forward if is_scripted else vars(model).get("forward")

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own forward, which is where `inspect.signature` looks."""
        return self._forward_of(self.model)

    def _forward_of(self, model: nn.Module) -> Callable[..., Any]:
        return self.replaced or type(model).forward.__get__(model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__annotations__", "__code__", "__globals__", "__defaults__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A compiled graph decides for itself what to save.
        if torch.compiler.is_compiling():
            return self.__wrapped__(*args, **kwargs)
        # A shallow copy of the model, such as DataParallel's, shares this object, and must run as itself.
        caller = module_being_called(sys._getframe(1))
        forward = self._forward_of(caller if caller is not None and vars(caller).get("forward") is self else self.model)
        if self.scope is None or not torch.is_grad_enabled():
            return forward(*args, **kwargs)
        # Not `with`: if Ctrl-C comes between any two lines here, the scope is still left when this frame goes.
        entered = self.scope._native.enter()
        try:
            results = [forward(*args, **kwargs)]
            entered.leave()
            return results[0]
        finally:
            entered.abandon()
            results = []  # a traceback keeps this frame alive, and must not keep the graph


def slim(model: _ModuleT, budget: Size = None, **scope_options: Any) -> _ModuleT:
    """Runs each forward of `model` in a `Scope(budget, **scope_options)`, and returns the same object.

    Its type, parameter names, state dict and the signature of its `forward` stay as they are. A second call replaces
    the options. Without grad mode, the model runs as before.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"slimgrad.slim takes a torch.nn.Module, not {type(model).__name__}. For other code, use a Scope."
        )
    scope = Scope(budget, **scope_options)
    forward = vars(model).get(_ATTRIBUTE)
    if forward is None or forward.model is not model:
        if forward is not None and vars(model).get("forward") is forward:  # a shallow copy of a slimmed model
            _restore(model)
        forward = SlimForward(model, scope)
        vars(model).update({"forward": forward, _ATTRIBUTE: forward})
    forward.scope = scope
    name_modules(model)
    return model


def _restore(model: nn.Module) -> None:
    forward = vars(model).pop(_ATTRIBUTE)
    del vars(model)["forward"]
    if forward.replaced is not None:
        vars(model)["forward"] = forward.replaced


def unslim(model: _ModuleT) -> _ModuleT:
    """Undoes `slim`, and returns the model. One that isn't slimmed stays as it is."""
    forward = vars(model).get(_ATTRIBUTE)
    if forward is not None and vars(model).get("forward") is forward:
        _restore(model)
    elif forward is not None:  # someone has wrapped it since, and goes on calling it
        forward.scope = None
    return model


def scope_of(model: nn.Module) -> Scope:
    """The scope that `slim` gave `model`, or the only slimmed module inside it (as after `get_peft_model`)."""
    for candidates in ([model], model.modules()):
        forwards = [vars(module).get(_ATTRIBUTE) for module in candidates]
        scopes: list[Scope] = [forward.scope for forward in forwards if forward and forward.scope]
        if len(scopes) == 1:
            return scopes[0]
    problem = f"has {len(scopes)} slimmed modules; pass one of them" if scopes else "is not slimmed; call slim first"
    raise ValueError(f"slimgrad.scope_of: this {type(model).__name__} {problem}.")
