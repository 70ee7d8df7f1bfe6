// One bit an element. Bits are in memory order, and live in 1-D uint8 tensors on the device of what they describe.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimgrad::detail {

/// Packs `x > 0` into one bit an element. NaN counts as positive, as in ReLU's backward.
at::Tensor pack_positive(const at::Tensor& x);

/// The first `count` bits as a 1-D tensor of zeros and ones.
at::Tensor unpack_bits(const at::Tensor& bits, int64_t count, at::ScalarType dtype);

}  // namespace slimgrad::detail
