#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>
#include <c10/util/Exception.h>
#include <c10/util/ScopeExit.h>
#include <slimgrad/checkpointed_layer.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/graph_task.h>

#include <algorithm>
#include <mutex>
#include <ostream>
#include <string>
#include <utility>

#include "checkpoint/region.h"
#include "torch/forward_state.h"
#include "torch/graph.h"

namespace slimgrad {
namespace detail {

/// What a backward by hand needs of a forward.
struct PendingForward {
  GraphMark mark;
  GraphEdge input;
  GraphEdge output;
  NodePtr<GradientSink> sink;  // null if the input can have no gradient
  at::DimVector input_sizes;
  at::DimVector output_sizes;
  at::TensorOptions input_options;
  bool wrote_to_view = false;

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

  // Runs autograd from the output, with the edges into the input led to the sink.
  [[nodiscard]] at::Tensor backward(const at::Tensor& grad_output) const {
    const GraphEdge to_sink(sink, 0);
    std::vector<std::pair<GraphNode*, size_t>> redirected;
    const auto restore = c10::make_scope_exit([&] {
      for (const auto& [node, index] : redirected) redirect(*node, index, input);
    });
    for (GraphNode* node : nodes()) {
      for (size_t i = 0; sink && i < node->num_outputs(); ++i) {
        if (node->next_edge(i) != input) continue;
        redirect(*node, i, to_sink);
        redirected.emplace_back(node, i);
      }
    }
    if (output.is_valid()) {
      torch::autograd::Engine::get_default_engine().execute({output == input ? to_sink : output}, {grad_output},
                                                            /*keep_graph=*/false, /*create_graph=*/false,
                                                            /*accumulate_grad=*/true);
    }
    if (!sink) return {};
    at::Tensor gradient = sink->take_gradient();
    return gradient.defined() ? gradient : at::zeros(input_sizes, input_options);
  }
};

namespace {

// A selected layer holds a checkpoint and recomputes it even if it saves nothing, so that its statistics don't depend
// on which operators it happens to use.
void hold_until_backward(std::shared_ptr<Region> region, GraphNode& output) {
  after_node(output, [region = std::move(region)](at::TensorList, at::TensorList) mutable {
    if (!region) return;
    region->recompute();
    if (!torch::autograd::get_current_graph_task_keep_graph()) region.reset();
  });
}

}  // namespace

struct LayerState::Shared {
  // The old one is destroyed by the caller, outside the lock: that may take Python's.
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
  const auto pending = std::make_shared<PendingForward>();
  pending->input = gradient_edge_of(x);
  if (x.requires_grad()) pending->sink = make_node<GradientSink>(x, /*keeps_gradient=*/true);
  if (!x.is_nested()) pending->input_sizes = x.sizes();
  pending->input_options = x.options();
  const VersionCheck version(x);

  at::Tensor output;
  const auto first = [&] { output = function(x); };
  std::shared_ptr<Region> region;
  if (selected) {
    region = Region::run(x, first, [function](const std::vector<at::Tensor>& inputs) { function(inputs[0]); },
                         {.cpu_offload = config.cpu_offload, .counters = is_repeat ? nullptr : shared_->counters});
  } else {
    first();
  }
  TORCH_CHECK_VALUE(output.defined(), "slimgrad.CheckpointedLayer.forward: the function of layer ", layer_idx,
                    " returned an undefined tensor. Return one tensor.");
  pending->output = gradient_edge_of(output);
  if (!output.is_nested()) pending->output_sizes = output.sizes();
  pending->wrote_to_view = x.requires_grad() && x.is_view() && !version.passes();

  if (!is_repeat) {
    shared_->exchange(pending);
    if (output.grad_fn() && pending->mark.is_new(*output.grad_fn())) {
      if (region && region->is_empty()) hold_until_backward(std::move(region), *output.grad_fn());
      after_node(*output.grad_fn(), [shared = std::weak_ptr(shared_), forward = std::weak_ptr(pending)](auto, auto) {
        const auto state = shared.lock();
        if (!state || torch::autograd::get_current_graph_task_keep_graph()) return;
        if (state->last() == forward.lock()) state->exchange(nullptr);  // autograd has used it up
      });
    }
  }
  return stands_in && pending->depends_on_input_alone() ? output.detach() : output;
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
