#include "budget/backward_estimator.h"

#include <ATen/Parallel.h>
#include <c10/util/flat_hash_map.h>
#include <torch/csrc/autograd/functions/accumulate_grad.h>

#include <algorithm>
#include <unordered_map>

namespace slimgrad::detail {
namespace {

using torch::autograd::Node;

/// What a node's formula does with memory.
struct Habit {
  enum class Result {
    kNew,
    kConvolved,  ///< New, by way of layouts that are oneDNN's own.
    kSame,       ///< It passes its gradient on.
    kReshaped,   ///< Likewise, but it copies one that isn't contiguous.
    kPermuted,
    kPart,  ///< Views of parts of its gradient, or a view that expands it.
  };

  Result result = Result::kNew;
  /// Temporaries, in units of the gradients that come in, of those that go out, and of forward's workspace.
  int incoming = 0;
  int outgoing = 0;
  int workspaces = 0;
};

Habit habit_of(const Node& node, bool cautious) {
  using enum Habit::Result;
  static const auto* const habits = [] {
    auto* table = new std::unordered_map<std::string, Habit>;
    const auto add = [&](Habit habit, std::initializer_list<const char*> names) {
      for (const char* name : names) table->emplace(name, habit);
    };
    add({kSame}, {"Add", "Alias", "Clone", "Squeeze", "Unsqueeze", "Expand"});
    add({kReshaped}, {"View", "UnsafeView", "ReshapeAlias"});
    add({kPermuted}, {"T", "Transpose", "Permute"});
    add({kPart}, {"Cat", "Stack", "Sum"});
    add({kNew}, {"Mm",
                 "Addmm",
                 "Bmm",
                 "Relu",
                 "Tanh",
                 "Sigmoid",
                 "Gelu",
                 "Silu",
                 "Exp",
                 "Neg",
                 "Sub",
                 "Mul",
                 "Mean",
                 "Softmax",
                 "SafeSoftmax",
                 "LogSoftmax",
                 "NllLoss",
                 "NativeLayerNorm",
                 "NativeGroupNorm",
                 "ToCopy",
                 "Slice",
                 "Select",
                 "Split",
                 "SplitWithSizes",
                 "Unbind",
                 "Embedding",
                 "Hardtanh",
                 "Hardswish",
                 "Hardsigmoid",
                 "LeakyRelu",
                 "Elu",
                 "Softplus",
                 "Mish",
                 "AvgPool2D",
                 "AdaptiveAvgPool2D",
                 "MaxPool2DWithIndices",
                 "MseLoss",
                 "SlimDropout",
                 "SlimMaxPool",
                 "SlimRelu",
                 "SlimCrossEntropy"});
    add({kConvolved}, {"Convolution", "SlimConvolution"});
    add({kNew, 1, 0}, {"NativeBatchNorm", "SlimBatchNorm", "Sin", "Cos", "Sqrt", "MaskedFill", "Where"});
    add({kNew, 1, 0, 2}, {"ScaledDotProductFlashAttentionForCpu"});  // each thread has two blocks of scores, not one
    add({kNew, 4, 0, 4}, {"LinalgMatrixExp"});                       // forward again, on matrices of twice the side
    add({kNew, 4, 2}, {"MkldnnRnnLayer"});
    return table;
  }();
  std::string name = node.name();
  name = name.substr(0, name.rfind("Backward"));
  const auto found = habits->find(name.substr(name.rfind(':') + 1));
  if (found != habits->end()) return found->second;
  return cautious ? Habit{kNew, 3, 3, 2} : Habit{kNew, 1, 1};
}

int64_t gradient_bytes(const Node& node, size_t input) {
  const auto& metadata = node.input_metadata(input);
  if (metadata.was_default_constructed() || metadata.is_nested_tensor()) return 0;
  auto bytes = static_cast<int64_t>(metadata.dtype().itemsize());
  for (const c10::SymInt& size : metadata.shape_as_dim_vector()) bytes *= size.maybe_as_int().value_or(1);
  return bytes;
}

/// An x86 processor without AVX-512, for which oneDNN has other kernels.
bool has_narrow_vectors() {
#ifdef __x86_64__
  return !__builtin_cpu_supports("avx512bw");
#else
  return false;
#endif
}

/// What oneDNN adds to a gradient by rounding its channels up to a vector's width.
int64_t padding_bytes(const Node& node, size_t input) {
  const int64_t lanes = has_narrow_vectors() ? 8 : 16;
  const int64_t bytes = gradient_bytes(node, input);
  const auto& metadata = node.input_metadata(input);
  if (bytes == 0 || !metadata.device().is_cpu() || metadata.shape_as_dim_vector().size() < 2) return 0;
  const int64_t channels = metadata.shape_as_dim_vector()[1].maybe_as_int().value_or(lanes);
  return bytes / channels * ((lanes - channels % lanes) % lanes);
}

/// A grouped kernel that is wider than its image makes oneDNN pad each group's weights to a block of 16 by 16, or with
/// narrow vectors, give each thread four copies of them.
int64_t fallback_bytes(const Node& convolution) {
  const int64_t copies = has_narrow_vectors() ? int64_t{4} * at::get_num_threads() : 256;
  const auto& weight = convolution.next_edge(1);
  if (!weight.is_valid() || convolution.input_metadata(0).was_default_constructed()) return 0;
  const auto kernel = weight.function->input_metadata(weight.input_nr).shape_as_dim_vector();
  const auto& result = convolution.input_metadata(0);
  const bool falls_back =
      result.device().is_cpu() && kernel[1] == 1 && kernel.back() > result.shape_as_dim_vector().back();
  return falls_back ? copies * gradient_bytes(*weight.function, weight.input_nr) : 0;
}

/// With a stride, oneDNN spreads the input's gradient out from a copy of its own, unless the kernel is depthwise.
bool scatters_gradient(const Node& convolution) {
  const auto& input = convolution.next_edge(0);
  const auto& weight = convolution.next_edge(1);
  if (!input.is_valid() || convolution.input_metadata(0).was_default_constructed()) return true;
  if (weight.is_valid() && weight.function->input_metadata(weight.input_nr).shape_as_dim_vector()[1] == 1) return false;
  return input.function->input_metadata(input.input_nr).shape_as_dim_vector().back() !=
         convolution.input_metadata(0).shape_as_dim_vector().back();
}

/// Runs backward on counters, in the engine's order: the latest node first, and a weight's as soon as it is ready.
class DryRun {
 public:
  struct Gradient {
    std::shared_ptr<int64_t> block;  // counts as live for as long as anything refers to it
    bool contiguous = true;
    bool whole = true;
    bool is_view = false;
  };

