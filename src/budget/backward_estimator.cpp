#include "budget/backward_estimator.h"

#include <c10/util/flat_hash_map.h>
#include <c10/util/hash.h>

#include <algorithm>
#include <queue>

#include "torch/autograd_state.h"
#include "torch/graph.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

int64_t gradient_bytes(const GraphNode& node, size_t input) {
  return incoming_gradient(node, input).bytes;
}

size_t hash_of_node(const GraphNode& node, int64_t forward_workspace_bytes) {
  size_t hash = c10::get_hash(node.name(), forward_workspace_bytes);
  const auto mix = [&](const GradientShape& shape) {
    hash = c10::hash_combine(hash, c10::get_hash(shape.bytes, at::IntArrayRef(shape.sizes)));
  };
  for (size_t i = 0; i < node.num_inputs(); ++i) mix(incoming_gradient(node, i));
  for (size_t i = 0; i < node.num_outputs(); ++i) mix(outgoing_gradient(node, i));
  return hash;
}

int64_t temporary_bytes_of(const GraphNode& node, const NodeRule& rule, Caution caution, int64_t incoming_bytes,
                           int64_t new_bytes, int64_t forward_workspace_bytes) {
  if (rule.result == NodeRule::Result::kConvolved) {
    return convolution_backward_bytes(node, incoming_bytes, new_bytes, forward_workspace_bytes,
                                      caution == Caution::kHigh);
  }
  return rule.incoming * incoming_bytes + rule.outgoing * new_bytes + rule.workspaces * forward_workspace_bytes +
         rule.bytes;
}

bool is_worth_probing(const GraphNode& node, int64_t forward_workspace_bytes) {
  const NodeRule rule = rule_of(node, Caution::kNone);
  return !rule.is_exact() || (rule.shares_forward_kernels && (forward_workspace_bytes > 0 || has_16_bits_on_cpu(node)));
}

