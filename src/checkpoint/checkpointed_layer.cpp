// Note [Backward by hand]
// `backward(grad_output)` may come after the program has dropped the layer's output. Holding the graph for that case
// would also hold the graph of everything before the layer, with all its saved tensors, after any forward that has no
// backward. So a layer refers to its graph weakly, and holds only its input and what a second run needs. If the graph
// has gone, `backward` runs the layer again to build another, and checks that the output is the same.
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <slimgrad/checkpointed_layer.h>

#include <algorithm>
#include <mutex>
#include <optional>
#include <ostream>
#include <string>
#include <utility>

#include "checkpoint/region.h"
#include "torch/autograd_state.h"
#include "torch/forward_state.h"
#include "torch/graph.h"

namespace slimgrad {
namespace detail {

namespace {

/// The part of autograd's graph that lies between a layer's input and its output.
struct LayerGraph {
  GraphMark mark;
  GraphEdge input;
  GraphEdge output;

  [[nodiscard]] std::vector<GraphNode*> nodes() const {
    return nodes_behind(output,
                        [&](const GraphNode& node) { return &node != input.function.get() && mark.is_new(node); });
  }

  [[nodiscard]] bool depends_on_input_alone() const {
    const auto is_inside = [&](const GraphEdge& edge) {
      return !edge.is_valid() || edge == input || mark.is_new(*edge.function);
    };
    return is_inside(output) && std::ranges::all_of(nodes(), [&](const GraphNode* node) {
             return std::ranges::all_of(node->next_edges(), is_inside);
           });
  }

  /// Runs autograd from the output, with the edges into the input led to `sink`.
  void backward(const at::Tensor& grad_output, const NodePtr<GradientSink>& sink) const {
    const GraphEdge to_sink(sink, 0);
    std::vector<std::pair<GraphNode*, size_t>> redirected;
    const auto restore = c10::make_scope_exit([&] {
      for (const auto& [node, index] : redirected) redirect(*node, index, input);
    });
    for (GraphNode* node : nodes()) {
      for (size_t i = 0; sink && input.is_valid() && i < node->num_outputs(); ++i) {
        if (node->next_edge(i) != input) continue;
        redirect(*node, i, to_sink);
        redirected.emplace_back(node, i);
      }
    }
    if (output.is_valid()) run_backward(output == input ? to_sink : output, grad_output);
  }
};

/// Lives as long as the node of a layer's output. Afterwards, nothing needs the graph that computed the input.
class DetachInputsWithGraph {
 public:
  explicit DetachInputsWithGraph(const std::shared_ptr<Region>& region) : region_(region) {}
  ~DetachInputsWithGraph() {
    try {
      if (const auto region = region_.lock()) region->detach_inputs();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the input then only keeps its history
    }
  }
  DetachInputsWithGraph(const DetachInputsWithGraph&) = delete;
  DetachInputsWithGraph& operator=(const DetachInputsWithGraph&) = delete;

 private:
  std::weak_ptr<Region> region_;
};

// A selected layer holds a checkpoint and recomputes it even if it saves nothing, so that its statistics don't depend
// on which operators it happens to use.
void hold_until_backward(std::shared_ptr<Region> region, GraphNode& output) {
  after_node(output, [region = std::move(region)](at::TensorList, at::TensorList) mutable {
    if (!region) return;
    region->recompute();
    if (!backward_keeps_graph()) region.reset();
  });
}

}  // namespace

/// An edge that doesn't keep its node alive.
class WeakEdge {
 public:
  WeakEdge() = default;
  explicit WeakEdge(const GraphEdge& edge) : index_(edge.input_nr) {
    if (edge.is_valid()) node_.emplace(edge.function);
  }

  [[nodiscard]] bool was_valid() const { return node_.has_value(); }
  [[nodiscard]] GraphEdge lock() const { return node_ ? GraphEdge(node_->lock(), index_) : GraphEdge(); }

