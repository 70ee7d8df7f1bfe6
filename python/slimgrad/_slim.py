"""A memory budget around every forward of a model."""

import functools
import inspect
import sys
from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch
from torch import nn

from ._names import module_being_called, name_modules
from ._scope import Scope, Size

_ModuleT = TypeVar("_ModuleT", bound=nn.Module)
_ATTRIBUTE = "_slimgrad_forward"


def _run_in(scope: Scope | None, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if scope is None or not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # Not `with`: if Ctrl-C comes between any two lines here, the scope is still left when this frame goes.
    entered = scope._native.enter()
    try:
        results = [forward(*args, **kwargs)]
        entered.leave()
        return results[0]
    finally:
        entered.abandon()
        results = []  # a traceback keeps this frame alive, and must not keep the graph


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

    @property
    def __func__(self) -> "_UnboundForward":
        """Accelerate wraps this and binds it again, so that a copy of a prepared model runs its own weights."""
        return _UnboundForward(self.__wrapped__.__func__)  # type: ignore[attr-defined]

    def _forward_of(self, model: nn.Module) -> Callable[..., Any]:
        return self.replaced or type(model).forward.__get__(model)

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__annotations__", "__code__", "__globals__", "__defaults__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    def _owner(self, caller: nn.Module | None) -> nn.Module:
        """A shallow copy of the model, such as DataParallel's, shares this object, and must run as itself."""
        if caller is None:
            return self.model
        # PEFT calls its model's `forward` directly, so the module being called is a replica of the wrapper.
        candidates = caller.modules() if vars(caller).get("_is_replica") else [caller]
        return next((module for module in candidates if vars(module).get(_ATTRIBUTE) is self), self.model)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        # A compiled graph decides for itself what to save.
        if torch.compiler.is_compiling():
            forward = self.replaced is None and type(self.model).forward
            if isinstance(forward, FunctionType):  # PyTorch 2.11 can't trace its `__get__`
                return forward(self.model, *args, **kwargs)
            return self.__wrapped__(*args, **kwargs)
        model = self._owner(module_being_called(sys._getframe(1)))
        return _run_in(self.scope, self._forward_of(model), *args, **kwargs)


class _UnboundForward:
    """Is to a `SlimForward` what a function is to a method."""

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self.__wrapped__ = function

    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        forward = None if torch.compiler.is_compiling() else vars(model).get(_ATTRIBUTE)
        return _run_in(forward and forward.scope, self.__wrapped__, model, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        # Accelerate takes wrappers off until it meets the forward that it found, which this one stands for.
        return other is self or isinstance(other, SlimForward)

    __hash__ = object.__hash__


def _inside_wrapper(model: nn.Module) -> nn.Module:
    """A scope around these would miss DataParallel's threads, and would count DDP's buckets when they are rebuilt."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    return model


def _is_in_use(forward: SlimForward) -> bool:
    """Whether it is known to run. Others wrap `forward` too, and some take every wrapper off again."""
    found = inspect.unwrap(forward.model.forward, stop=lambda function: function == forward)
    return bool(found == forward)


def slim(model: _ModuleT, budget: Size = None, **scope_options: Any) -> _ModuleT:
    """Runs each forward of `model` in a `Scope(budget, **scope_options)`, and returns the same object.

    Its type, parameter names, state dict and the signature of its `forward` stay as they are. A second call replaces
    the options. Without grad mode, the model runs as before. Given a `DataParallel` or `DistributedDataParallel`, it
    slims the module inside.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"slimgrad.slim takes a torch.nn.Module, not {type(model).__name__}. For other code, use a Scope."
        )
    scope = Scope(budget, **scope_options)
    module = _inside_wrapper(model)
    forward = vars(module).get(_ATTRIBUTE)
    if forward is None or forward.model is not module or not _is_in_use(forward):
        unslim(module)
        forward = SlimForward(module, scope)
        vars(module).update({"forward": forward, _ATTRIBUTE: forward})
    forward.scope = scope
    name_modules(module)
    return model


def unslim(model: _ModuleT) -> _ModuleT:
    """Undoes `slim`, and returns the model. One that isn't slimmed stays as it is."""
    module = _inside_wrapper(model)
    attributes = vars(module)
    forward = attributes.get(_ATTRIBUTE)
    if forward is None:
        return model
    is_outermost = attributes.get("forward") is forward
    if is_outermost:
        del attributes["forward"], attributes[_ATTRIBUTE]
        if forward.replaced is not None:
            attributes["forward"] = forward.replaced
    elif forward.model is module:  # someone has wrapped it since, and goes on calling it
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