  explicit DryRun(bool cautious) : cautious_(cautious) {}

  /// Returns every node that `roots` lead to, but the weights', in order.
  std::vector<Node*> discover(std::vector<Node*> roots) {
    for (Node* root : roots) states_[root];
    for (size_t i = 0; i < roots.size(); ++i) {
      for (const auto& edge : roots[i]->next_edges()) {
        if (!edge.is_valid()) continue;
        const auto [state, is_new] = states_.try_emplace(edge.function.get());
        ++state->second.producers;
        if (is_new && edge.function->num_outputs() > 0) roots.push_back(edge.function.get());
      }
    }
    std::ranges::sort(roots, std::greater(), &Node::sequence_nr);
    return roots;
  }

  /// Returns the peak while `node` runs and hands its results on.
  int64_t run(Node& node, int64_t forward_workspace_bytes) {
    const Habit habit = habit_of(node, cautious_);
    std::vector<Gradient> incoming = std::move(states_[&node].gradients);
    if (incoming.empty() && node.num_inputs() > 0) incoming.push_back(allocate(gradient_bytes(node, 0)));
    int64_t incoming_bytes = 0;
    for (size_t i = 0; i < incoming.size(); ++i) incoming_bytes += incoming[i].block ? gradient_bytes(node, i) : 0;

    std::vector<Gradient> results(node.num_outputs());
    int64_t new_bytes = 0;
    int64_t unreduced_bytes = 0;
    for (size_t i = 0; i < results.size(); ++i) {
      const auto& edge = node.next_edge(i);
      if (!edge.is_valid()) continue;
      const int64_t bytes = gradient_bytes(*edge.function, edge.input_nr);
      if (incoming.size() == 1) results[i] = pass_on(incoming[0], habit, bytes == incoming_bytes);
      if (!results[i].block) {
        results[i] = allocate(bytes);
        new_bytes += bytes;
      }
      // A broadcast factor's gradient has the full size first.
      if (bytes < incoming_bytes && node.name().starts_with("Mul")) unreduced_bytes += incoming_bytes;
    }
    int64_t temporary_bytes = unreduced_bytes + habit.incoming * incoming_bytes + habit.outgoing * new_bytes +
                              habit.workspaces * forward_workspace_bytes;
    if (habit.result == Habit::Result::kConvolved) {
      // The input is reordered even if it gets no gradient, and then forward's workspace tells its size.
      const auto& input = node.next_edge(0);
      const int64_t input_bytes = input.is_valid() ? padding_bytes(*input.function, input.input_nr) + new_bytes
                                                   : forward_workspace_bytes + new_bytes;
      const int64_t scattered_bytes = cautious_ || scatters_gradient(node) ? new_bytes : 0;
      const int64_t reordered_bytes = input_bytes + std::max(incoming_bytes + padding_bytes(node, 0), scattered_bytes);
      // With narrow vectors the fallback reorders nothing.
      temporary_bytes = has_narrow_vectors() ? std::max(reordered_bytes, fallback_bytes(node))
                                             : reordered_bytes + fallback_bytes(node);
    } else if (habit.result == Habit::Result::kNew && !incoming.empty() && !incoming[0].contiguous) {
      temporary_bytes += incoming[0].whole || cautious_ ? incoming_bytes : 0;  // many kernels begin with contiguous()
    }
    peak_ = live_ + temporary_bytes;
    incoming.clear();
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].block) deliver(node.next_edge(i), std::move(results[i]));
    }
    return peak_;
  }

  [[nodiscard]] int64_t live_bytes() const { return live_; }

 private:
  struct State {
    int producers = 0;
    std::vector<Gradient> gradients;
  };

  Gradient allocate(int64_t bytes) {
    live_ += bytes;
    peak_ = std::max(peak_, live_);
    return {std::shared_ptr<int64_t>(&live_, [bytes](int64_t* live) { *live -= bytes; })};
  }

  static Gradient pass_on(Gradient gradient, const Habit& habit, bool same_size) {
    using enum Habit::Result;
    if (habit.result == kNew || habit.result == kConvolved) return {};
    if (habit.result == kPart) return {gradient.block, false, false, true};
    if (!same_size || (habit.result == kReshaped && !gradient.contiguous)) return {};
    gradient.contiguous = gradient.contiguous && habit.result != kPermuted;
    gradient.is_view = gradient.is_view || habit.result != kSame;
    return gradient;
  }

  void deliver(const torch::autograd::Edge& edge, Gradient gradient) {
    State& state = states_[edge.function.get()];
    state.gradients.resize(std::max<size_t>(state.gradients.size(), edge.input_nr + 1));
    Gradient& sum = state.gradients[edge.input_nr];
    if (!sum.block) {
      sum = std::move(gradient);
    } else if (sum.block.use_count() > 1 || sum.is_view) {  // else the engine adds in place
      sum = allocate(gradient_bytes(*edge.function, edge.input_nr));
    }
    if (--state.producers > 0) return;
    const auto* weight = dynamic_cast<const torch::autograd::AccumulateGrad*>(edge.function.get());
    if (weight == nullptr) return;
    if (weight->variable.grad().defined()) {
      sum = {};
    } else if (sum.block.use_count() > 1 || !sum.whole) {
      sum = allocate(gradient_bytes(*weight, 0));
    }
  }

  bool cautious_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
  std::unordered_map<Node*, State> states_;
};

}  // namespace

