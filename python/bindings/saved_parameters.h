// Letting a custom function's backward see the Python attributes of a parameter that it saved inside a checkpoint.
//
// Whatever a saved-tensor hook returns for a tensor that needs a gradient, autograd wraps in a new tensor, which has no
// attributes. A parameter is alive anyway, so we save it again, without a hook.
#pragma once

#include "torch/graph.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::python {

/// For the custom functions that were called since `mark` and lead to `outputs`. The caller holds the GIL.
void keep_saved_parameters(const std::vector<at::Tensor>& outputs, const detail::GraphMark& mark);

/// What one of our hooks made of the variable, or null.
const detail::SavedTensor* saved_tensor_in(const detail::AutogradSavedVariable& variable);

}  // namespace slimgrad::python