 private:
  std::optional<WeakNodePtr> node_;
  uint32_t index_ = 0;
};

/// What a backward by hand needs of a forward. See Note [Backward by hand].
struct PendingForward {
  LayerFunction function;
  std::shared_ptr<Region> region;  // null where the forward can't run again
  std::optional<Checksum> output_checksum;
  GraphMark mark;
  WeakEdge input;
  WeakEdge output;
  NodePtr<GradientSink> sink;  // null if the input can have no gradient
  at::DimVector input_sizes;
  at::DimVector output_sizes;
  at::TensorOptions input_options;
  bool wrote_to_view = false;

  [[nodiscard]] LayerGraph rebuild_graph() const {
    TORCH_CHECK(region,
                "slimgrad.CheckpointedLayer.backward: the last forward's graph went with its output, and a forward "
                "under saved-tensor hooks or with dual tensors can't be run again. Keep the output until backward.");
    LayerGraph graph;
    at::Tensor result;
    region->run_again([&](const std::vector<at::Tensor>& inputs) {
      graph.input = gradient_edge_of(inputs[0]);
      result = function(inputs[0]);
      graph.output = gradient_edge_of(result);
    });
    TORCH_CHECK(result.defined() && checksum_of_elements(result) == output_checksum,
                "slimgrad.CheckpointedLayer.backward: the last forward's graph went with its output, and running the "
                "layer again gave another result. Leave the layer unchanged until backward, or keep the output.");
    return graph;
  }

  [[nodiscard]] at::Tensor backward(const at::Tensor& grad_output) const {
    const LayerGraph first{mark, input.lock(), output.lock()};
    (output.was_valid() && !first.output.is_valid() ? rebuild_graph() : first).backward(grad_output, sink);
    if (!sink) return {};
    at::Tensor gradient = sink->take_gradient();
    return gradient.defined() ? gradient : at::zeros(input_sizes, input_options);
  }
};

struct LayerState::Shared {
  // The caller destroys the old forward, outside the lock, since that may take the GIL.
  std::shared_ptr<PendingForward> exchange(std::shared_ptr<PendingForward> forward) {
    const std::scoped_lock lock(mutex);
    return std::exchange(pending, std::move(forward));
  }

  std::shared_ptr<PendingForward> last() {
    const std::scoped_lock lock(mutex);
    return pending;
  }

