// A replay of batch norm that skips the batch statistics, where those are still in memory.
#pragma once

#include <ATen/core/stack.h>

namespace slimgrad::detail {

/// Replaces the arguments of `native_batch_norm` with its results, given the batch statistics that it returned before.
/// It returns false, and changes nothing, where the bits might differ.
bool normalize_with_statistics(torch::jit::Stack& stack, at::TensorList statistics);

}  // namespace slimgrad::detail
