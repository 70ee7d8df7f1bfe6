// Measuring what one node of autograd's graph allocates, by running its formula.
//
// Note [Probing a node]
// PyTorch has hundreds of backward formulas, and their kernels take workspaces that depend on the machine. A table can
// only guess at them, and a guess either refuses a budget that would do or accepts one that is then exceeded. So where
// one node may decide that, its formula is run once before backward, and the results are thrown away. Only nodes of
// PyTorch's own operators are run: they have no side effects, and their hooks are called by the engine and not by them.
// The best time is just before the next operator. The program has let go of the inputs and still has the results, so
// memory looks as it will in the node's backward.
#pragma once

#include <c10/util/FunctionRef.h>

#include <optional>
#include <vector>

#include "torch/node.h"

namespace slimgrad::detail {

struct NodeBytes {
  /// The most that the formula held at once, beside its incoming gradients and what it had saved.
  int64_t peak_bytes = 0;
  /// By outgoing edge. Empty if the formula was stopped, and `peak_bytes` is then a lower bound.
  std::vector<int64_t> result_bytes;

  [[nodiscard]] bool is_whole() const { return !result_bytes.empty(); }
};

/// Nothing if the formula fails. An undefined gradient in `incoming` is made up. On the CPU, the formula is stopped at
/// the first allocation for which `has_room` says no.
std::optional<NodeBytes> probe_node(GraphNode& node, std::vector<at::Tensor> incoming, c10::Device device,
                                    c10::function_ref<bool(int64_t bytes)> has_room);

/// Whether this thread is in `probe_node`.
bool is_probing();

/// Whether zeros can stand in for the integers and masks that the node being probed has saved.
bool probe_takes_zeros_as_indices();

/// A saved tensor that isn't in memory is stood in for by one of `bytes`, which are no part of the measurement.
void note_stand_in_for_probe(int64_t bytes);

/// Runs `evict`, which makes room, so that this thread's probe, if there is one, measures as if nothing had been freed.
void hide_from_probe(c10::function_ref<void()> evict);

}  // namespace slimgrad::detail
