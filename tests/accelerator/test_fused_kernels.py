"""CUDA's fused operators write running statistics, and return reserve space and random state beside their result.

The test accelerator gets stand-ins that do the same, under PyTorch's own derivative formulas.
"""

import backend
import pytest
import torch
from exactness import MODES, differences
from on_device import assert_exact, outcome

import slimgrad

aten = torch.ops.aten


def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    reserve = torch.full((2048 * training,), 7, dtype=torch.uint8, device=x.device)
    return *aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps), reserve


def batch_norm_backward(x, gradient, weight, mean, variance, batch_mean, batch_scale, eps, reserve):
    assert (reserve == 7).all()
    reserve.zero_()  # it is scratch space for backward too
    statistics = mean, variance, batch_mean, batch_scale
    return aten.native_batch_norm_backward(gradient, x, weight, *statistics, True, eps, [True] * 3)


def attention_noise(weights, p, seed):
    generator = torch.Generator(weights.device).manual_seed(int(seed))
    return torch.empty_like(weights).bernoulli_(1 - p, generator=generator) if p else 1


def attention(query, key, value, bias, with_sums, p=0.0, causal=False, *, scale=None):
    seed, offset = (torch.empty((), dtype=torch.long).random_(99, generator=LEFTOVERS) for _ in range(2))
    if p:
        seed.copy_(torch.randint(2**30, (), device=query.device))
    weights = (query @ key.mT).softmax(-1)
    return (weights * attention_noise(weights, p, seed)) @ value, weights.sum(-1), seed, offset


def attention_backward(gradient, query, key, value, bias, result, sums, seed, offset, p, *_, **__):
    weights = (query @ key.mT).softmax(-1)
    noise = attention_noise(weights, p, seed)
    scores = aten._softmax_backward_data(gradient @ value.mT * noise, weights, -1, weights.dtype)
    return scores @ key, scores.mT @ query, (weights * noise).mT @ gradient, None


LEFTOVERS = torch.Generator()  # without dropout, the state that attention returns is uninitialised memory on the CPU
STAND_INS = torch.library.Library("aten", "IMPL")
if hasattr(torch, backend.NAME):
    STAND_INS.impl("cudnn_batch_norm", batch_norm, "PrivateUse1")
    STAND_INS.impl("cudnn_batch_norm_backward", batch_norm_backward, "PrivateUse1")
    STAND_INS.impl("_scaled_dot_product_efficient_attention", attention, "PrivateUse1")
    STAND_INS.impl("_scaled_dot_product_efficient_attention_backward", attention_backward, "PrivateUse1")


def normalization(device, training):
    weight, bias, mean, variance = (torch.rand(4, device=device) + 1 for _ in range(4))
    return lambda x: aten.cudnn_batch_norm(x, weight, bias, mean, variance, training, 0.1, 1e-5)[0], [mean, variance]


def attending(device, training):
    return lambda x: aten._scaled_dot_product_efficient_attention(x, x * 2, x * 3, None, True, 0.3 * training)[0], []


def run(device, make, training, scope, wrap=lambda function: function):
    layer, state = make(device, training)
    x = torch.randn(2, 4, 16, 16, device=device, requires_grad=True)
    with scope:
        loss = wrap(lambda x: (layer(x.sin()) * 2).sin())(x).sum()
    between = torch.rand(4, device=device)
    loss.backward(retain_graph=True)
    loss.backward()
    return [loss, between, x.grad, *state]


@pytest.mark.parametrize("make", [normalization, attending])
@pytest.mark.parametrize("training", [False, True])
class TestFusedOperator:
    @pytest.mark.parametrize("mode", MODES)
    def test_in_a_scope(self, device, make, training, mode):
        scope = assert_exact(lambda scope: run(device, make, training, scope), mode, verify=True)
        assert mode != "everything" or scope.stats().kept_bytes < scope.stats().plain_saved_bytes

    def test_in_a_checkpoint(self, device, make, training):
        def program(wrap):
            return run(device, make, training, torch.enable_grad(), wrap)

        assert differences(outcome(program, lambda function: function), outcome(program, slimgrad.checkpoint)) == []
