// `reentrant=True` runs no backward inside backward, which would sum gradients in another order than plain PyTorch.
// It cuts the edges by which the gradient would leave the call's graph other than through an explicit input.
#include <ATen/ops/_make_dual.h>
#include <c10/core/GradMode.h>
#include <slimgrad/checkpoint.h>

#include <algorithm>
#include <unordered_set>
#include <utility>

#include "torch/forward_state.h"
#include "torch/graph.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {
namespace {

const at::Tensor& tangent_of(const at::Tensor& tensor) {
  return tensor._fw_grad(/*level=*/0);
}

void cut_edges(GraphNode& node, c10::function_ref<bool(const GraphEdge&)> is_cut);

// With `create_graph=True`, a node's saved tensors become inputs of the graph that its backward builds, and they still
// have their history. So the edges that were cut from the node reappear in that graph, and are cut there too.
void cut_again_in_backward(GraphNode& node, const std::vector<GraphEdge>& edges) {
  std::vector<WeakNodePtr> targets;
  targets.reserve(edges.size());
  for (const GraphEdge& edge : edges) targets.emplace_back(edge.function);
  after_node(node, [&node, targets = std::move(targets)](at::TensorList results, at::TensorList arguments) {
    if (!c10::GradMode::is_enabled()) return;
    std::unordered_set<const GraphNode*> cut;
    for (const auto& target : targets) {
      if (!target.expired()) cut.insert(target.lock().get());
    }
    std::unordered_set<const GraphNode*> older = cut;
    older.insert(&node);
    for (const GraphEdge& edge : node.next_edges()) older.insert(edge.function.get());
    for (const at::Tensor& argument : arguments) older.insert(gradient_edge_of(argument).function.get());
    std::vector<GraphEdge> roots;
    for (const at::Tensor& result : results) roots.push_back(gradient_edge_of(result));
    for (GraphNode* made : nodes_behind(roots, [&](const GraphNode& other) { return !older.contains(&other); })) {
      cut_edges(*made, [&](const GraphEdge& edge) { return cut.contains(edge.function.get()); });
    }
  });
}

void cut_edges(GraphNode& node, c10::function_ref<bool(const GraphEdge&)> is_cut) {
  std::vector<GraphEdge> cut;
  for (size_t i = 0; i < node.num_outputs(); ++i) {
    if (!node.next_edge(i).is_valid() || !is_cut(node.next_edge(i))) continue;
    cut.push_back(node.next_edge(i));
    redirect(node, i, {});
  }
  if (!cut.empty()) cut_again_in_backward(node, cut);
}

}  // namespace

struct GradientFence::State {
  struct Input {
    at::Tensor tensor;
    VersionCheck version;
    GraphEdge base_edge;  // a write to a view is recorded on its base
  };

  void add_input(const at::Tensor& tensor) {
    if (!tensor.defined() || !tensor.requires_grad()) return;
    gates.insert(gradient_edge_of(tensor));
    inputs.push_back(
        {tensor, VersionCheck(tensor), tensor.is_view() ? gradient_edge_of(at::Tensor(tensor._base())) : GraphEdge()});
  }

  [[nodiscard]] bool leads_to_input(const GraphEdge& edge) const {
    return edge.is_valid() && (gates.contains(edge) || leading.contains(edge.function.get()));
  }

  [[nodiscard]] at::Tensor detached_if_cut_off(const at::Tensor& output) const {
    const auto is_cut_off = [&](const at::Tensor& tensor) {
      return tensor.defined() && tensor.requires_grad() && !leads_to_input(gradient_edge_of(tensor));
    };
    const at::Tensor& tangent = tangent_of(output);
    if (!is_cut_off(output) && !is_cut_off(tangent)) return output;
    if (!tangent.defined()) return output.detach();
    return at::_make_dual(is_cut_off(output) ? output.detach() : output._fw_primal(0).clone(),
                          is_cut_off(tangent) ? tangent.detach() : tangent, /*level=*/0);
  }

  std::vector<Input> inputs;
  std::unordered_set<GraphEdge> gates;
  std::unordered_set<const GraphNode*> leading;
  GraphMark mark;
};

GradientFence::GradientFence(at::TensorList inputs) {
  if (!c10::GradMode::is_enabled() || is_transformed() || is_traced()) return;
  state_ = std::make_unique<State>();
  for (const at::Tensor& input : inputs) {
    state_->add_input(input);
    state_->add_input(tangent_of(input));
  }
  state_->mark = GraphMark();  // asking a view for its edge may have made a node
}

GradientFence::~GradientFence() = default;

std::vector<at::Tensor> GradientFence::close(std::vector<at::Tensor> outputs) {
  const std::unique_ptr<State> state = std::move(state_);
  if (!state) return outputs;
  std::vector<GraphEdge> roots;
  for (const at::Tensor& output : outputs) {
    roots.push_back(gradient_edge_of(output));
    roots.push_back(gradient_edge_of(tangent_of(output)));
  }
  for (const State::Input& input : state->inputs) {
    if (input.version.passes()) continue;
    roots.push_back(gradient_edge_of(input.tensor));
    state->gates.insert(input.base_edge);
  }

  std::unordered_set<const GraphNode*> outside;
  for (const GraphEdge& gate : state->gates) outside.insert(gate.function.get());
  const auto is_inside = [&](const GraphNode& node) { return !outside.contains(&node) && state->mark.is_new(node); };
  const auto leads_to_input = [&](const GraphEdge& edge) { return state->leads_to_input(edge); };
  // Nodes that lead to no input stay as they are: the cast of a weight, say, is shared with code outside.
  std::vector<GraphNode*> leading;
  for (GraphNode* node : nodes_behind(roots, is_inside)) {
    if (std::ranges::none_of(node->next_edges(), leads_to_input)) continue;
    state->leading.insert(node);
    leading.push_back(node);
  }
  for (GraphNode* node : leading) cut_edges(*node, [&](const GraphEdge& edge) { return !leads_to_input(edge); });
  for (at::Tensor& output : outputs) output = state->detached_if_cut_off(output);
  return outputs;
}

}  // namespace slimgrad::detail
