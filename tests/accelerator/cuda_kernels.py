"""Gives the test accelerator the operators that only CUDA has, with the habits of CUDA's kernels.

They take mutable pointers to what they only read, and return reserve space, padding and random state that differ from
call to call. PyTorch's own derivative formulas call them in backward.
"""

import contextlib

import backend
import torch
import torch.nn.functional as F

aten = torch.ops.aten
LEFTOVERS = torch.Generator()


def leftovers(*sizes, dtype=torch.long, device="cpu"):
    """Uninitialised memory."""
    return torch.empty(sizes, dtype=dtype).random_(99, generator=LEFTOVERS).to(device)


def take_pointers(*tensors):
    for tensor in tensors:
        tensor.data_ptr()


def batch_norm(x, weight, bias, mean, variance, training, momentum, eps):
    reserve = leftovers(2048 * training, dtype=torch.uint8, device=x.device)
    reserve[:8] = 7
    return *aten.native_batch_norm(x, weight, bias, mean, variance, training, momentum, eps), reserve


def batch_norm_backward(x, gradient, weight, mean, variance, batch_mean, batch_scale, eps, reserve=None):
    if reserve is not None:
        assert (reserve[:8] == 7).all()
        reserve.zero_()  # it is scratch space for backward too
    statistics = mean, variance, batch_mean, batch_scale
    return aten.native_batch_norm_backward(gradient, x, weight, *statistics, True, eps, [True] * 3)


def dropout_noise(query, key, p, seed):
    noise = query.new_empty(*query.shape[:-1], key.shape[-2])
    return noise.bernoulli_(1 - p, generator=torch.Generator(query.device).manual_seed(int(seed)))


def attend(query, key, value, p, causal, scale):
    """The result, the log-sum-exp with padding after it, and a seed."""
    take_pointers(query, key, value)
    result, sums = aten._scaled_dot_product_flash_attention_for_cpu(query, key, value, 0.0, causal, scale=scale)
    seed = torch.randint(2**30, (), device=query.device).cpu() if p else leftovers()
    if p:
        result = result * dropout_noise(query, key, p, seed).mean(-1, keepdim=True)
    return result, torch.cat([sums, leftovers(*sums.shape[:-1], 3, dtype=sums.dtype, device=sums.device)], -1), seed


def attend_backward(gradient, query, key, value, result, sums, seed, p, causal, scale):
    take_pointers(query, key, value, result)
    if p:
        gradient = gradient * dropout_noise(query, key, p, seed).mean(-1, keepdim=True)
    backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
    return backward(gradient, query, key, value, result, sums[..., :-3], 0.0, causal, scale=scale)


def efficient_attention(query, key, value, bias, with_sums, p=0.0, causal=False, *, scale=None):
    return *attend(query, key, value, p, causal, scale), leftovers()


def efficient_attention_backward(g, q, k, v, bias, result, sums, seed, offset, p, mask, causal=False, *, scale=None):
    return *attend_backward(g, q, k, v, result, sums, seed, p, causal, scale), None


def flash_attention(query, key, value, p=0.0, causal=False, debug=False, *, scale=None):
    result, sums, seed = attend(query, key, value, p, causal, scale)
    state = torch.cat([seed[None], leftovers(1)]).to(query.device)
    return result, sums, None, None, query.shape[2], key.shape[2], state, leftovers(device=query.device), None


def flash_attention_backward(g, q, k, v, result, sums, _q, _k, _m, _n, p, causal, state, unused, *, scale=None):
    return attend_backward(g, q, k, v, result, sums, state[0], p, causal, scale)


def cudnn_attention(query, key, value, bias, with_sums, p=0.0, causal=False, debug=False, *, scale=None):
    result, sums, seed = attend(query, key, value, p, causal, scale)
    state = seed.to(query.device), leftovers(device=query.device)
    return result, sums, None, None, query.shape[2], key.shape[2], *state, None


def cudnn_attention_backward(g, q, k, v, result, sums, seed, offset, bias, _q, _k, _m, _n, p, causal, *, scale=None):
    return attend_backward(g, q, k, v, result, sums, seed, p, causal, scale)


def rms_norm(x, shape, weight, eps):
    scale = x.float().square().mean(-1, keepdim=True).add(eps or 1e-6).rsqrt()
    return (x * scale * weight).to(x.dtype), scale


def rms_norm_backward(gradient, x, shape, scale, weight, mask):
    normal, weighted = x * scale, gradient * weight
    for_x = scale * (weighted - normal * (weighted * normal).mean(-1, keepdim=True))
    return for_x.to(x.dtype), (gradient * normal).flatten(0, -2).sum(0).to(x.dtype)


def lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = (from_input + from_hidden).sigmoid()
    entering, staying, candidate, leaving = gates.chunk(4, 1)
    cell = staying * cell + entering * candidate
    return leaving * cell.tanh(), cell, gates


