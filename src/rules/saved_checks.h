// A substitute saves less than PyTorch's operator. These make its backward notice what PyTorch's would have.
#pragma once

#include <ATen/core/Tensor.h>

namespace slimgrad::detail {

/// The backward of `result` will raise PyTorch's error if `input` has been changed in place by then.
void check_version_before_backward(const at::Tensor& input, const at::Tensor& result);

/// The same, and it also raises after a write that autograd can't see, which would change PyTorch's gradient and not
/// the substitute's. `input` is on the CPU, and is kept alive. `role` names it in the error.
void check_contents_before_backward(const at::Tensor& input, const char* role, const at::Tensor& result);

}  // namespace slimgrad::detail
