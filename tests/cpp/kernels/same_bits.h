#pragma once

#include <torch/types.h>

#include <cmath>
#include <limits>

namespace slimgrad::kernel_testing {

/// Normal numbers, with NaNs, infinities, zeros and denormals among them.
inline at::Tensor awkward_values(at::IntArrayRef sizes, at::ScalarType dtype) {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  const auto odd = torch::tensor({std::nan(""), kInfinity, -kInfinity, 0.0, -0.0, 1e-40, -1e-40, 1e-7}, at::kDouble);
  const auto normal = torch::randn(sizes, at::kDouble);
  return torch::where(torch::rand(sizes) < 0.3, odd.take(torch::randint(odd.numel(), sizes, at::kLong)), normal)
      .to(dtype);
}

/// `torch::equal`, except that it tells zero from minus zero and takes NaN to equal NaN. Undefined tensors are equal.
inline bool same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (!a.defined() || !b.defined()) return a.defined() == b.defined();
  if (a.scalar_type() != b.scalar_type() || a.sizes() != b.sizes()) return false;
  return ((a.eq(b) & a.signbit().eq(b.signbit())) | (a.isnan() & b.isnan())).all().item<bool>();
}

}  // namespace slimgrad::kernel_testing
