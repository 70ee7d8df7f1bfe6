// Running a chain tile by tile, forward and backward.
//
// Each tile builds a small graph of PyTorch's own nodes, which is run and freed before the next tile. Where that graph
// reaches an input, its gradient is added to a sum of the input's size.
#pragma once

#include "tiles/tiling.h"

namespace slimgrad::detail::tiles {

/// The gradient of each expression that is a key. None flows on through such an expression.
using GradientSums = ska::flat_hash_map<const Expression*, at::Tensor>;

/// Zeros for the gradient of `expression`, laid out like `like` if that is defined.
at::Tensor start_sum(const Expression& expression, const at::Tensor& like, c10::Device device);

/// With `sums`, the reduction must be a sum, and its gradients are computed in the same pass.
at::Tensor run_forward(const Chain& chain, const Tiling& tiling, at::TensorList inputs, c10::Device device,
                       const GradientSums* sums = nullptr);

/// `gradient` is that of the reduction's result.
void run_backward(const Chain& chain, const Tiling& tiling, at::TensorList inputs, const at::Tensor& gradient,
                  const GradientSums& sums);

/// The gradient of `tile` of the chain's root, from that of the reduction's result. It is differentiable.
at::Tensor gradient_of_tile(const Chain& chain, const Box& tile, at::TensorList inputs, const at::Tensor& gradient);

/// Computes each expression whole, with ordinary operators. `take` may put another tensor in the place of a result.
at::Tensor run_whole(const Chain& chain, at::TensorList inputs,
                     c10::function_ref<at::Tensor(const Expression&, at::Tensor)> take);

}  // namespace slimgrad::detail::tiles
