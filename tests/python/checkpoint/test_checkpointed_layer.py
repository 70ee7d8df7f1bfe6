import copy
import gc
import pickle

import pytest
import torch
from checkpoint_support import assert_as_plain, leaf, mlp, plain
from support import memory_of, same_bits
from torch import nn

from slimgrad import (
    CheckpointConfig,
    CheckpointedLayer,
    CheckpointedSequential,
    CheckpointStats,
    CheckpointStrategy,
    Scope,
    checkpoint,
)

selected_or_not = pytest.mark.parametrize(
    "config", [CheckpointConfig.all(), CheckpointConfig.none()], ids=["all", "none"]
)


def noisy_block():
    return nn.Sequential(nn.ReLU(inplace=True), *mlp(), nn.BatchNorm1d(8), nn.Dropout(0.3))


def three_sines(x):
    return x.sin().sin().sin()


@pytest.mark.parametrize(
    ("config", "selected"),
    [
        (CheckpointConfig(), [0, 2, 4]),
        (CheckpointConfig.every_n(), [0, 2, 4]),
        (CheckpointConfig.every_n(3), [0, 3]),
        (CheckpointConfig.selective({1, 4}), [1, 4]),
        (CheckpointConfig(CheckpointStrategy.SELECTIVE, [5], cpu_offload=True), [5]),
        (CheckpointConfig.all(), [0, 1, 2, 3, 4, 5]),
        (CheckpointConfig.none(), []),
    ],
)
def test_a_config_selects_layers(config, selected):
    chain = CheckpointedSequential([three_sines] * 6, config)
    y = chain(leaf(10))
    assert [layer.layer_idx for layer in chain if layer.get_stats().num_checkpoints] == selected
    assert chain.get_stats() == CheckpointStats(len(selected), 0, len(selected) * 2 * 40)
    y.sum().backward()
    assert chain.get_stats() == CheckpointStats(0, len(selected), len(selected) * 2 * 40)
    assert pickle.loads(pickle.dumps(config)) == config


def test_wrong_arguments():
    with pytest.raises(ValueError, match="every_n: n is 0"):
        CheckpointConfig.every_n(0)
    with pytest.raises(ValueError, match="selective: an index is -1"):
        CheckpointConfig.selective([-1])
    with pytest.raises(ValueError, match="interval is 0"):
        CheckpointConfig(interval=0).should_checkpoint(1)
    with pytest.raises(ValueError, match="layer_idx is -2"):
        CheckpointedLayer(torch.sin, -2)
    with pytest.raises(TypeError, match="forward_fn is a int"):
        CheckpointedLayer(0, 0)
    with pytest.raises(TypeError, match="input is a list"):
        CheckpointedLayer(torch.sin, 0)([1.0])
    with pytest.raises(TypeError, match="forward_fn returned a tuple"):
        CheckpointedLayer(lambda x: (x, x), 0)(leaf(1))


@selected_or_not
def test_it_takes_part_in_autograd(config):
    def program(wrap):
        blocks, x = nn.Sequential(noisy_block(), noisy_block(), noisy_block()), leaf(4, 8)
        chain = blocks if wrap is plain else CheckpointedSequential(blocks, config)
        y = chain(x * 1) + wrap(chain)(x * 2) + chain(torch.randn(4, 8))
        y.square().sum().backward()
        return [y, x.grad], [blocks]

    assert_as_plain(program, reentrant=False)


@selected_or_not
@pytest.mark.parametrize("requires_grad", [False, True])
@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("keeps_output", [False, True])
def test_backward_by_hand(config, requires_grad, depth, keeps_output):
    def program(wrap):
        blocks, x, grad_output = nn.Sequential(*(noisy_block() for _ in range(depth))), leaf(4, 8), torch.randn(4, 8)
        if wrap is plain:
            blocks(x * 1).backward(grad_output)
            return [x.grad], [blocks]
        layer = CheckpointedLayer(blocks, 0, config) if depth == 1 else CheckpointedSequential(blocks, config)
        outputs = [layer.forward(x * 1 if requires_grad else x.detach())]
        if not keeps_output:
            outputs.clear()
        gradient = layer.backward(grad_output)
        assert x.grad is None
        stats = layer.get_stats()
        assert (stats.num_checkpoints, stats.recompute_count) == (0, depth * config.should_checkpoint(0))
        return [gradient], [blocks]

    assert_as_plain(program, reentrant=False)


@selected_or_not
def test_backward_uses_up_the_last_forward(config):
    layer = CheckpointedLayer(lambda x: x * x, 0, config)
    with pytest.raises(RuntimeError, match="no forward"):
        layer.backward(torch.ones(2))
    layer(torch.zeros(5))
    assert not layer(torch.tensor([1.0, 2.0])).requires_grad
    with pytest.raises(RuntimeError, match=r"shape \[1\].*\[2\]"):
        layer.backward(torch.ones(1))
    assert layer.backward(torch.ones(2)).tolist() == [2, 4]
    with pytest.raises(RuntimeError, match="no forward"):
        layer.backward(torch.ones(2))
    layer(leaf(2))
    with torch.no_grad():
        layer(leaf(2))
    with pytest.raises(RuntimeError, match="no forward"):
        layer.backward(torch.ones(2))