/// All that a node holds, by a cautious guess.
int64_t most_bytes_of(const GraphNode& node, int64_t forward_workspace_bytes) {
  int64_t incoming_bytes = 0;
  int64_t new_bytes = 0;
  for (size_t i = 0; i < node.num_inputs(); ++i) incoming_bytes += gradient_bytes(node, i);
  for (size_t i = 0; i < node.num_outputs(); ++i) new_bytes += outgoing_gradient(node, i).bytes;
  const NodeRule rule = rule_of(node, Caution::kHigh);
  return 2 * (incoming_bytes + new_bytes + forward_workspace_bytes) +
         (rule.is_rough && rule.outgoing == 0 ? 2 * new_bytes : 0) +
         temporary_bytes_of(node, rule, Caution::kHigh, incoming_bytes, new_bytes, forward_workspace_bytes);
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

  DryRun(Caution caution, const std::unordered_set<const c10::TensorImpl*>& paged_weights)
      : caution_(caution), paged_weights_(&paged_weights) {}

  /// Returns the nodes that `roots` lead to, but the weights', in order. Of those from before `start` it takes only so
  /// many, or the steps of separately slimmed blocks would each walk through all the blocks before them.
  std::vector<GraphNode*> discover(std::vector<GraphNode*> roots, const GraphMark& start) {
    constexpr int64_t kLeastOlderNodes = 64;
    int64_t older_nodes_left = kLeastOlderNodes + std::ssize(roots);
    for (GraphNode* root : roots) states_[root];
    for (size_t i = 0; i < roots.size(); ++i) {
      for (const auto& edge : roots[i]->next_edges()) {
        if (!edge.is_valid()) continue;
        const auto [state, is_new] = states_.try_emplace(edge.function.get());
        ++state->second.producers;
        if (!is_new || edge.function->num_outputs() == 0) continue;
        if (start.is_new(*edge.function) || older_nodes_left-- > 0) roots.push_back(edge.function.get());
      }
    }
    return in_engines_order(roots);
  }

  [[nodiscard]] bool is_loss(GraphNode& node) {
    return states_[&node].producers == 0 && node.num_inputs() == 1 && incoming_gradient(node, 0).sizes.empty();
  }

  /// The nodes, of those that `discover` returned, that the earliest loss leads to and no other does.
  std::vector<GraphNode*> of_first_loss_alone(c10::ArrayRef<GraphNode*> nodes) {
    const auto first = std::find_if(nodes.rbegin(), nodes.rend(), [&](GraphNode* node) { return is_loss(*node); });
    ska::flat_hash_set<GraphNode*> of_others;
    std::vector<GraphNode*> alone;
    for (GraphNode* node : nodes) {
      if (node == *first || (states_[node].producers > 0 && of_others.count(node) == 0)) {
        alone.push_back(node);
        continue;
      }
      for (const auto& edge : node->next_edges()) of_others.insert(edge.function.get());
    }
    return alone;
  }

  /// Leaves out the nodes, of those that `discover` returned, from which no gradient goes where one is wanted.
  void prune(c10::ArrayRef<GraphNode*> nodes, const BackwardEstimator::LeafFilter& filter) {
    bool selects_some = false;
    for (auto& [node, state] : states_) {
      if (is_in_backward()) {
        state.is_wanted = backward_reaches(*node);
      } else if (filter) {
        const at::Tensor leaf = leaf_of(*node);
        state.is_wanted = !leaf.defined() || filter(leaf);
        selects_some = selects_some || (leaf.defined() && state.is_wanted);
      }
    }
    if (is_in_backward() || !filter) return;
    for (auto& [node, state] : states_) state.is_wanted = state.is_wanted || !selects_some;
    for (auto node = nodes.rbegin(); node != nodes.rend(); ++node) {
      states_[*node].is_wanted = std::ranges::any_of((*node)->next_edges(), [&](const auto& e) { return wants(e); });
    }
  }

  /// The engine frees what a node saved between these two.
  struct Peaks {
    int64_t in_formula;
    int64_t handing_on;
  };

  /// `probed` may be null.
  Peaks run(GraphNode& node, int64_t forward_workspace_bytes, const NodeBytes* probed, bool takes_any_strides) {
    if (!states_[&node].is_wanted) return {live_, live_};
    const auto* const described = dynamic_cast<const SelfDescribedNode*>(&node);
    const auto memory =
        described != nullptr ? described->memory() : SelfDescribedNode::Memory{kNew, node.num_outputs()};
    const NodeRule rule = described != nullptr ? NodeRule{memory.result} : rule_of(node, caution_);
    std::vector<Gradient> incoming = std::move(states_[&node].gradients);
    const bool has_gradient = std::ranges::any_of(incoming, [](const Gradient& each) { return each.block != nullptr; });
    const size_t gradient_count = !has_gradient && states_[&node].is_passed_by ? 0 : memory.gradient_count;
    for (size_t i = gradient_count; i < node.num_outputs(); ++i) {
      if (wants(node.next_edge(i))) deliver(node.next_edge(i), {});
    }
    if (gradient_count == 0 && node.num_outputs() > 0) return {live_, live_};
    if (incoming.empty() && node.num_inputs() > 0) {
      incoming.push_back(allocate(gradient_bytes(node, 0)));
      if (is_loss(node) && !seed_.block) seed_ = incoming.back();
    }
    int64_t incoming_bytes = 0;
    for (size_t i = 0; i < incoming.size(); ++i) incoming_bytes += incoming[i].block ? gradient_bytes(node, i) : 0;

    // A probe computes every gradient, so where some are left out it is only an upper bound.
    const auto is_left_out = [&](const GraphEdge& edge) { return edge.is_valid() && !wants(edge); };
    const NodeBytes* const at_most =
        std::ranges::any_of(node.next_edges(), is_left_out) ? std::exchange(probed, nullptr) : nullptr;
    const bool is_measured = probed != nullptr && probed->result_bytes.size() == node.num_outputs();

    std::vector<Gradient> results(gradient_count);
    const int64_t live_before = live_;
    int64_t unreduced_bytes = 0;
    for (size_t i = 0; i < results.size(); ++i) {
      const auto& edge = node.next_edge(i);
      if (!wants(edge)) continue;
      const int factor = described != nullptr ? 1 : base_factor_of(node, rule, i);
      const int64_t bytes = factor * gradient_bytes(*edge.function, edge.input_nr);
      if (incoming.size() == 1 && (i == 0 || rule.result != kSameAndNew)) {
        results[i] = pass_on(incoming[0], rule, bytes == incoming_bytes);
      }
      if (!results[i].block)
        results[i] = allocate(is_measured ? std::min(bytes, factor * probed->result_bytes[i]) : bytes);
      if (factor > 1) results[i] = part_of(results[i]);
      // A broadcast factor's gradient has the full size first.
      if (bytes < incoming_bytes && rule.result == kBroadcast) unreduced_bytes += incoming_bytes;
      if (is_measured && probed->result_bytes[i] > bytes) unreduced_bytes += probed->result_bytes[i];
    }
    int64_t peak = live_ + unreduced_bytes + memory.temporary_bytes;
    if (!is_measured) {
      peak += temporary_bytes_of(node, rule, caution_, incoming_bytes, live_ - live_before, forward_workspace_bytes);
    } else if (unreduced_bytes == 0) {
      peak = live_before;  // a result may be the incoming gradient itself
    }
    if (probed != nullptr) peak = std::max(peak, live_before + probed->peak_bytes);
    if (at_most != nullptr && at_most->is_whole()) peak = std::min(peak, live_before + at_most->peak_bytes);
    // Many kernels begin with contiguous().
    const bool is_strided =
        !incoming.empty() && !incoming[0].contiguous && (incoming[0].whole || caution_ == Caution::kHigh);
    if (rule.result == kNew && is_strided && !takes_any_strides && described == nullptr) peak += incoming_bytes;
    incoming.clear();
    peak_ = live_;
    for (size_t i = 0; i < results.size(); ++i) {
      if (results[i].block) deliver(node.next_edge(i), std::move(results[i]));
    }
    return {peak, peak_};
  }

  [[nodiscard]] int64_t accumulated_bytes() const { return accumulated_; }
  [[nodiscard]] int64_t made_bytes() const { return made_; }
  [[nodiscard]] int64_t live_bytes() const { return live_; }

 private:
  struct State {
    int producers = 0;
    bool is_wanted = true;
    bool is_passed_by = false;  // a node that leads here has sent nothing
    std::vector<Gradient> gradients;
  };

  // A node's number is usually above those of the nodes that it leads to, but not where a deferred tensor was made
  // whole.
  std::vector<GraphNode*> in_engines_order(const std::vector<GraphNode*>& nodes) {
    ska::flat_hash_map<GraphNode*, int> waiting;
    std::priority_queue<std::pair<uint64_t, GraphNode*>> ready;
    for (GraphNode* node : nodes) {
      waiting[node] = states_[node].producers;
      if (waiting[node] == 0) ready.emplace(node->sequence_nr(), node);
    }
    std::vector<GraphNode*> order;
    while (!ready.empty()) {
      order.push_back(ready.top().second);
      ready.pop();
      for (const auto& edge : order.back()->next_edges()) {
        const auto next = waiting.find(edge.function.get());
        if (next != waiting.end() && --next->second == 0) ready.emplace(next->first->sequence_nr(), next->first);
      }
    }
    return order;
  }

  bool wants(const GraphEdge& edge) { return edge.is_valid() && states_[edge.function.get()].is_wanted; }

  Gradient allocate(int64_t bytes) {
    live_ += bytes;
    peak_ = std::max(peak_, live_);
    return {std::shared_ptr<int64_t>(&live_, [bytes](int64_t* live) { *live -= bytes; })};
  }

  static Gradient part_of(const Gradient& gradient) { return {gradient.block, false, false, true}; }

  static Gradient pass_on(Gradient gradient, const NodeRule& rule, bool same_size) {
    if (rule.result == kNew || rule.result == kBroadcast || rule.result == kConvolved) return {};
    if (rule.result == kPart) return part_of(gradient);
    if (!same_size || (rule.result == kReshaped && !gradient.contiguous)) return {};
    gradient.contiguous = gradient.contiguous && rule.result != kPermuted;
    gradient.is_view = gradient.is_view || (rule.result != kSame && rule.result != kSameAndNew);
    return gradient;
  }

  void deliver(const GraphEdge& edge, Gradient gradient) {
    State& state = states_[edge.function.get()];
    state.gradients.resize(std::max<size_t>(state.gradients.size(), edge.input_nr + 1));
    Gradient& sum = state.gradients[edge.input_nr];
    const bool is_first = !sum.block;
    const bool is_paged = !paged_weights_->empty() && paged_weights_->contains(identity_of(leaf_summed_at(edge)));
    if (is_paged && !is_first) sum.block = allocate(gradient_bytes(*edge.function, edge.input_nr)).block;
    if (!gradient.block) {
      state.is_passed_by = true;
    } else if (is_first) {
      sum = std::move(gradient);
    } else if (sum.block.use_count() > 1 || sum.is_view) {  // else the engine adds in place
      sum = allocate(gradient_bytes(*edge.function, edge.input_nr));
    }
    if (--state.producers > 0) {
      if (is_paged && sum.block) sum.block = allocate(0).block;
      return;
    }
    const at::Tensor weight = leaf_of(*edge.function);
    if (!weight.defined() || !sum.block) return;
    if (is_paged) {
      if (!weight.grad().defined() && (sum.block.use_count() > 1 || !sum.whole)) {
        allocate(gradient_bytes(*edge.function, 0));
      }
      sum = {};
    } else if (weight.grad().defined()) {
      accumulated_ += is_first ? gradient_bytes(*edge.function, 0) : 0;
      sum = {};
    } else {
      if (sum.block.use_count() > 1 || !sum.whole) sum = allocate(gradient_bytes(*edge.function, 0));
      made_ += gradient_bytes(*edge.function, 0);
    }
  }

  Caution caution_;
  const std::unordered_set<const c10::TensorImpl*>* paged_weights_;
  int64_t live_ = 0;
  int64_t peak_ = 0;
  int64_t accumulated_ = 0;
  int64_t made_ = 0;
  Gradient seed_;  // the loss's own gradient, which the caller of backward holds
  std::unordered_map<GraphNode*, State> states_;
};

}  // namespace

