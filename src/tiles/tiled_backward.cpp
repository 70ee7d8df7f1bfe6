#include "tiles/tiled_backward.h"

#include <torch/autograd.h>

#include "ops/operator.h"
#include "rules/node_rules.h"
#include "tiles/run.h"
#include "torch/autograd_state.h"
#include "torch/deferred_tensor.h"
#include "torch/graph.h"
#include "torch/kernel_state.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail::tiles {

/// Where nodes find an input. The nodes of deferred tensors share one, and once a result's node has saved that input,
/// they use its record. Otherwise they would keep alive a tensor that the scope wants to evict.
struct InputSlot {
  std::shared_ptr<SavedInput> input;
  bool is_saved = false;
};

namespace {

using torch::autograd::variable_list;

class TiledBackward final : public WeaklyOwnedNode<>, public SelfDescribedNode {
 public:
  TiledBackward(const BoundChain& bound, std::vector<std::shared_ptr<InputSlot>> slots)
      : chain_(bound.chain), room_(bound.room), device_(bound.device), slots_(std::move(slots)) {
    ska::flat_hash_set<const Expression*> reached{&chain_.root()};
    for (auto each = chain_.expressions().rbegin(); each != chain_.expressions().rend(); ++each) {
      if (reached.count(*each) == 0 || !(*each)->needs_gradient) continue;
      for (const ExpressionPtr& input : (*each)->inputs) reached.insert(input.get());
    }
    const auto add = [&](const Expression* expression, const GraphEdge& edge) {
      if (!edge.is_valid() || reached.count(expression) == 0) return;
      targets_.push_back(expression);
      add_next_edge(edge);
    };
    for (const auto& input : bound.inputs) add(input->expression().get(), input->edge());
    input_count_ = targets_.size();
    // The node of a root that is collected comes after this one.
    for (const Expression* each : chain_.expressions()) {
      if (each != &chain_.root() || chain_.reduction().kind != Reduction::Kind::kCollect) add(each, each->edge());
    }
  }

  [[nodiscard]] std::string name() const override { return "SlimTiledBackward"; }

  [[nodiscard]] Memory memory() const override {
    if (is_bypassed_) return {NodeRule::Result::kSame, 1, 0};
    int64_t result_bytes = 0;
    int64_t wider_bytes = 0;
    for (size_t i = 0; i < input_count_; ++i) {
      result_bytes += targets_[i]->bytes();
      wider_bytes += sum_type(targets_[i]->dtype) != targets_[i]->dtype ? 2 * targets_[i]->bytes() : 0;
    }
    const int64_t working_bytes = tiling_ ? tiling_->working_bytes : 0;
    return {NodeRule::Result::kNew, input_count_,
            early_sums_.empty() ? wider_bytes + working_bytes : wider_bytes / 2 - result_bytes};
  }

  void set_tiling(std::shared_ptr<const Tiling> tiling) { tiling_ = std::move(tiling); }

  /// For the gradients of a sum, which forward can compute while it has each tile at hand.
  const GradientSums& start_early_sums(at::TensorList inputs) {
    for (size_t i = 0; i < input_count_; ++i) early_sums_[targets_[i]] = start_sum_for(*targets_[i], inputs);
    return early_sums_;
  }

  void bypass(const GraphEdge& edge) {
    if (std::exchange(is_bypassed_, true)) return;
    next_edges() = {edge};
    release_variables();
  }

  void release_variables() override {
    const std::scoped_lock lock(mutex_);
    slots_.clear();
    early_sums_.clear();
  }

 private:
  // The chain's root links back to this node.
  void release_members() override { const Chain released = std::move(chain_); }

  [[nodiscard]] at::Tensor start_sum_for(const Expression& target, at::TensorList inputs) const {
    const bool is_input = target.kind == Expression::Kind::kInput;
    return start_sum(target, is_input ? inputs[chain_.position_of(target)] : at::Tensor(), device_);
  }

  // A view's own nodes lie between its edge and its base's node.
  static bool is_watched(GraphNode* node) {
    for (; node != nullptr; node = node->num_outputs() == 1 ? node->next_edge(0).function.get() : nullptr) {
      if (is_gradient_watched(*node)) return true;
      if (dynamic_cast<TiledBackward*>(node) != nullptr) break;
    }
    return false;
  }

  [[nodiscard]] variable_list unpack_inputs() const {
    variable_list inputs;
    const auto comparisons = std::make_shared<DeviceComparisons>();
    for (const auto& slot : slots_) inputs.push_back(slot->input->unpack(*comparisons));
    if (!device_.is_cpu()) {
      at_end_of_backward([comparisons] { TORCH_CHECK(!comparisons->take_first_difference(), SavedInput::kChanged); });
    }
    return inputs;
  }

