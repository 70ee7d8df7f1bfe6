// Autograd doesn't hand a node the tensor that a hook has unpacked, but a shallow copy to which it adds the history.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>

namespace slimgrad::detail {

/// What a hook returns in place of the plain `tensor` so that `on_copy` is called with that copy.
at::Tensor reporting_its_copy(const at::Tensor& tensor, std::function<void(const at::Tensor&)> on_copy);

}  // namespace slimgrad::detail
