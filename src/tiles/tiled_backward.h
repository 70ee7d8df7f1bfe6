// The nodes of deferred tensors, and of the results that are computed from them in tiles.
//
// Note [Hooks on deferred tensors]
// Each deferred tensor has a node of its own, and a result's node has edges to all of those and to the chain's inputs.
// Backward normally sends gradients straight to the inputs, and nothing along the other edges. Where a hook,
// `retain_grad` or `autograd.grad` waits for a deferred tensor's gradient, that one is gathered whole and sent to its
// node, which goes on from there. This is decided in backward, since hooks may be added after the loss.
#pragma once

#include <torch/csrc/autograd/saved_variable.h>

#include "rules/cost.h"
#include "tiles/held_input.h"
#include "tiles/tiling.h"

namespace slimgrad::detail::tiles {

/// A chain, with the tensors of its inputs.
struct BoundChain {
  Chain chain;
  HeldInputs inputs;
  Room room;
  c10::Device device;

  BoundChain(ExpressionPtr root, Reduction reduction, const HeldInputs& among, Room room, c10::Device device);
  [[nodiscard]] std::vector<at::Tensor> tensors() const;
};

/// A chain in tiles, as the scope sees it: one operator that saves its inputs, and can be replayed.
struct TiledOperator {
  at::TensorList inputs;
  c10::function_ref<at::Tensor()> run;
  std::function<void(torch::jit::Stack&)> rerun;
  Cost cost;

  /// The scope sets this. It returns what `run` does.
  static inline at::Tensor (*record)(const TiledOperator& call) = nullptr;
};

/// The history for a deferred tensor whose expression is the chain's root.
GraphEdge make_deferred_node(const BoundChain& bound);

/// The expression has been computed whole after all, with the history `edge`. Its node passes gradients on to that.
void bypass_deferred_node(const Expression& expression, const GraphEdge& edge);

/// The reduction's result, with its history.
at::Tensor run_in_tiles(const BoundChain& bound, Tiling tiling);

}  // namespace slimgrad::detail::tiles
