"""A memory budget around every forward of a model.

Note [How slim attaches]
`slim` changes no class and adds no hook, since hooks turn off PyTorch's fast paths. It sets two kinds of attribute:
- The model's `forward` becomes a `SlimForward`, which enters the scope. That covers a direct call of `.forward()`.
- Each module in the model gets a `ModuleCall`, for programs that replace `forward` afterwards or that call the
  model's parts themselves. Calls before one backward share one step, as any forwards in one scope do.
Both refer to their module weakly, so that `del model` frees it. A copy gets its own from `attach_to_copy`.
"""

import functools
import gc
import inspect
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import nn

from ._call_site import returning
from ._checks import check_module
from ._compiling import (
    as_start_of_graph,
    is_between_graphs,
    note_traced_scope,
    runs_eagerly,
    starts_no_graph,
    traced_forward,
)
from ._names import module_being_called, modules_under, name_modules
from ._native import _C
from ._scope import Scope, Size

_ModuleT = TypeVar("_ModuleT", bound=nn.Module)
_ATTRIBUTE = "_slimgrad_forward"
# Where `Module.compile` puts what `module(...)` runs. PyTorch leaves it out of pickles and copies.
CALL = "_compiled_call_impl"


class _Thread(threading.local):
    scopes: tuple[Scope, ...] = ()  # those that this file has entered


_thread = _Thread()


def _applies(scope: Scope) -> bool:
    """A budget is for training, but a limit and tiles hold in evaluation too."""
    return torch.is_grad_enabled() or (scope._holds_in_evaluation and torch._C._current_graph_task_id() == -1)


def parts_enter_scopes() -> bool:
    """Whether a call of a part of a slimmed model enters that model's scope.

    Inside one model's call, a module that it shares with another isn't bound by the other's budget. In backward, a call
    is a checkpoint's second run, which must do what the first did.
    """
    return not _thread.scopes and torch._C._current_graph_task_id() == -1


@runs_eagerly
def _next_to_enter(scopes: Sequence[Scope | None]) -> Scope | None:
    return next(
        (scope for scope in scopes if scope is not None and scope not in _thread.scopes and _applies(scope)), None
    )