@selected_or_not
def test_functions_that_make_little_of_their_input(config):
    def gradient(f, x):
        layer = CheckpointedLayer(f, 0, config)
        return layer.backward(torch.full_like(layer(x), 3))

    embedding = nn.Embedding(2, 1)
    assert gradient(lambda x: x, leaf(2)).tolist() == [3, 3]
    assert gradient(torch.ones_like, leaf(2)).tolist() == [0, 0]
    assert gradient(embedding, torch.tensor([1])) is None
    assert embedding.weight.grad.tolist() == [[0], [3]]
    with pytest.raises(RuntimeError, match="wrote in place to its input, a view"):
        gradient(torch.relu_, (leaf(4) * 1)[:2])


def test_a_layer_that_saves_nothing_still_counts():
    layer = CheckpointedLayer(lambda x: x * 2, 0)
    layer(torch.ones(3))
    assert layer.get_stats() == CheckpointStats(1, 0, 0)
    assert layer.backward(torch.ones(3)).tolist() == [2, 2, 2]
    assert layer.get_stats() == CheckpointStats(0, 1, 0)


def test_saved_bytes_are_measured():
    block, x, kept = nn.Sequential(*mlp(32), *mlp(32)), leaf(100, 32), []
    layer = CheckpointedLayer(block, 0)
    layer(x)
    layer.clear()
    plain = memory_of(lambda: kept.append(block(x * 1)))[1]
    checkpointed = memory_of(lambda: kept.append(layer(x * 1)))[1]
    assert layer.get_stats().memory_saved_bytes == plain - checkpointed > 0


@selected_or_not
@pytest.mark.parametrize("ending", ["autograd", "by hand", "clear"])
def test_a_layer_holds_nothing_afterwards(config, ending):
    layer = CheckpointedLayer(three_sines, 0, config)

    def step():
        y = layer(leaf(1000))
        {"autograd": lambda: y.sum().backward(), "by hand": lambda: layer.backward(y), "clear": layer.clear}[ending]()

    step()
    gc.disable()
    try:
        assert memory_of(step)[1] == 0
    finally:
        gc.enable()


def test_an_outer_checkpoint_leaves_the_statistics_alone():
    layer = CheckpointedLayer(three_sines, 0)
    checkpoint(lambda x: layer(x.cos()).cos())(leaf(10)).sum().backward()
    assert layer.get_stats() == CheckpointStats(0, 1, 80)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_its_own_weights_and_no_forward(duplicate):
    chain, x = CheckpointedSequential([mlp(), CheckpointedLayer(mlp(), 7, CheckpointConfig.all())]), leaf(3, 8)
    y = chain(x)
    twin = duplicate(chain)
    assert twin.get_stats() == CheckpointStats()
    assert twin[1].layer_idx == 7
    assert same_bits(twin(x), y)
    twin.backward(y)
    assert [parameter.grad is not None for parameter in twin.parameters()] == [True] * 8
    assert all(parameter.grad is None for parameter in chain.parameters())
    assert pickle.loads(pickle.dumps(chain.get_stats())) == chain.get_stats()


def test_a_parametrized_layer_can_be_copied():
    layer, x = CheckpointedLayer(mlp(), 0), leaf(3, 8)
    layer.gain = nn.Parameter(torch.ones(1))
    nn.utils.parametrize.register_parametrization(layer, "gain", nn.Softplus())
    y = layer(x)
    twin = copy.deepcopy(layer)
    assert twin.get_stats() == CheckpointStats()
    assert same_bits(twin(x), y)


@selected_or_not
@pytest.mark.parametrize("by_hand", [False, True])
def test_inside_a_scope(config, by_hand):
    def program(wrap):
        blocks, x, scope = nn.Sequential(mlp(), noisy_block()), leaf(4096, 8), Scope(budget="min")
        chain, gradients = CheckpointedSequential(blocks, config), []
        for _ in range(2):
            if wrap is plain:
                y = blocks(x)
            else:
                with scope:
                    y = chain(x.detach() if by_hand else x)
            if by_hand and wrap is not plain:
                gradients.append(chain.backward(y.detach()))
            else:
                y.backward(y.detach())
                gradients.append(x.grad)
                x.grad = None
        return gradients, [blocks]

    assert_as_plain(program, reentrant=False)


@selected_or_not
def test_a_dropped_output_takes_the_graph_with_it(config):
    layer, x = CheckpointedLayer(three_sines, 0, config), leaf(1000)
    assert memory_of(lambda: layer(three_sines(x)).sum().item())[1] == x.nbytes  # the layer's input
    h = three_sines(x)
    assert same_bits(layer.backward(torch.ones(1000)), torch.autograd.grad(three_sines(h).sum(), h)[0])


@selected_or_not
def test_a_layer_that_changed_after_its_output_was_dropped_is_an_error(config):
    layer = CheckpointedLayer(nn.Linear(3, 3), 0, config)
    layer(leaf(3))
    layer.forward_fn.weight.data.add_(1)
    with pytest.raises(RuntimeError, match="gave another result"):
        layer.backward(torch.ones(3))