void BackwardEstimator::add(plan::OpId op, const OpRule& rule, const at::Tensor& result, bool may_probe) {
  GraphNode* const node = node_of(result);
  if (node == nullptr) return;
  const bool is_known = !nodes_.empty() && refers_to(nodes_.back().node, *node);
  if (!is_known) latest_results_.clear();
  if (may_probe) latest_results_.emplace_back(base_of(result).getIntrusivePtr());
  if (is_known) return;
  const bool takes_any_strides =
      rule.work == Work::kTraffic || rule.work == Work::kTranscendental || rule.work == Work::kProduct;
  nodes_.push_back({op, may_probe, takes_any_strides, WeakNodePtr(node->getptr())});
  open_result_bytes_ = result.numel() > 1 ? bytes_of(result) : 0;
}

bool BackwardEstimator::probe(const Entry& entry, const plan::Trace& trace, c10::ArrayRef<WeakTensor> results,
                              int64_t least_bytes, c10::Device device, c10::function_ref<bool(int64_t)> has_room) {
  const auto node = entry.may_probe ? entry.node.lock() : nullptr;
  const int64_t workspace_bytes = trace.ops[entry.op].workspace_bytes;
  if (!node || !is_worth_probing(*node, workspace_bytes)) return true;
  const int64_t most_bytes = most_bytes_of(*node, workspace_bytes);
  if (most_bytes < least_bytes) return true;
  const auto [found, is_new] = probed_.try_emplace(hash_of_node(*node, workspace_bytes));
  std::optional<NodeBytes>& bytes = found->second;
  // One that was stopped in forward gets a second chance at the end.
  if (!is_new && (!results.empty() || (bytes && bytes->is_whole()))) return true;
  std::vector<at::Tensor> incoming(node->num_inputs());
  for (const WeakTensor& weak : results) {
    auto alive = weak.lock();
    const at::Tensor result = alive ? at::Tensor(std::move(alive)) : at::Tensor();
    if (!result.defined() || node_of(result) != node.get() || !is_readable(result)) continue;
    incoming[result.output_nr()] = result.tensor_data();
  }
  // Nothing can stop a formula on an accelerator, so the room is made first: for half of the cautious guess, or for all
  // of it if gradients and saved tensors must be made up too.
  const bool has_gradient = std::ranges::any_of(incoming, &at::Tensor::defined);
  if (!device.is_cpu() && !has_room(has_gradient ? most_bytes / 2 : most_bytes)) return false;
  if (is_running(*node)) return false;  // on another thread, which will wait for the step's lock
  auto measured = probe_node(*node, std::move(incoming), device, has_room);
  if (measured && (!bytes || measured->is_whole() || measured->peak_bytes > bytes->peak_bytes)) {
    bytes = std::move(measured);
  }
  return bytes && bytes->is_whole();
}