@starts_no_graph
def run_in(scopes: Sequence[Scope | None], function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    outer, scope = _thread.scopes, _next_to_enter(scopes)
    if scope is None:
        return function(*args, **kwargs)
    try:
        _thread.scopes = (*outer, scope)
        with scope:
            returning.result = run_in(scopes, function, *args, **kwargs)
        return returning.result
    finally:
        returning.result = None
        _thread.scopes = outer


class SlimForward:
    """Stands in a model's `forward` attribute. Pickled models refer to this class and its three fields by name."""

    def __init__(self, model: nn.Module, scope: Scope | None, replaced: Callable[..., Any] | None) -> None:
        self._model = weakref.ref(model)
        self.scope = scope
        self.replaced = replaced
        if scope is not None:
            scope._wrap(model)

    def __getstate__(self) -> dict[str, Any]:
        return {"model": self.model, "scope": self.scope, "replaced": self.replaced}

    def __setstate__(self, state: dict[str, Any]) -> None:
        SlimForward.__init__(self, **state)

    @property
    def model(self) -> nn.Module:
        model = self._model()
        if model is None:
            raise ReferenceError(
                "slimgrad.slim: this is the `forward` of a model that has been deleted. A slimmed model's `forward` "
                "doesn't keep it alive, so hold the model itself."
            )
        return model

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        """The model's own forward, which is where `inspect.signature` looks."""
        model = self.model
        return type(model).forward.__get__(model) if self.replaced is None else self.replaced

    @property
    def __func__(self) -> "_UnboundForward":
        """Accelerate and PEFT wrap this and bind it again."""
        return _UnboundForward(self.__wrapped__.__func__)  # type: ignore[attr-defined]

    def __getattr__(self, name: str) -> Any:
        if name in ("__name__", "__qualname__", "__annotations__", "__code__", "__globals__", "__defaults__"):
            return getattr(self.__wrapped__, name)
        raise AttributeError(name)

    @starts_no_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            if self.scope is not None:
                note_traced_scope(self.scope._key)
            return traced_forward(self.model, self.replaced, *args, **kwargs)
        scope, forward = self._scope_and_forward()
        return run_in([scope], as_start_of_graph(forward) if is_between_graphs() else forward, *args, **kwargs)

    @runs_eagerly
    def _scope_and_forward(self) -> tuple[Scope | None, Callable[..., Any]]:
        forward = self._of_intended_model() if self._may_be_shared() else self
        if vars(forward.model).get(CALL) is None:  # a deep copy that was made without `__setstate__`
            _attach_to_parts(forward.model, forward)
        return forward.scope, forward.__wrapped__

    # A clone that is made by copying a model's `__dict__`, as learn2learn's is, shares this object, and nothing tells
    # us when one is made. `clone(x)` shows which module is meant, but `clone.forward(x)` doesn't.
    def _may_be_shared(self) -> bool:
        model = self._model()
        if model is None:
            return True
        call = vars(model).get(CALL)
        return isinstance(call, ModuleCall) and call.holders() > 1

    def _of_intended_model(self) -> "SlimForward":
        def is_holder(module: object) -> bool:
            return isinstance(module, nn.Module) and vars(module).get(_ATTRIBUTE) is self

        caller = module_being_called(sys._getframe())
        if is_holder(caller):
            return self  # a clone would have got its own in `ModuleCall`
        found = [] if caller is None else [module for _, module in modules_under(caller) if is_holder(module)]
        if len(found) != 1:
            gc.collect()
            holders = gc.get_referrers(self, *(each for each in gc.get_referrers(self) if isinstance(each, dict)))
            found = list(filter(is_holder, holders))
        if len(found) > 1:
            raise RuntimeError(
                f"slimgrad.slim: a slimmed {type(found[0]).__name__} has been cloned by copying its `__dict__`, so "
                "`.forward()` can't tell the clone from the original. Call the module itself, as in `clone(x)`, "
                "or make the clone with `copy.copy`."
            )
        return _own_forward(found[0]) if found else self


class _UnboundForward:
    """Is to a `SlimForward` what a function is to a method."""

    # Others overwrite `__wrapped__` and the rest of `__dict__` to change the signature.
    __slots__ = ("__dict__", "__weakref__", "_function")

    def __init__(self, function: Callable[..., Any]) -> None:
        functools.update_wrapper(self, function)
        self._function = function

    @starts_no_graph
    def __call__(self, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        scope = getattr(getattr(model, _ATTRIBUTE, None), "scope", None)
        if not torch.compiler.is_compiling():
            return run_in([scope], self._function, model, *args, **kwargs)
        if scope is not None:
            note_traced_scope(scope._key)
        return self._function(model, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        # Accelerate takes wrappers off until it meets the forward that it found, which this one stands for.
        return other is self or isinstance(other, SlimForward)

    __hash__ = object.__hash__


class ModuleCall:
    """What `module(...)` runs, for a slimmed model and for each module in it."""

    def __init__(self, module: nn.Module, around: Sequence[SlimForward]) -> None:
        self._module = weakref.ref(module)
        self._around = [weakref.ref(forward) for forward in around]

    def around(self) -> list[SlimForward]:
        """Of the slimmed models that this module is a part of."""
        forwards = (reference() for reference in self._around)
        return [forward for forward in forwards if forward is not None and forward.scope is not None]

    def scope_keys(self) -> str:
        return " ".join(forward.scope._key for forward in self.around() if forward.scope is not None)

    @starts_no_graph
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self._module()._call_impl(*args, **kwargs)  # type: ignore[union-attr]
        module = sys._getframe(1).f_locals["self"]  # a clone may share this object
        scopes = self._scopes_to_enter(module)
        return run_in(scopes, module._call_impl, *args, **kwargs) if scopes else module._call_impl(*args, **kwargs)

    @runs_eagerly
    def _scopes_to_enter(self, module: nn.Module) -> list[Scope | None]:
        scopes: list[Scope | None] = []
        if parts_enter_scopes():
            scopes += [forward.scope for forward in self.around()]
        if _ATTRIBUTE in vars(module):
            forward = _own_forward(module)
            # FSDP gathers a module's weights in a hook, before its `forward`.
            if vars(module).get("forward") is not forward or hasattr(type(module), "unshard"):
                scopes.append(forward.scope)
        return scopes

    def holders(self) -> int:
        """How many references there are, apart from a variable of the caller's."""
        return sys.getrefcount(self) - _REFERENCES_WHILE_COUNTING

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # for modules with a `__getstate__` of their own

    def __bool__(self) -> bool:
        return False  # or PEFT would take the model for a compiled one


def _count_references_while_counting() -> int:
    call = ModuleCall.__new__(ModuleCall)
    return call.holders()


_REFERENCES_WHILE_COUNTING = 0
_REFERENCES_WHILE_COUNTING = _count_references_while_counting()  # it differs between versions of Python


def _scope_given_to(module: nn.Module) -> Scope | None:
    return getattr(vars(module).get(_ATTRIBUTE), "scope", None)


def _models_around(module: nn.Module) -> list[SlimForward]:
    call = vars(module).get(CALL)
    return call.around() if isinstance(call, ModuleCall) else []


def _set_models_around(module: nn.Module, around: Sequence[SlimForward]) -> None:
    attributes = vars(module)
    if isinstance(attributes.get(CALL), ModuleCall | None):  # otherwise `Module.compile` has the place
        attributes.pop(CALL, None)
        if around or _ATTRIBUTE in attributes:
            attributes[CALL] = ModuleCall(module, around)


def _attach_to_parts(root: nn.Module, forward: SlimForward) -> None:
    for _, module in modules_under(root):
        others = [each for each in _models_around(module) if each is not forward]
        _set_models_around(module, others if vars(module).get(_ATTRIBUTE) is forward else [*others, forward])


def _own_forward(model: nn.Module) -> SlimForward:
    """Gives a shallow copy a `SlimForward` of its own, with the same scope, if it still has the original's."""
    attributes = vars(model)
    shared: SlimForward = attributes[_ATTRIBUTE]
    if "_model" not in vars(shared) or shared._model() is model:  # the first, while it is being unpickled
        return shared
    attributes[_ATTRIBUTE] = forward = SlimForward(model, shared.scope, shared.replaced)
    if attributes.get("forward") is shared:
        attributes["forward"] = forward
    _set_models_around(model, _models_around(model))
    return forward


def attach_to_copy(copy: nn.Module) -> None:
    """Call it when a module has been given the attributes of another."""
    if _ATTRIBUTE in vars(copy):
        _attach_to_parts(copy, _own_forward(copy))


def attach_to_new_child(parent: nn.Module, child: nn.Module) -> None:
    for forward in _models_around(parent):
        _attach_to_parts(child, forward)
    if _ATTRIBUTE in vars(parent):
        _attach_to_parts(child, vars(parent)[_ATTRIBUTE])


def attach_to_replica(module: nn.Module, replica: nn.Module) -> None:
    """Call it for each module that `DataParallel` replicates."""
    own = [_scope_given_to(module), *(forward.scope for forward in _models_around(module))]
    for scope in (*own, *(entered.scope() for entered in _C.scope.entered_on_this_thread())):
        is_ignored = scope is not None and (scope._can_refuse or (scope not in own and scope._arguments[0]))
        if is_ignored and torch.is_grad_enabled():
            raise RuntimeError(
                f"slimgrad: {scope!r} can't hold under DataParallel, which spreads a step over threads and devices. "
                'Use DistributedDataParallel, make only one device visible, or call slim(model, budget="min").'
            )
    if _ATTRIBUTE in vars(replica):
        _own_forward(replica)
    else:
        slim_like(module, replica, lambda scope: scope)


def slim_like(original: nn.Module, copy: nn.Module, copy_scope: Callable[[Scope], Scope]) -> None:
    """For kinds of module whose copies are built anew, without the original's attributes."""
    scope = _scope_given_to(original)
    if scope is not None:
        _attach(copy, copy_scope(scope))


def attributes_of_slim(model: nn.Module) -> dict[str, Any]:
    forward = vars(model).get(_ATTRIBUTE)
    return {} if forward is None else {"forward": forward, _ATTRIBUTE: forward}


def _inside_wrapper(model: nn.Module) -> nn.Module:
    """A scope around these would miss DataParallel's threads, and would count DDP's buckets when they are rebuilt."""
    while isinstance(model, nn.DataParallel | nn.parallel.DistributedDataParallel):
        model = model.module
    return model


def _attach(model: nn.Module, scope: Scope) -> None:
    attributes = vars(model)
    forward = _own_forward(model) if _ATTRIBUTE in attributes else None
    # Others wrap `forward` too, and some take every wrapper off again.
    if forward is None or inspect.unwrap(model.forward, stop=lambda function: function == forward) != forward:
        unslim(model)
        is_scripted = isinstance(model, torch.jit.ScriptModule)  # its class has no forward to fall back on
        forward = SlimForward(model, scope, model.forward if is_scripted else attributes.get("forward"))
        attributes.update({"forward": forward, _ATTRIBUTE: forward})
    forward.scope = scope
    scope._wrap(model)
    _attach_to_parts(model, forward)
    name_modules(model)


def slim(model: _ModuleT, budget: Size = None, **scope_options: Any) -> _ModuleT:
    """Runs each call of `model`, or of a module in it, in a `Scope(budget, **scope_options)`. Returns the same object.

    Its type, parameter names, state dict and the signature of its `forward` stay as they are. A second call replaces
    the options. Without grad mode, only a limit and tiles apply. Given a `DataParallel` or `DistributedDataParallel`,
    it slims the module inside.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"slimgrad.slim takes a torch.nn.Module, not {type(model).__name__}. For other code, use a Scope."
        )
    if unknown := sorted(scope_options.keys() - {"limit", "offload", "verify", "on_overflow", "exact"}):
        raise TypeError(
            f"slimgrad.slim has no option {unknown[0]!r}. It takes budget, limit, offload, verify, on_overflow "
            "and exact."
        )
    module, scope = _inside_wrapper(model), Scope(budget, **scope_options)
    scope.manage(module)
    _attach(module, scope)
    return model


def unslim(model: _ModuleT) -> _ModuleT:
    """Undoes `slim`, and returns the model. One that isn't slimmed stays as it is."""
    check_module("unslim", model)
    module = _inside_wrapper(model)
    attributes = vars(module)
    if _ATTRIBUTE not in attributes:
        return model
    forward = _own_forward(module)
    forward.scope = None  # someone may have wrapped it since, and go on calling it
    if attributes.get("forward") is forward:
        del attributes["forward"], attributes[_ATTRIBUTE]
        if forward.replaced is not None:
            attributes["forward"] = forward.replaced
    for _, part in modules_under(module):
        _set_models_around(part, _models_around(part))
    return model


def scope_of(model: nn.Module) -> Scope:
    """The scope that `slim` gave `model`, or the only slimmed module inside it (as after `get_peft_model`)."""
    check_module("scope_of", model)
    if (own := _scope_given_to(model)) is not None:
        return own
    scopes = [scope for _, module in modules_under(model) if (scope := _scope_given_to(module)) is not None]
    if len(scopes) == 1:
        return scopes[0]
    problem = f"has {len(scopes)} slimmed modules; pass one of them" if scopes else "is not slimmed; call slim first"
    raise ValueError(f"slimgrad.scope_of: this {type(model).__name__} {problem}.")