def lstm_cell_backward(for_hidden, for_cell, old_cell, cell, gates, has_bias):
    total = sum(each for each in (for_hidden, for_cell) if each is not None)
    return total.repeat(1, 4) * gates, total * old_cell * cell, None


def gru_cell(from_input, from_hidden, hidden, input_bias=None, hidden_bias=None):
    gates = (from_input + from_hidden).sigmoid()
    return hidden * gates.chunk(3, 1)[0], torch.cat([gates, hidden, hidden], 1)


def gru_cell_backward(gradient, workspace, has_bias):
    *gates, hidden, _ = workspace.chunk(5, 1)
    for_gates = gradient.repeat(1, 3) * torch.cat(gates, 1)
    return for_gates, for_gates * 1, gradient * hidden, None, None


def rnn(x, weights, stride, flat, hidden, cell, mode, size, projected, layers, first, p, training, *_):
    take_pointers(x, *weights)
    gates = x @ weights[0].T
    if p:
        gates = gates * torch.empty_like(gates).bernoulli_(1 - p)
    result = gates.tanh().cumsum(0)
    reserve = torch.cat([gates.flatten().view(torch.uint8), leftovers(64, dtype=torch.uint8, device=x.device)])
    return result, result[-1:].clone(), x.new_empty(0), reserve, weights[0].flatten().clone()


def rnn_backward(x, weights, stride, flat, hidden, cell, result, gradient, *rest):
    reserve = rest[-2]
    for_gates = gradient * reserve[:-64].view(x.dtype).view_as(result).cos()
    reserve.zero_()
    for_weights = [for_gates.flatten(0, 1).T @ x.flatten(0, 1), *(torch.zeros_like(each) for each in weights[1:])]
    return for_gates @ weights[0], torch.zeros_like(hidden), None, for_weights


def scaled_product(left, right, left_scale, right_scale, *_, **__):
    take_pointers(left, right)
    return (left.float() * left_scale) @ (right.float() * right_scale)


def affine_grid(theta, *sizes):
    return aten.affine_grid_generator(theta, sizes, True)


KERNELS = {
    "cudnn_batch_norm": batch_norm,
    "cudnn_batch_norm_backward": batch_norm_backward,
    "miopen_batch_norm": lambda *arguments: batch_norm(*arguments)[:3],
    "miopen_batch_norm_backward": batch_norm_backward,
    "_scaled_dot_product_efficient_attention": efficient_attention,
    "_scaled_dot_product_efficient_attention_backward": efficient_attention_backward,
    "_scaled_dot_product_flash_attention": flash_attention,
    "_scaled_dot_product_flash_attention_backward": flash_attention_backward,
    "_scaled_dot_product_cudnn_attention": cudnn_attention,
    "_scaled_dot_product_cudnn_attention_backward": cudnn_attention_backward,
    "_fused_rms_norm": rms_norm,
    "_fused_rms_norm_backward": rms_norm_backward,
    "_thnn_fused_lstm_cell": lstm_cell,
    "_thnn_fused_lstm_cell_backward_impl": lstm_cell_backward,
    "_thnn_fused_gru_cell": gru_cell,
    "_thnn_fused_gru_cell_backward": gru_cell_backward,
    "_cudnn_rnn": rnn,
    "_cudnn_rnn_backward": rnn_backward,
    "_scaled_mm": scaled_product,
    "cudnn_affine_grid_generator": affine_grid,
    "cudnn_grid_sampler": lambda x, grid: aten.grid_sampler_2d(x, grid, 0, 0, True),
    "cudnn_grid_sampler_backward": lambda x, grid, g: aten.grid_sampler_2d_backward(g, x, grid, 0, 0, True, [True] * 2),
}


def as_cudnn_batch_norm(x, mean, variance, weight, bias, training=False, momentum=0.1, eps=1e-5):
    return aten.cudnn_batch_norm(x, weight, bias, mean, variance, training, momentum, eps)[0]


def as_cudnn_attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, **_):
    if attn_mask is not None:  # as Transformers passes one when it is compiled
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale
        )
    return aten._scaled_dot_product_cudnn_attention(query, key, value, None, True, dropout_p, is_causal, scale=scale)[0]


@contextlib.contextmanager
def as_on_cuda(device):
    """Also has batch norm and attention choose those kernels. On a real device it does nothing."""
    if device.type != backend.NAME:
        yield
        return
    functions = F.batch_norm, F.scaled_dot_product_attention
    F.batch_norm, F.scaled_dot_product_attention = as_cudnn_batch_norm, as_cudnn_attention
    try:
        yield
    finally:
        F.batch_norm, F.scaled_dot_product_attention = functions


LIBRARY = torch.library.Library("aten", "IMPL")
if hasattr(torch, backend.NAME):
    for name, kernel in KERNELS.items():
        LIBRARY.impl(name, kernel, "PrivateUse1")