bool BackwardEstimator::probe_each(c10::ArrayRef<Entry> entries, const plan::Trace& trace, int64_t least_bytes,
                                   c10::Device device, c10::function_ref<bool(int64_t)> has_room) {
  const auto fails = [&](const Entry& entry) { return !probe(entry, trace, {}, least_bytes, device, has_room); };
  return std::ranges::count_if(entries, fails) == 0;
}

void BackwardEstimator::probe_latest(const plan::Trace& trace, int64_t least_bytes, c10::Device device,
                                     c10::function_ref<bool(int64_t)> has_room) {
  if (latest_results_.empty()) return;
  const auto results = std::exchange(latest_results_, {});
  if (!probe(nodes_.back(), trace, results, least_bytes, device, has_room)) stopped_.push_back(nodes_.back());
}

bool BackwardEstimator::probe_all(const plan::Trace& trace, int64_t least_bytes, c10::Device device,
                                  c10::function_ref<bool(int64_t)> has_room) {
  return probe_each(nodes_, trace, least_bytes, device, has_room);
}

bool BackwardEstimator::probe_stopped(const plan::Trace& trace, c10::Device device,
                                      c10::function_ref<bool(int64_t)> has_room) {
  return probe_each(std::exchange(stopped_, {}), trace, /*least_bytes=*/0, device, has_room);
}

