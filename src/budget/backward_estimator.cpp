#include "budget/backward_estimator.h"

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <unordered_map>

#include "rules/node_rules.h"
#include "torch/graph.h"

namespace slimgrad::detail {
namespace {

int64_t gradient_bytes(const GraphNode& node, size_t input) {
  return incoming_gradient(node, input).bytes;
}

/// Runs backward on counters, in the engine's order: the latest node first, and a weight's as soon as it is ready.
class DryRun {
 public:
  using enum NodeRule::Result;

  struct Gradient {
    std::shared_ptr<int64_t> block;  // counts as live for as long as anything refers to it
    bool contiguous = true;
    bool whole = true;
    bool is_view = false;
  };

  explicit DryRun(Caution caution) : caution_(caution) {}

  /// Returns every node that `roots` lead to, but the weights', in order.
  std::vector<GraphNode*> discover(std::vector<GraphNode*> roots) {
    for (GraphNode* root : roots) states_[root];
    for (size_t i = 0; i < roots.size(); ++i) {
      for (const auto& edge : roots[i]->next_edges()) {
        if (!edge.is_valid()) continue;
        const auto [state, is_new] = states_.try_emplace(edge.function.get());
        ++state->second.producers;
        if (is_new && edge.function->num_outputs() > 0) roots.push_back(edge.function.get());
      }
    }
    std::ranges::sort(roots, std::greater(), &GraphNode::sequence_nr);
    return roots;
  }

  /// Returns the peak while `node` runs and hands its results on.
  int64_t run(GraphNode& node, int64_t forward_workspace_bytes) {
    const NodeRule rule = rule_of(node, caution_);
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
      if (incoming.size() == 1 && (i == 0 || rule.result != kSameAndNew)) {
        results[i] = pass_on(incoming[0], rule, bytes == incoming_bytes);
      }
      if (!results[i].block) {
        results[i] = allocate(bytes);
        new_bytes += bytes;
      }
      // A broadcast factor's gradient has the full size first.
      if (bytes < incoming_bytes && rule.result == kBroadcast) unreduced_bytes += incoming_bytes;
    }
    int64_t temporary_bytes = unreduced_bytes + rule.incoming * incoming_bytes + rule.outgoing * new_bytes +
                              rule.workspaces * forward_workspace_bytes;
    if (rule.result == kConvolved) {
      temporary_bytes = convolution_backward_bytes(node, incoming_bytes, new_bytes, forward_workspace_bytes,
                                                   caution_ == Caution::kHigh);
    } else if ((rule.result == kNew || rule.result == kBroadcast) && !incoming.empty() && !incoming[0].contiguous) {
      temporary_bytes +=
          incoming[0].whole || caution_ == Caution::kHigh ? incoming_bytes : 0;  // many kernels begin with contiguous()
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

  static Gradient pass_on(Gradient gradient, const NodeRule& rule, bool same_size) {
    if (rule.result == kNew || rule.result == kBroadcast || rule.result == kConvolved) return {};
    if (rule.result == kPart) return {gradient.block, false, false, true};
    if (!same_size || (rule.result == kReshaped && !gradient.contiguous)) return {};
    gradient.contiguous = gradient.contiguous && rule.result != kPermuted;
    gradient.is_view = gradient.is_view || (rule.result != kSame && rule.result != kSameAndNew);
    return gradient;
  }

  void deliver(const GraphEdge& edge, Gradient gradient) {
    State& state = states_[edge.function.get()];
    state.gradients.resize(std::max<size_t>(state.gradients.size(), edge.input_nr + 1));
    Gradient& sum = state.gradients[edge.input_nr];
    if (!sum.block) {
      sum = std::move(gradient);
    } else if (sum.block.use_count() > 1 || sum.is_view) {  // else the engine adds in place
      sum = allocate(gradient_bytes(*edge.function, edge.input_nr));
    }
    if (--state.producers > 0) return;
    const at::Tensor weight = leaf_of(*edge.function);
    if (!weight.defined()) return;
    if (weight.grad().defined()) {
      sum = {};
    } else if (sum.block.use_count() > 1 || !sum.whole) {
      sum = allocate(gradient_bytes(*edge.function, 0));
    }
  }

  Caution caution_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
  std::unordered_map<GraphNode*, State> states_;
};

}  // namespace

void BackwardEstimator::add(plan::OpId op, const at::Tensor& result) {
  GraphNode* const node = node_of(result);
  if (node == nullptr || (!nodes_.empty() && refers_to(nodes_.back().second, *node))) return;
  nodes_.emplace_back(op, node->getptr());
  last_result_bytes_ = result.numel() * result.element_size();
}

std::vector<BackwardEstimator::Bytes> BackwardEstimator::estimate(const plan::Trace& trace, Caution caution) const {
  const auto op_count = static_cast<plan::OpId>(trace.ops.size());
  std::vector<NodePtr<>> alive;
  std::vector<GraphNode*> roots;
  ska::flat_hash_map<GraphNode*, plan::OpId> ops;
  for (const auto& [op, weak] : nodes_) {
    auto node = weak.lock();
    if (!node || !ops.emplace(node.get(), op).second) continue;
    roots.push_back(node.get());
    alive.push_back(std::move(node));
  }

  std::vector<Bytes> bytes(op_count);
  DryRun run(caution);
  plan::OpId current = op_count - 1;
  for (GraphNode* node : run.discover(std::move(roots))) {
    if (const auto found = ops.find(node); found != ops.end()) {
      current = found->second;
      bytes[current].waiting = run.live_bytes();
    }
    bytes[current].peak = std::max(bytes[current].peak, run.run(*node, trace.ops[current].workspace_bytes));
  }
  return bytes;
}

}  // namespace slimgrad::detail
