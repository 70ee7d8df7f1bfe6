// Matrix products of the shapes that tiles have.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimgrad::detail::tiles {

/// `left @ right`, for matrices or batches of them. On the CPU, BLAS would copy a large weight into a layout of its
/// own for a few rows, which takes longer than their arithmetic.
at::Tensor product_of(const at::Tensor& left, const at::Tensor& right);

/// Adds `left @ right` to `sum`. If that has a wider type, the product isn't rounded to the factors' type first.
void add_product(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right);

/// Adds `gradient` to `sum`, summed over the dimensions that `sum` is broadcast along, in float32 or better.
void add_bias_gradient(const at::Tensor& sum, const at::Tensor& gradient);

}  // namespace slimgrad::detail::tiles
