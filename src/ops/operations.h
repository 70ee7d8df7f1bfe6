// Each operation as a `Substitute`: it takes the arguments of the ATen operator that it is named after.
#pragma once

#include <ATen/core/stack.h>

#include <cstddef>

namespace slimgrad::detail {

/// Replaces the arguments on top of `stack` with the results and returns true, or leaves them and returns false where
/// nothing would be saved. The work is done by `slimgrad::` operators, which a tape can record like any other.
using Substitute = bool (*)(torch::jit::Stack& stack);

bool substitute_convolution(torch::jit::Stack& stack);
bool substitute_batch_norm(torch::jit::Stack& stack);
bool substitute_relu(torch::jit::Stack& stack, bool in_place);
bool substitute_dropout(torch::jit::Stack& stack, bool in_place);
bool substitute_native_dropout(torch::jit::Stack& stack);
bool substitute_max_pool(torch::jit::Stack& stack, size_t dims, bool with_indices);
bool substitute_cross_entropy(torch::jit::Stack& stack);

/// Whether dropout has anything to save.
bool draws_a_mask(const at::Tensor& input, double p);

/// Whether `slimgrad::apply_fused_mask` computes, from these arguments alone, the bits of PyTorch's fused dropout.
bool can_recompute_fused_dropout(const at::Tensor& self, at::IntArrayRef mask_strides, double p);

/// Declines the shapes for which keeping the logits could raise the peak.
bool substitute_large_cross_entropy(torch::jit::Stack& stack);

}  // namespace slimgrad::detail
