#include "torch/graph.h"

#include <ATen/SequenceNumber.h>
#include <ATen/ops/empty.h>
#include <ATen/record_function.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>
#include <torch/csrc/autograd/functions/tensor.h>
#include <torch/csrc/autograd/graph_task.h>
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

struct CallBeforeNode final : torch::autograd::FunctionPreHook {
  explicit CallBeforeNode(std::function<void()> callback) : callback(std::move(callback)) {}

  torch::autograd::variable_list operator()(const torch::autograd::variable_list& gradients) override {
    callback();
    return gradients;
  }

  std::function<void()> callback;
};

}  // namespace

bool accumulates_into_leaf(const GraphNode& node) {
  return node.sequence_nr() == std::numeric_limits<uint64_t>::max();
}

at::Tensor leaf_of(const GraphNode& node) {
  const auto* const accumulator = dynamic_cast<const torch::autograd::AccumulateGrad*>(&node);
  return accumulator != nullptr ? accumulator->variable : at::Tensor();
}

at::Tensor leaf_summed_at(const GraphEdge& edge) {
  if (!edge.is_valid()) return {};
  const GraphNode& node = *edge.function;
  if (node.num_outputs() != 1 || !node.next_edge(0).is_valid()) return leaf_of(node);
  at::Tensor leaf = leaf_of(*node.next_edge(0).function);
  return leaf.defined() && kind_of(node) == "ToCopy" ? leaf : at::Tensor();
}

GraphNode* node_of(const at::Tensor& result) {
  using torch::autograd::impl::grad_fn_unsafe;
  return result.is_view() ? grad_fn_unsafe(at::Tensor(result._base())) : grad_fn_unsafe(result);
}

bool is_running(GraphNode& node) {
  struct Access : GraphNode {
    static auto mutex() { return &Access::mutex_; }
  };
  return !std::unique_lock(node.*Access::mutex(), std::try_to_lock).owns_lock();
}

std::string kind_of(const GraphNode& node) {
  std::string name = node.name();
  name.resize(std::min(name.size(), name.rfind("Backward")));
  return name.substr(name.rfind(':') + 1);
}

GradientShape incoming_gradient(const GraphNode& node, size_t index) {
  const auto& metadata = node.input_metadata(index);
  if (metadata.was_default_constructed() || metadata.is_nested_tensor()) return {};
  const auto element_bytes = static_cast<int64_t>(metadata.dtype().itemsize());
  GradientShape shape{.bytes = element_bytes,
                      .is_cpu = metadata.device().is_cpu(),
                      .has_16_bits = element_bytes == 2,
                      .is_complex = c10::isComplexType(metadata.dtype().toScalarType())};
  for (const c10::SymInt& size : metadata.shape_as_dim_vector()) {
    shape.sizes.push_back(size.maybe_as_int().value_or(1));
    shape.bytes *= shape.sizes.back();
  }
  return shape;
}

GradientShape outgoing_gradient(const GraphNode& node, size_t index) {
  const GraphEdge& edge = node.next_edge(index);
  return edge.is_valid() ? incoming_gradient(*edge.function, edge.input_nr) : GradientShape();
}

GraphEdge gradient_edge_of(const at::Tensor& tensor) {
  return tensor.defined() && tensor.requires_grad() ? torch::autograd::impl::gradient_edge(tensor) : GraphEdge();
}

void set_gradient_edge(const at::Tensor& tensor, const GraphEdge& edge) {
  torch::autograd::impl::set_gradient_edge(tensor, edge);
}

const GraphNode* running_node() {
  return torch::autograd::get_current_node().get();
}

bool backward_reaches(const GraphNode& node) {
  const auto* const chosen = torch::autograd::get_current_graph_task_exec_info();
  if (chosen == nullptr || chosen->empty()) return true;
  const auto found = chosen->find(const_cast<GraphNode*>(&node));
  return found != chosen->end() && found->second.should_execute();
}

bool is_gradient_watched(GraphNode& node) {
  const auto is_ours = [](const auto& hook) { return dynamic_cast<CallBeforeNode*>(hook.get()) != nullptr; };
  if (!node.tensor_pre_hooks().empty() || !node.retains_grad_hooks().empty() || !node.post_hooks().empty() ||
      !std::ranges::all_of(node.pre_hooks(), is_ours)) {
    return true;
  }
  const auto* const chosen = torch::autograd::get_current_graph_task_exec_info();
  if (chosen == nullptr) return false;
  const auto found = chosen->find(&node);
  return found != chosen->end() && found->second.captures_ != nullptr;
}

at::Tensor with_history(const at::Tensor& tensor, const GraphEdge& edge) {
  at::Tensor alias = tensor.tensor_data();
  if (edge.is_valid()) set_gradient_edge(alias, edge);
  return alias;
}

// The engine picks a node's thread by the device of its gradient.
void run_on_backward_thread(c10::Device device, std::function<void()> work) {
  const at::Tensor gradient = at::empty({0}, at::device(device));
  const auto node = make_node<GradientSink>(gradient, /*keeps_gradient=*/false);
  before_node(*node, std::move(work));
  run_backward({node, 0}, gradient);
}

void run_backward(const GraphEdge& root, const at::Tensor& gradient) {
  torch::autograd::Engine::get_default_engine().execute({root}, {gradient}, /*keep_graph=*/false,
                                                        /*create_graph=*/false, /*accumulate_grad=*/true);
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

void before_node(GraphNode& node, std::function<void()> callback) {
  node.add_pre_hook(std::make_unique<CallBeforeNode>(std::move(callback)));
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
