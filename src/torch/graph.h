// Walking and rewiring autograd's graph.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "torch/node.h"

namespace slimgrad::detail {

bool accumulates_into_leaf(const GraphNode& node);

/// The leaf into which `node` accumulates, or an undefined tensor.
at::Tensor leaf_of(const GraphNode& node);

/// The leaf whose gradient is summed at `edge`, directly or before a cast that autocast shares among the leaf's uses.
at::Tensor leaf_summed_at(const GraphEdge& edge);

/// The node that the last operator gave `result`, or null. Unlike `grad_fn()`, it never makes one for a view, which
/// would change the order of backward.
GraphNode* node_of(const at::Tensor& result);

/// Whether some thread is in the formula of one of PyTorch's own nodes.
bool is_running(GraphNode& node);

/// "Addmm" for AddmmBackward0.
std::string kind_of(const GraphNode& node);

struct GradientShape {
  at::DimVector sizes;
  int64_t bytes = 0;  ///< Zero where there is no such gradient, or its size isn't known.
  bool is_cpu = false;
  bool has_16_bits = false;
  bool is_complex = false;
};

/// Of the gradient that `node` takes, or gives, at `index`.
GradientShape incoming_gradient(const GraphNode& node, size_t index);
GradientShape outgoing_gradient(const GraphNode& node, size_t index);

/// Where the gradient of `tensor` goes. Not valid if it needs none.
GraphEdge gradient_edge_of(const at::Tensor& tensor);

/// Makes `edge` the history of `tensor`.
void set_gradient_edge(const at::Tensor& tensor, const GraphEdge& edge);

/// The node that backward is running on this thread, or null.
const GraphNode* running_node();

/// Whether the running backward computes a gradient for `node`. One by chosen inputs leaves out what doesn't reach
/// them.
bool backward_reaches(const GraphNode& node);

/// Whether anyone looks at the gradient that goes into `node`: a hook, `retain_grad`, or the running backward's caller.
bool is_gradient_watched(GraphNode& node);

/// The same elements and version counter as `tensor`, with the history `edge`, or with none if that isn't valid.
at::Tensor with_history(const at::Tensor& tensor, const GraphEdge& edge);

/// Calls `work` on the thread that runs `device`'s part of every backward, and waits for it.
void run_on_backward_thread(c10::Device device, std::function<void()> work);

/// Runs a backward from `root`, which accumulates into leaves and frees the graph.
void run_backward(const GraphEdge& root, const at::Tensor& gradient);

/// Tells the nodes that were made after its construction from those made before.
class GraphMark {
 public:
  GraphMark();

  /// Sequence numbers say nothing of other threads' nodes, which count as new. So does the cast of a leaf, which
  /// autocast may have had in its cache.
  [[nodiscard]] bool is_new(const GraphNode& node) const;

 private:
  uint64_t sequence_nr_;
  uint64_t thread_id_;
};

/// The nodes that `roots` reach through nodes for which `enter` holds, each after all that it reaches.
std::vector<GraphNode*> nodes_behind(c10::ArrayRef<GraphEdge> roots, c10::function_ref<bool(const GraphNode&)> enter);

/// Sends the gradient that leaves `node` at `index` to `edge`. If that isn't valid, the gradient isn't computed.
void redirect(GraphNode& node, size_t index, const GraphEdge& edge);

/// `callback` runs each time that `node` is about to.
void before_node(GraphNode& node, std::function<void()> callback);

/// `callback(results, arguments)` runs each time that `node` has.
void after_node(GraphNode& node, std::function<void(at::TensorList, at::TensorList)> callback);

/// A dead end for the gradient of one tensor.
class GradientSink final : public GraphNode {
 public:
  GradientSink(const at::Tensor& like, bool keeps_gradient);
  [[nodiscard]] std::string name() const override { return "slimgrad::GradientSink"; }

  /// What arrived last, if it is kept.
  at::Tensor take_gradient() { return std::move(gradient_); }

 private:
  torch::autograd::variable_list apply(torch::autograd::variable_list&& gradients) override;

  bool keeps_gradient_;
  at::Tensor gradient_;
};

/// Makes a tensor without history need a gradient, which goes nowhere. Unlike a leaf, it may be written in place.
void attach_sink(const at::Tensor& tensor);

}  // namespace slimgrad::detail