  // A gradient that is batched, or is itself to be differentiated, needs the whole graph of its computation.
  variable_list differentiate_whole(const std::vector<size_t>& wanted, at::TensorList inputs,
                                    const at::Tensor& gradient) {
    const bool creates_graph = c10::GradMode::is_enabled();
    const OrdinaryForwardGuard ordinary(/*grad_mode=*/true);
    const OwnOperatorsGuard own;
    variable_list cuts(wanted.size());
    const at::Tensor root = run_whole(chain_, inputs, [&](const Expression& expression, at::Tensor value) {
      const auto found = std::ranges::find(wanted, &expression, [&](size_t i) { return targets_[i]; });
      if (found == wanted.end()) return value;
      const at::Tensor cut = with_history(value, next_edge(*found));
      return cuts[found - wanted.begin()] = cut.view_as(cut);
    });
    // Asking autograd for a cut's gradient would run on through it, to the cuts that it is computed from.
    variable_list results(wanted.size());
    std::vector<GraphEdge> edges;
    for (const at::Tensor& cut : cuts) edges.push_back(std::exchange(cut.grad_fn()->next_edges()[0], {}));
    if (root.requires_grad()) {
      const at::Tensor seed = gradient_of_tile(chain_, chain_.root().whole(), inputs, gradient);
      results = torch::autograd::grad({root}, cuts, {seed}, true, creates_graph, /*allow_unused=*/true);
    }
    for (size_t i = 0; i < cuts.size(); ++i) redirect(*cuts[i].grad_fn(), 0, edges[i]);
    return results;
  }

  variable_list differentiate(const std::vector<size_t>& wanted, const at::Tensor& gradient) {
    if (!allows_fast_backward(gradient)) return differentiate_whole(wanted, unpack_inputs(), gradient);
    const OwnOperatorsGuard own;
    const bool is_early = !early_sums_.empty() && wanted.back() < input_count_;
    GradientSums sums = std::exchange(early_sums_, {});
    if (!is_early) {
      sums.clear();
      const variable_list inputs = unpack_inputs();
      for (const size_t i : wanted) sums[targets_[i]] = start_sum_for(*targets_[i], inputs);
      if (!tiling_) tiling_ = std::make_shared<const Tiling>(choose_tiling(chain_, room_, device_));
      run_backward(chain_, *tiling_, inputs, gradient, sums);
    }
    variable_list results;
    for (const size_t i : wanted) {
      const at::Tensor sum = std::move(sums[targets_[i]]);
      results.push_back((is_early ? sum.mul_(gradient) : sum).to(targets_[i]->dtype));
    }
    return results;
  }

  /// The edges that get a gradient: none is sent past a deferred tensor whose own gradient is watched.
  std::vector<size_t> wanted_edges() {
    ska::flat_hash_set<const Expression*> reached{&chain_.root()};
    std::vector<size_t> wanted;
    for (auto each = chain_.expressions().rbegin(); each != chain_.expressions().rend(); ++each) {
      if (reached.count(*each) == 0 || !(*each)->needs_gradient) continue;
      const size_t i = std::ranges::find(targets_, *each) - targets_.begin();
      if (i < input_count_ || (i < targets_.size() && is_watched(next_edge(i).function.get()))) {
        if (task_should_compute_output(i)) wanted.push_back(i);
      } else {
        for (const ExpressionPtr& input : (*each)->inputs) reached.insert(input.get());
      }
    }
    std::ranges::sort(wanted);
    return wanted;
  }

  variable_list apply(variable_list&& gradients) override {
    if (is_bypassed_) return std::move(gradients);
    variable_list results(num_outputs());
    if (!gradients[0].defined()) return results;
    if (const auto contents = deferred_contents(gradients[0])) contents->make_whole(gradients[0]);
    const std::scoped_lock lock(mutex_);
    TORCH_CHECK(!slots_.empty(), torch::autograd::ERR_BACKWARD_TWICE);
    const std::vector<size_t> wanted = wanted_edges();
    if (wanted.empty()) return results;
    variable_list found = differentiate(wanted, gradients[0]);
    for (size_t i = 0; i < wanted.size(); ++i) results[wanted[i]] = std::move(found[i]);
    return results;
  }

