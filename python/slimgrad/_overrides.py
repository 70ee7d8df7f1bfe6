"""Everything that importing slimgrad changes in PyTorch's Python code.

Apart from the first, none of it does anything to a program that uses no scope and none of slimgrad's modules.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint
from torch import _ops, nn
from torch.autograd.function import _SingleLevelFunction
from torch.nn.modules.module import (
    register_module_buffer_registration_hook,
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)
from torch.nn.parallel import DistributedDataParallel

from . import _backend, _custom_functions, _interpreter, _names, _paging, _ranks, _scope, _slim
from ._compiling import runs_eagerly, starts_no_graph
from ._native import _C

_Function = Callable[..., Any]
_LAYER_MODULES = ("slimgrad.nn", "slimgrad.nn._layers")


def _overrides(name: str, *classes: object) -> Callable[[_Function], None]:
    """Puts a function in the place of a method. It gets that method as its first argument."""

    def install(function: _Function) -> None:
        for cls in classes:
            setattr(cls, name, _wrapped(getattr(cls, name), starts_no_graph(function)))

    return install


def _wrapped(method: _Function, function: _Function) -> _Function:
    @starts_no_graph
    @functools.wraps(method)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return method(*args, **kwargs) if torch.compiler.is_dynamo_compiling() else function(method, *args, **kwargs)

    return wrapper


# `torch.cond`, `flex_attention` and their like are dispatched in Python, where the extension's fallback doesn't apply,
# and fail on any key that they don't know.
_ops._HIGHER_ORDER_OP_DEFAULT_FALLTHROUGH_DISPATCH_KEYS.append(_C.scope.INTERCEPT_KEY)  # for those defined later
for _operator in _ops._higher_order_ops.values():
    _operator.fallthrough(_C.scope.INTERCEPT_KEY)


_C.interpreter.answer_from(_interpreter)

# `Function.apply` ends in a call of its base class's, so this also sees an `apply` that was bound before the import.
_SingleLevelFunction.apply = _C.custom_functions.make_apply(  # type: ignore[attr-defined]
    vars(torch._C._FunctionBase)["apply"], _custom_functions
)

if hasattr(torch.utils.checkpoint, "_make_saved_tensor"):  # before PyTorch 2.13, a custom function saves them

    @_overrides("_make_saved_tensor", torch.utils.checkpoint)
    def _save_checkpoint_input(save: _Function, tensor: torch.Tensor, **options: Any) -> Any:
        saved = save(tensor, **options)
        _C.custom_functions.offer_checkpoint_input(tensor, saved)
        return saved


@_overrides("__call__", torch._TorchCompileInductorWrapper, torch._TorchCompileWrapper)
def _compile(compile_graph: _Function, backend: Any, graph: torch.fx.GraphModule, examples: Any, **options: Any) -> Any:
    def bound(graph: torch.fx.GraphModule, examples: Any, **inductor_options: Any) -> Any:
        configured = backend
        if inductor_options:  # the user's own come first
            configured = copy.copy(backend)
            configured.config = inductor_options | backend.config
        return compile_graph(configured, graph, examples, **options)

    return _backend.compile_for_scopes(bound, graph, examples, isinstance(backend, torch._TorchCompileInductorWrapper))


@_overrides("is_leaf_module", torch.fx.Tracer)
def _is_leaf_module(is_leaf: _Function, tracer: torch.fx.Tracer, m: nn.Module, module_qualified_name: str) -> Any:
    """A traced graph calls slimgrad's layers as it calls PyTorch's, so they go on following `train` and `eval`."""
    return type(m).__module__ in _LAYER_MODULES or is_leaf(tracer, m, module_qualified_name)


# Assignments to a module's attributes.


@register_module_buffer_registration_hook
@runs_eagerly
def _on_new_buffer(module: nn.Module, name: str, _: object) -> None:
    if not torch.compiler.is_compiling():
        _scope.restore_buffer_on_refusal(module, name)


@register_module_parameter_registration_hook
@runs_eagerly
def _on_new_parameter(*_: object) -> None:
    if not torch.compiler.is_compiling():
        _paging.check_births()


@register_module_module_registration_hook
@runs_eagerly
def _on_new_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    if not torch.compiler.is_compiling() and child is not None:
        _names.name_new_child(parent, name, child)
        _slim.attach_to_new_child(parent, child)


# Copies of a slimmed model. See Note [How slim attaches].

_REBUILT_WHEN_COPIED: list[type] = [torch.fx.GraphModule]
if hasattr(torch.jit, "RecursiveScriptModule"):  # TorchScript is deprecated
    _REBUILT_WHEN_COPIED.append(torch.jit.RecursiveScriptModule)


@_overrides("__setstate__", nn.Module)
def _set_state(set_state: _Function, module: nn.Module, state: Any) -> None:
    set_state(module, state)
    _slim.attach_to_copy(module)


@_overrides("_replicate_for_data_parallel", nn.Module, *_REBUILT_WHEN_COPIED)
def _replicate(replicate: _Function, module: nn.Module) -> Any:
    replica = replicate(module)
    _slim.attach_to_replica(module, replica)
    return replica


@_overrides("__copy__", *_REBUILT_WHEN_COPIED)
def _copy(shallow_copy: _Function, module: nn.Module) -> Any:
    result = shallow_copy(module)
    _slim.slim_like(module, result, lambda scope: scope)
    return result


@_overrides("__deepcopy__", *_REBUILT_WHEN_COPIED)
def _deep_copy(deep_copy: _Function, module: nn.Module, memo: dict[int, Any]) -> Any:
    result = deep_copy(module, memo)
    _slim.slim_like(module, result, lambda scope: copy.deepcopy(scope, memo))
    return result


@_overrides("__reduce__", torch.fx.GraphModule)
def _reduce(reduce: _Function, module: nn.Module) -> Any:
    state = _slim.attributes_of_slim(module)
    if not state:
        return reduce(module)
    rebuild, (attributes, *rest) = reduce(module)
    return rebuild, ({name: value for name, value in attributes.items() if name not in state}, *rest), state


# Optimiser state that is made before a step.


@_overrides("__init__", torch.optim.Optimizer)
def _make_optimizer(initialise: _Function, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
    initialise(optimizer, *args, **kwargs)
    _paging.note_optimizer(optimizer)
    if isinstance(optimizer, torch.optim.Adagrad):  # its weights are known only now, and its state comes next
        _scope.page_new_state(optimizer)


@_overrides("__init__", torch.optim.Adagrad)
def _make_adagrad(initialise: _Function, optimizer: torch.optim.Adagrad, *args: Any, **kwargs: Any) -> None:
    try:
        initialise(optimizer, *args, **kwargs)
    finally:
        _paging.open_steps.pop(optimizer, None)


# DDP's buckets, which are as large as the gradients, and a BudgetError on some ranks only. See _ranks.py.


@_overrides("__init__", DistributedDataParallel)
def _wrap(
    initialise: _Function, wrapper: DistributedDataParallel, module: nn.Module, *args: Any, **kwargs: Any
) -> None:
    with _scope.paging_results_with(module.parameters() if isinstance(module, nn.Module) else ()):
        initialise(wrapper, module, *args, **kwargs)


@_overrides("_pre_forward", DistributedDataParallel)
def _pre_forward(pre_forward: _Function, wrapper: DistributedDataParallel, /, *args: Any, **kwargs: Any) -> Any:
    _ranks.before_forward(wrapper)
    if wrapper._has_rebuilt_buckets:
        return pre_forward(wrapper, *args, **kwargs)
    with _scope.paging_results_with(wrapper.module.parameters()):
        return pre_forward(wrapper, *args, **kwargs)


@_overrides("_post_forward", DistributedDataParallel)
def _post_forward(post_forward: _Function, wrapper: DistributedDataParallel, output: object) -> Any:
    output = post_forward(wrapper, output)
    _ranks.after_forward(wrapper, output)
    return output
