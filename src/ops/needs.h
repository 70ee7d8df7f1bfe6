// How much of a saved tensor PyTorch's own backward formulas read.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace slimgrad::detail {

enum class Need {
  kShape,   ///< Sizes, strides and type: uninitialised memory can stand in.
  kSign,    ///< Whether each element is positive: zeros and ones can stand in.
  kValues,  ///< All of it.
};

/// What `op`'s backward, and the backward of that, needs of `saved`, which autograd is saving for this call.
/// `saved` is the very tensor in `arguments` if it is an input.
Need need_of(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments, const at::Tensor& saved);

}  // namespace slimgrad::detail