  Chain chain_;
  const Room room_;
  const c10::Device device_;
  std::vector<std::shared_ptr<InputSlot>> slots_;  // by input
  std::vector<const Expression*> targets_;         // by edge, the inputs first
  size_t input_count_ = 0;
  std::shared_ptr<const Tiling> tiling_;
  GradientSums early_sums_;
  bool is_bypassed_ = false;
};

// The sums wait until backward, and there may be several losses before it. Gradients in float16 need the loss's scale,
// which only backward knows.
bool may_differentiate_in_forward(const BoundChain& bound) {
  const auto is_half = [](const Expression* each) { return each->dtype == at::kHalf; };
  return bound.chain.reduction().kind == Reduction::Kind::kSum && !is_in_backward() &&
         2 * gradient_sum_bytes(bound.chain) <= bound.room.budget_bytes &&
         std::ranges::none_of(bound.chain.expressions(), is_half);
}

void save_inputs(const BoundChain& bound, at::TensorList inputs, const std::vector<std::shared_ptr<InputSlot>>& slots,
                 TiledOperator::IsEvictable is_evictable) {
  for (size_t i = 0; i < inputs.size(); ++i) {
    const Expression& input = *bound.chain.inputs()[i];
    const bool evicts = is_evictable(inputs[i]);
    *slots[i] = {std::make_shared<SavedInput>(bound.inputs[i], inputs[i], evicts, bound.chain.is_weight(input)), true};
    if (evicts) bound.room.step->evictable_inputs.emplace(storage_of(inputs[i]), slots[i]->input);
    if (const auto shared = input.links.slot.lock(); shared && !shared->is_saved) *shared = *slots[i];
  }
}

}  // namespace

BoundChain::BoundChain(ExpressionPtr root, Reduction reduction, const HeldInputs& among, Room room, c10::Device device)
    : chain(std::move(root), std::move(reduction)), room(std::move(room)), device(device) {
  for (const Expression* input : chain.inputs()) {
    inputs.push_back(*std::ranges::find(among, input, [](const auto& held) { return held->expression().get(); }));
  }
}

std::vector<at::Tensor> BoundChain::tensors() const {
  std::vector<at::Tensor> result;
  result.reserve(inputs.size());
  for (const auto& input : inputs) result.push_back(input->tensor());
  return result;
}

GraphEdge make_deferred_node(const BoundChain& bound) {
  const Expression& root = bound.chain.root();
  if (!root.needs_gradient) return {};
  std::vector<std::shared_ptr<InputSlot>> slots;
  for (const auto& input : bound.inputs) {
    std::weak_ptr<InputSlot>& shared = input->expression()->links.slot;
    slots.push_back(shared.expired() ? std::make_shared<InputSlot>(InputSlot{std::make_shared<SavedInput>(input)})
                                     : shared.lock());
    shared = slots.back();
  }
  const auto node = make_node<TiledBackward>(bound, std::move(slots));
  const GraphEdge edge(node, node->add_input_metadata(stand_in_without_memory(root.sizes, root.dtype, bound.device)));
  root.set_edge(edge);
  return edge;
}

void bypass_deferred_node(const Expression& expression, const GraphEdge& edge) {
  if (auto* const node = dynamic_cast<TiledBackward*>(expression.edge().function.get())) node->bypass(edge);
}

at::Tensor run_in_tiles(const BoundChain& bound, Tiling chosen) {
  const Chain& chain = bound.chain;
  const auto tiling = std::make_shared<const Tiling>(std::move(chosen));
  const variable_list inputs = bound.tensors();
  const auto run = [&](TiledOperator::IsEvictable is_evictable) {
    if (!chain.root().needs_gradient) return run_forward(chain, *tiling, inputs, bound.device);
    std::vector<std::shared_ptr<InputSlot>> slots(inputs.size());
    std::ranges::generate(slots, [] { return std::make_shared<InputSlot>(); });
    const auto node = make_node<TiledBackward>(bound, slots);
    node->set_tiling(tiling);
    const GradientSums* const sums = may_differentiate_in_forward(bound) ? &node->start_early_sums(inputs) : nullptr;
    at::Tensor result = run_forward(chain, *tiling, inputs, bound.device, sums);
    save_inputs(bound, inputs, slots, is_evictable);
    set_gradient_edge(result, {node, node->add_input_metadata(result)});
    return result;
  };
  const auto rerun = [chain, tiling, device = bound.device](torch::jit::Stack& stack) {
    variable_list tensors;
    for (const c10::IValue& input : stack) tensors.push_back(input.toTensor());
    stack = {run_forward(chain, *tiling, tensors, device)};
  };
  return TiledOperator::record({inputs, run, rerun, {chain.seconds(bound.device), /*compute_bound=*/true}});
}

}  // namespace slimgrad::detail::tiles
