// A custom backward may return a saved tensor as a gradient.
//
// AccumulateGrad makes a gradient the leaf's `.grad`, without a copy, if nobody else holds that TensorImpl. In plain
// PyTorch a saved tensor comes back as the very TensorImpl that the program or a retained graph holds. From a hook it
// comes back as a new one on the same memory, so later accumulation would write into the program's tensor. Holding on
// to such a gradient makes AccumulateGrad copy it, as it does in plain PyTorch.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch/node.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

/// `saved` are the tensors of `node` that a hook has packed.
void hold_returned_saves(GraphNode& node, at::TensorList saved);

/// The same where the node isn't known, as in C++: `packed` is what a hook made of `tensor`.
std::shared_ptr<SavedTensor> held_if_returned(std::shared_ptr<SavedTensor> packed, const at::Tensor& tensor);

/// Lets go of those that this thread holds in vain. The end of backward lets go of the rest.
void release_returned_saves();

}  // namespace slimgrad::detail
