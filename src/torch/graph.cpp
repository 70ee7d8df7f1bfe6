#include "torch/graph.h"

#include <ATen/SequenceNumber.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/utils/lambda_post_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <limits>
#include <memory>
#include <unordered_set>
#include <utility>

namespace slimgrad::detail {
namespace {

bool casts_leaf(const GraphNode& node) {
  return node.num_outputs() == 1 && node.next_edge(0).is_valid() &&
         accumulates_into_leaf(*node.next_edge(0).function) && node.name() == "ToCopyBackward0";
}

}  // namespace

bool accumulates_into_leaf(const GraphNode& node) {
  return node.sequence_nr() == std::numeric_limits<uint64_t>::max();
}

GraphEdge gradient_edge_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() ? torch::autograd::impl::gradient_edge(tensor) : GraphEdge();
}

GraphMark::GraphMark() : sequence_nr_(at::sequence_number::peek()), thread_id_(at::RecordFunction::currentThreadId()) {}

bool GraphMark::is_new(const GraphNode& node) const {
  if (accumulates_into_leaf(node)) return false;
  return node.thread_id() != thread_id_ || node.sequence_nr() >= sequence_nr_ || casts_leaf(node);
}

std::vector<GraphNode*> nodes_behind(c10::ArrayRef<GraphEdge> roots, c10::function_ref<bool(const GraphNode&)> enter) {
  std::vector<GraphNode*> order;
  std::unordered_set<GraphNode*> seen;
  std::vector<std::pair<GraphNode*, size_t>> path;  // with each node's next edge; recursion would overflow
  const auto visit = [&](const GraphEdge& edge) {
    GraphNode* node = edge.function.get();
    if (node != nullptr && seen.insert(node).second && enter(*node)) path.emplace_back(node, 0);
  };
  for (const GraphEdge& root : roots) {
    visit(root);
    while (!path.empty()) {
      auto& [node, index] = path.back();
      if (index < node->num_outputs()) {
        visit(node->next_edge(index++));
      } else {
        order.push_back(node);
        path.pop_back();
      }
    }
  }
  return order;
}

void redirect(GraphNode& node, size_t index, const GraphEdge& edge) {
  node.next_edges()[index] = edge;
  // A write to a view wraps the operator's own node, whose edges after the first must stay equal to the wrapper's.
  const auto* wrapper = dynamic_cast<torch::autograd::CopySlices*>(&node);
  if (wrapper != nullptr && wrapper->fn && index > 0) wrapper->fn->next_edges()[index] = edge;
}

void after_node(GraphNode& node, std::function<void(at::TensorList, at::TensorList)> callback) {
  using torch::autograd::variable_list;
  node.add_post_hook(std::make_unique<torch::autograd::utils::LambdaPostHook>(
      [callback = std::move(callback)](const variable_list& results, const variable_list& arguments) {
        callback(results, arguments);
        return results;
      }));
}

GradientSink::GradientSink(const at::Tensor& like, bool keeps_gradient) : keeps_gradient_(keeps_gradient) {
  add_input_metadata(like);
}

torch::autograd::variable_list GradientSink::apply(torch::autograd::variable_list&& gradients) {
  if (keeps_gradient_) gradient_ = std::move(gradients[0]);
  return {};
}

void attach_sink(const at::Tensor& tensor) {
  torch::autograd::impl::set_gradient_edge(tensor, {make_node<GradientSink>(tensor, false), 0});
}

}  // namespace slimgrad::detail
