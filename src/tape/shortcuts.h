// Replays that skip work whose results are still at hand.
#pragma once

#include <ATen/core/stack.h>

namespace slimgrad::detail {

/// Replaces the arguments of `native_batch_norm` with its results, given the batch statistics that it returned before.
/// It returns false, and changes nothing, where the bits might differ.
bool normalize_with_statistics(torch::jit::Stack& stack, const at::Tensor& mean, const at::Tensor& inverse_deviation);

}  // namespace slimgrad::detail
