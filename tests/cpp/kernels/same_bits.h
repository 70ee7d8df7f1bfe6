#pragma once

#include <torch/types.h>

namespace slimgrad::kernel_testing {

/// `torch::equal`, except that it tells zero from minus zero and takes NaN to equal NaN. Undefined tensors are equal.
inline bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) return a.defined() == b.defined();
  if (a.scalar_type() != b.scalar_type() || a.sizes() != b.sizes()) return false;
  return ((a.eq(b) & a.signbit().eq(b.signbit())) | (a.isnan() & b.isnan())).all().item<bool>();
}

}  // namespace slimgrad::kernel_testing