  const std::shared_ptr<RegionCounters> counters = std::make_shared<RegionCounters>();
  std::mutex mutex;
  std::shared_ptr<PendingForward> pending;
};

LayerState::LayerState() : shared_(std::make_shared<Shared>()) {}

at::Tensor LayerState::forward(const LayerFunction& function, const at::Tensor& input, int64_t layer_idx,
                               const CheckpointConfig& config) {
  TORCH_CHECK_VALUE(input.defined(), "slimgrad.CheckpointedLayer.forward: the input is undefined. Pass a tensor.");
  const bool selected = config.should_checkpoint(layer_idx);
  const bool is_repeat = is_recomputing();  // within an outer checkpoint, whose first run was the forward
  if (!is_repeat) clear();
  if (!c10::GradMode::is_enabled() || is_transformed() || is_traced()) return function(input);

  // Nobody can tell yet whether `backward` will ask for the gradient of an input that needs none.
  const bool stands_in = !input.requires_grad() && (input.is_floating_point() || input.is_complex()) &&
                         !input.is_inference() && !has_dual_level();
  const at::Tensor x = stands_in ? input.detach() : input;
  if (stands_in) attach_sink(x);
  LayerGraph graph{.input = gradient_edge_of(x)};
  const auto pending = std::make_shared<PendingForward>(PendingForward{.function = function, .mark = graph.mark});
  pending->input = WeakEdge(graph.input);
  if (x.requires_grad()) pending->sink = make_node<GradientSink>(x, /*keeps_gradient=*/true);
  if (!x.is_nested()) pending->input_sizes = x.sizes();
  pending->input_options = x.options();
  const VersionCheck version(x);

  at::Tensor output;
  const auto first = [&] { output = function(x); };
  // Under someone's hooks, storing the input of an unselected layer would be one more tensor for them to pack.
  if (selected || !has_saved_tensor_hook()) {
    const RegionOptions options{.cpu_offload = selected && config.cpu_offload,
                                .keeps_saved = !selected,
                                .counters = selected && !is_repeat ? shared_->counters : nullptr};
    const auto again = [function](const std::vector<at::Tensor>& inputs) { function(inputs[0]); };
    pending->region = Region::run(x, first, again, options);
  } else {
    first();
  }
  TORCH_CHECK_VALUE(output.defined(), "slimgrad.CheckpointedLayer.forward: the function of layer ", layer_idx,
                    " returned an undefined tensor. Return one tensor.");
  graph.output = gradient_edge_of(output);
  pending->output = WeakEdge(graph.output);
  if (!output.is_nested()) pending->output_sizes = output.sizes();
  pending->wrote_to_view = x.requires_grad() && x.is_view() && !version.passes();

  if (!is_repeat) {
    const std::shared_ptr<Region>& region = pending->region;
    if (region) pending->output_checksum = checksum_of_elements(output);
    shared_->exchange(pending);
    const auto detacher = std::make_shared<DetachInputsWithGraph>(region);
    if (output.grad_fn() && graph.mark.is_new(*output.grad_fn())) {
      if (selected && region && region->is_empty()) hold_until_backward(region, *output.grad_fn());
      after_node(*output.grad_fn(),
                 [shared = std::weak_ptr(shared_), forward = std::weak_ptr(pending), detacher](auto, auto) {
                   const auto state = shared.lock();
                   if (!state || backward_keeps_graph()) return;
                   if (state->last() == forward.lock()) state->exchange(nullptr);  // autograd has used it up
                 });
    }
  }
  return stands_in && graph.depends_on_input_alone() ? output.detach() : output;
}

at::Tensor LayerState::backward(const at::Tensor& grad_output) {
  const auto pending = shared_->last();
  TORCH_CHECK(pending,
              "slimgrad.CheckpointedLayer.backward: there is no forward to differentiate. Call forward, in grad mode, "
              "before each backward.");
  TORCH_CHECK(grad_output.defined(), "slimgrad.CheckpointedLayer.backward: grad_output is undefined. Pass a tensor.");
  TORCH_CHECK(grad_output.sizes() == at::IntArrayRef(pending->output_sizes),
              "slimgrad.CheckpointedLayer.backward: grad_output has shape ", grad_output.sizes(),
              ". Pass one of the shape of the last output, ", at::IntArrayRef(pending->output_sizes), ".");
  TORCH_CHECK(!pending->wrote_to_view,
              "slimgrad.CheckpointedLayer.backward: the layer wrote in place to its input, a view, whose gradient "
              "autograd merges with that of its base. Pass forward a clone.");
  clear();
  return pending->backward(grad_output);
}

void LayerState::clear() {
  shared_->exchange(nullptr);
}

CheckpointStats LayerState::stats() const {
  const RegionCounters& counters = *shared_->counters;
  return {counters.held, counters.recomputed, counters.last_saved_bytes};
}

void check_layer_index(int64_t layer_idx) {
  TORCH_CHECK_VALUE(layer_idx >= 0, "slimgrad.CheckpointedLayer: layer_idx is ", layer_idx, ". Count layers from 0.");
}

}  // namespace detail

CheckpointConfig CheckpointConfig::every_n(int64_t n) {
  TORCH_CHECK_VALUE(n >= 1, "slimgrad.CheckpointConfig.every_n: n is ", n,
                    ". Pass 1 or more, or use none() to checkpoint no layer.");
  return {.strategy = CheckpointStrategy::EveryN, .interval = n};
}

CheckpointConfig CheckpointConfig::selective(std::vector<int64_t> indices) {
  for (const int64_t index : indices) {
    TORCH_CHECK_VALUE(index >= 0, "slimgrad.CheckpointConfig.selective: an index is ", index, ". Count layers from 0.");
  }
  return {.strategy = CheckpointStrategy::Selective, .checkpoint_layers = std::move(indices)};
}

bool CheckpointConfig::should_checkpoint(int64_t layer_idx) const {
  if (strategy == CheckpointStrategy::EveryN) {
    TORCH_CHECK_VALUE(interval >= 1, "slimgrad.CheckpointConfig: interval is ", interval, ". Set it to 1 or more.");
    return layer_idx % interval == 0;
  }
  if (strategy == CheckpointStrategy::Selective) {
    return std::ranges::find(checkpoint_layers, layer_idx) != checkpoint_layers.end();
  }
  return strategy == CheckpointStrategy::All;
}

CheckpointStats operator+(const CheckpointStats& a, const CheckpointStats& b) {
  return {a.num_checkpoints + b.num_checkpoints, a.recompute_count + b.recompute_count,
          a.memory_saved_bytes + b.memory_saved_bytes};
}

std::ostream& operator<<(std::ostream& stream, const CheckpointStats& stats) {
  return stream << "CheckpointStats(num_checkpoints=" << stats.num_checkpoints
                << ", recompute_count=" << stats.recompute_count << ", memory_saved_bytes=" << stats.memory_saved_bytes
                << ")";
}

CheckpointedLayerImpl::CheckpointedLayerImpl(LayerFunction forward_fn, int64_t layer_idx, CheckpointConfig config)
    : Module("slimgrad::CheckpointedLayer"),
      layer_idx(layer_idx),
      config(std::move(config)),
      function_(std::move(forward_fn)) {
  detail::check_layer_index(layer_idx);
  if (function_.module()) register_module("forward_fn", function_.module());
}

at::Tensor CheckpointedLayerImpl::forward(const at::Tensor& input) {
  return state_.forward(function_, input, layer_idx, config);
}

std::shared_ptr<torch::nn::Module> CheckpointedLayerImpl::clone(const std::optional<at::Device>& device) const {
  return std::make_shared<CheckpointedLayerImpl>(function_.clone(device), layer_idx, config);
}

CheckpointedSequentialImpl::CheckpointedSequentialImpl(const LayerList& layers, CheckpointConfig config)
    : Module("slimgrad::CheckpointedSequential"), config_(std::move(config)) {
  for (const LayerFunction& layer : layers) push_back(layer);
}

void CheckpointedSequentialImpl::push_back(const LayerFunction& layer) {
  auto wrapped = std::dynamic_pointer_cast<CheckpointedLayerImpl>(layer.module());
  if (!wrapped) wrapped = std::make_shared<CheckpointedLayerImpl>(layer, std::ssize(layers_), config_);
  layers_.emplace_back(register_module(std::to_string(layers_.size()), std::move(wrapped)));
}

at::Tensor CheckpointedSequentialImpl::forward(const at::Tensor& input) {
  at::Tensor x = input;
  for (CheckpointedLayer& layer : layers_) x = layer->forward(x);
  return x;
}

at::Tensor CheckpointedSequentialImpl::backward(const at::Tensor& grad_output) {
  at::Tensor gradient = grad_output;
  for (auto layer = layers_.rbegin(); layer != layers_.rend(); ++layer) {
    gradient = (*layer)->backward(gradient);
    if (!gradient.defined()) break;
  }
  clear();  // the layers before an integer tensor get no gradient
  return gradient;
}

void CheckpointedSequentialImpl::clear() {
  for (CheckpointedLayer& layer : layers_) layer->clear();
}

CheckpointStats CheckpointedSequentialImpl::get_stats() const {
  CheckpointStats sum;
  for (const CheckpointedLayer& layer : layers_) sum = sum + layer->get_stats();
  return sum;
}

std::shared_ptr<torch::nn::Module> CheckpointedSequentialImpl::clone(const std::optional<at::Device>& device) const {
  auto copy = std::make_shared<CheckpointedSequentialImpl>(LayerList(), config_);
  for (const CheckpointedLayer& layer : layers_) {
    copy->push_back(std::static_pointer_cast<CheckpointedLayerImpl>(layer->clone(device)));
  }
  return copy;
}

}  // namespace slimgrad
