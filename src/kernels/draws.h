#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <optional>

#include "kernels/geometry.h"

namespace slimgrad::detail {

/// The bits of `geometry.empty().bernoulli_(p, generator)`, for a dense geometry. The generator ends where that call
/// leaves it.
at::Tensor draw_bits(const Geometry& geometry, double p, const std::optional<at::Generator>& generator);

/// `draw_bits` by that very call, for any device and any build of PyTorch.
at::Tensor draw_bits_aten(const Geometry& geometry, double p, const std::optional<at::Generator>& generator);

}  // namespace slimgrad::detail
