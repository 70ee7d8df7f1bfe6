// Fused optimisers change weights and leave their version counters as they are.
#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace slimgrad::detail {

/// How often one has stepped the tensor that begins where `weight` does. Any thread may call it.
uint64_t fused_step_count(const at::Tensor& weight);

}  // namespace slimgrad::detail