BackwardEstimator::Estimate BackwardEstimator::estimate(const plan::Trace& trace, Caution caution,
                                                        const LeafFilter& filter) const {
  const auto op_count = static_cast<plan::OpId>(trace.ops.size());
  std::vector<NodePtr<>> alive;
  std::vector<GraphNode*> roots;
  ska::flat_hash_map<GraphNode*, const Entry*> ops;
  for (const Entry& entry : nodes_) {
    auto node = entry.node.lock();
    if (!node || !ops.emplace(node.get(), &entry).second) continue;
    roots.push_back(node.get());
    alive.push_back(std::move(node));
  }

  std::vector<Bytes> bytes(op_count);
  DryRun run(caution, paged_weights_);
  const std::vector<GraphNode*> nodes = run.discover(std::move(roots), start_);
  const int64_t loss_count = std::ranges::count_if(nodes, [&](GraphNode* node) { return run.is_loss(*node); });
  std::vector<bool> is_of_first_loss_alone(loss_count > 1 ? op_count : 0);
  for (GraphNode* node : loss_count > 1 ? run.of_first_loss_alone(nodes) : std::vector<GraphNode*>()) {
    if (const auto found = ops.find(node); found != ops.end()) is_of_first_loss_alone[found->second->op] = true;
  }
  run.prune(nodes, filter);
  plan::OpId current = op_count - 1;
  std::vector<int64_t> made_bytes(op_count, -1);
  bool is_one_node = false;  // otherwise, a node that follows may be the one that saved the operator's tensors
  for (GraphNode* node : nodes) {
    const auto found = ops.find(node);
    if (found != ops.end()) {
      current = found->second->op;
      bytes[current].waiting = run.live_bytes();
      made_bytes[current] = run.made_bytes();
    }
    const int64_t workspace_bytes = trace.ops[current].workspace_bytes;
    const auto probed =
        probed_.empty() || found == ops.end() ? probed_.end() : probed_.find(hash_of_node(*node, workspace_bytes));
    const NodeBytes* const measured = probed != probed_.end() && probed->second ? &*probed->second : nullptr;
    const auto [in_formula, handing_on] =
        run.run(*node, workspace_bytes, measured, found != ops.end() && found->second->takes_any_strides);
    Bytes& own = bytes[current];
    if (found != ops.end()) is_one_node = found->second->may_probe;
    int64_t& during = found == ops.end() && is_one_node ? own.after : own.peak;
    during = std::max(during, in_formula);
    int64_t& after = is_one_node ? own.after : own.peak;
    after = std::max(after, handing_on);
  }
  for (plan::OpId op = 0; op < op_count; ++op) {
    if (made_bytes[op] >= 0) bytes[op].unmade = std::min(run.made_bytes(), run.live_bytes()) - made_bytes[op];
  }
  return {std::move(bytes), run.accumulated_bytes(), loss_count, std::move(is_of_first_loss_alone)};
}

}  // namespace slimgrad::detail
