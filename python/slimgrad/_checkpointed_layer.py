"""Layers that are checkpointed or not by their index, with measured statistics."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ._C.checkpoint import CheckpointConfig, CheckpointStats, LayerState, check_layer_index
from ._checks import check_integer, checked_layers
from ._rerun import Rerunnable, uncompiled


class CheckpointedLayer(nn.Module):
    """A layer that is checkpointed if `config` selects its index.

    Arguments:
        forward_fn: A function from a tensor to a tensor. If it is a module, it becomes a child.
        layer_idx: The layer's index, from 0.
        config: Which indices are checkpointed. By default, every second one.
    """

    def __init__(
        self, forward_fn: Callable[[Tensor], Tensor], layer_idx: int, config: CheckpointConfig | None = None
    ) -> None:
        super().__init__()
        if not callable(forward_fn):
            raise TypeError(
                f"slimgrad.CheckpointedLayer: forward_fn is a {type(forward_fn).__name__}. Pass a function or a module."
            )
        check_integer("CheckpointedLayer", "layer_idx", layer_idx)
        check_layer_index(layer_idx)
        self.forward_fn = forward_fn
        self.layer_idx = layer_idx
        self.config = _checked_config("CheckpointedLayer", config)
        self._state = LayerState()

    @uncompiled
    def forward(self, input: Tensor) -> Tensor:
        """Takes part in autograd like any layer. The input is held until a backward or the next forward."""
        _check_tensor("forward", "input", input)
        return self._state.forward(Rerunnable(self.forward_fn), input, self.layer_idx, self.config)

    def backward(self, grad_output: Tensor) -> Tensor | None:
        """Differentiates the last forward by hand, and uses it up.

        Returns the gradient of its input (`None` for an integer one), and accumulates those of the parameters.
        """
        _check_tensor("backward", "grad_output", grad_output)
        return self._state.backward(grad_output)

    def clear(self) -> None:
        """Lets go of the last forward."""
        self._state.clear()

    def get_stats(self) -> CheckpointStats:
        return self._state.stats()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_state"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._state = LayerState()  # a copy starts afresh: graphs can't be copied

    def extra_repr(self) -> str:
        return f"layer_idx={self.layer_idx}, checkpointed={self.config.should_checkpoint(self.layer_idx)}"


class CheckpointedSequential(nn.Module):
    """A chain of `CheckpointedLayer`s, indexed by position. A layer that already is one keeps its index and config."""

    def __init__(
        self, layers: Iterable[Callable[[Tensor], Tensor]] = (), config: CheckpointConfig | None = None
    ) -> None:
        super().__init__()
        self.config = _checked_config("CheckpointedSequential", config)
        for layer in checked_layers("CheckpointedSequential", layers):
            self.append(layer)

    def append(self, layer: Callable[[Tensor], Tensor]) -> None:
        wrapped = layer if isinstance(layer, CheckpointedLayer) else CheckpointedLayer(layer, len(self), self.config)
        self.add_module(str(len(self)), wrapped)

    def forward(self, input: Tensor) -> Tensor:
        for layer in self:
            input = layer(input)
        return input

    def backward(self, grad_output: Tensor) -> Tensor | None:
        """Each layer's `backward`, from the last to the first."""
        gradient: Tensor | None = grad_output
        for layer in reversed(list(self)):
            if gradient is None:  # the layers before an integer tensor get no gradient
                layer.clear()
            else:
                gradient = layer.backward(gradient)
        return gradient

    def clear(self) -> None:
        """Lets go of the last forward."""
        for layer in self:
            layer.clear()

    def get_stats(self) -> CheckpointStats:
        """The sum over the layers."""
        return sum((layer.get_stats() for layer in self), CheckpointStats())

    def __iter__(self) -> Iterator[CheckpointedLayer]:
        return (layer for layer in self._modules.values() if isinstance(layer, CheckpointedLayer))

    def __len__(self) -> int:
        return len(self._modules)

    def __getitem__(self, index: int) -> CheckpointedLayer:
        return list(self)[index]


def _check_tensor(method: str, name: str, value: Any) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"slimgrad.CheckpointedLayer.{method}: {name} is a {type(value).__name__}. Pass one tensor.")


def _checked_config(call: str, config: CheckpointConfig | None) -> CheckpointConfig:
    if not isinstance(config, CheckpointConfig | None):
        raise TypeError(f"slimgrad.{call}: config is {config!r}. Pass a CheckpointConfig, or None.")
    return CheckpointConfig() if config is None else config
