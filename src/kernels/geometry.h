// What is left of a tensor when its values are dropped.
#pragma once

#include <ATen/Dispatch.h>
#include <ATen/ExpandUtils.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_strided.h>

/// Runs a lambda with `scalar_t` set, for a type that `is_kernel_type`.
#define SLIMGRAD_DISPATCH(dtype, ...) \
  AT_DISPATCH_FLOATING_TYPES_AND2(at::kBFloat16, at::kHalf, dtype, "slimgrad", __VA_ARGS__)

namespace slimgrad::detail {

inline bool is_kernel_type(at::ScalarType dtype) {
  return dtype == at::kFloat || dtype == at::kDouble || dtype == at::kBFloat16 || dtype == at::kHalf;
}

struct Geometry {
  at::DimVector sizes;
  at::DimVector strides;
  at::TensorOptions options;

  static Geometry of(const at::Tensor& x) {
    return {at::DimVector(x.sizes()), at::DimVector(x.strides()), x.options()};
  }

  /// That of `empty_like(x)`: the same order of dimensions, without gaps or overlaps.
  static Geometry dense(const at::Tensor& x) {
    Geometry geometry = of(x);
    if (!x.is_non_overlapping_and_dense()) {
      geometry.strides = at::DimVector(at::IntArrayRef(at::infer_dense_strides(x.sizes(), x.strides())));
    }
    return geometry;
  }

  [[nodiscard]] int64_t numel() const { return c10::multiply_integers(sizes); }
  [[nodiscard]] at::ScalarType dtype() const { return options.dtype().toScalarType(); }
  [[nodiscard]] at::Tensor empty() const { return at::empty_strided(sizes, strides, options); }
};

}  // namespace slimgrad::detail