void BackwardEstimator::add(plan::OpId op, const at::Tensor& result) {
  // Asking a view for its node could create one, which would change the order of backward.
  Node* const node = torch::autograd::impl::grad_fn_unsafe(result.is_view() ? at::Tensor(result._base()) : result);
  if (node == nullptr || (!nodes_.empty() && refers_to(nodes_.back().second, *node))) return;
  nodes_.emplace_back(op, node->getptr());
  last_result_bytes_ = result.numel() * result.element_size();
}

std::vector<BackwardEstimator::Bytes> BackwardEstimator::estimate(const plan::Trace& trace, bool cautious) const {
  const auto op_count = static_cast<plan::OpId>(trace.ops.size());
  std::vector<NodePtr<>> alive;
  std::vector<Node*> roots;
  ska::flat_hash_map<Node*, plan::OpId> ops;
  for (const auto& [op, weak] : nodes_) {
    auto node = weak.lock();
    if (!node || !ops.emplace(node.get(), op).second) continue;
    roots.push_back(node.get());
    alive.push_back(std::move(node));
  }

  std::vector<Bytes> bytes(op_count);
  DryRun run(cautious);
  plan::OpId current = op_count - 1;
  for (Node* node : run.discover(std::move(roots))) {
    if (const auto found = ops.find(node); found != ops.end()) {
      current = found->second;
      bytes[current].waiting = run.live_bytes();
    }
    bytes[current].peak = std::max(bytes[current].peak, run.run(*node, trace.ops[current].workspace_bytes));
  }
  return bytes;
}

}  // namespace slimgrad::detail
