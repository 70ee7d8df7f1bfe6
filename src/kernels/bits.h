// One bit an element. Bits are in memory order, and live in 1-D uint8 tensors on the device of what they describe.
// The memory order of a tensor with gaps or overlaps is that of its `empty_like`.
//
// Dense tensors go through SIMD loops on the CPU and through CUDA kernels where those are in use, and all others
// through ATen operators. Nothing here is differentiable.
#pragma once

#include <ATen/core/Tensor.h>

#include <utility>

#include "kernels/geometry.h"

namespace slimgrad::detail {

/// Packs `x > 0` into one bit an element. NaN counts as positive, as in ReLU's backward.
at::Tensor pack_positive(const at::Tensor& x);

/// The first `count` bits as a 1-D tensor of zeros and ones.
at::Tensor unpack_bits(const at::Tensor& bits, int64_t count, at::ScalarType dtype);

/// The bits as zeros and ones in a tensor of a dense `geometry`.
at::Tensor unpack_bits(const at::Tensor& bits, const Geometry& geometry);

/// `relu(x)` and its `pack_positive`, in one pass.
std::pair<at::Tensor, at::Tensor> relu_and_pack(const at::Tensor& x, bool in_place);

/// Whether `x` is a dense CPU tensor whose elements lie in the order of bits that were packed from `geometry`.
bool lines_up(const at::Tensor& x, const Geometry& geometry);

/// `bit ? x : 0`, for an `x` that `lines_up`.
at::Tensor select_by_bits(const at::Tensor& x, const at::Tensor& bits);

/// `x * (bit ? factor : 0)`, for an `x` that `lines_up` and a `factor` that its type holds exactly.
at::Tensor multiply_by_bits(const at::Tensor& x, const at::Tensor& bits, double factor, bool in_place);

/// ReLU's and fused dropout's backward in one CUDA kernel, from bits that were packed from `geometry`. Undefined where
/// no kernel serves `grad`, or it is laid out otherwise.
at::Tensor relu_backward_cuda(const at::Tensor& grad, const at::Tensor& bits, const Geometry& geometry);
at::Tensor dropout_backward_cuda(const at::Tensor& grad, const at::Tensor& bits, const Geometry& geometry,
                                 double scale);

/// `pack_positive` and `unpack_bits` in ATen operators, for any device and type.
at::Tensor pack_positive_aten(const at::Tensor& x);
at::Tensor unpack_bits_aten(const at::Tensor& bits, int64_t count, at::ScalarType dtype);

}  // namespace slimgrad::detail
