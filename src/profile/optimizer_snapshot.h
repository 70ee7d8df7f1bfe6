// The part of undoing a trial run that lies in a LibTorch optimiser's plain members, which no operator touches.
#pragma once

#include <torch/optim/optimizer.h>

#include <memory>
#include <utility>
#include <vector>

namespace slimgrad::detail {

/// Its destructor restores the optimiser's step counts and options, and drops the state that was made meanwhile. The
/// state's tensors are shared and not copied: TrialRun restores their contents.
class OptimizerSnapshot {
 public:
  /// `optimizer` may be null. It is const because callers get it back unchanged.
  explicit OptimizerSnapshot(const torch::optim::Optimizer* optimizer)
      : optimizer_(const_cast<torch::optim::Optimizer*>(optimizer)) {
    if (optimizer == nullptr) return;
    for (const auto& [weight, state] : optimizer->state()) states_.emplace(weight, state->clone());
    for (const auto& group : optimizer->param_groups()) options_.push_back(group.options().clone());
  }

  ~OptimizerSnapshot() {
    if (optimizer_ == nullptr) return;
    std::swap(optimizer_->state(), states_);
    auto& groups = optimizer_->param_groups();
    for (size_t i = 0; i < groups.size() && i < options_.size(); ++i) groups[i].set_options(std::move(options_[i]));
  }
  OptimizerSnapshot(const OptimizerSnapshot&) = delete;
  OptimizerSnapshot& operator=(const OptimizerSnapshot&) = delete;

 private:
  torch::optim::Optimizer* optimizer_;
  ska::flat_hash_map<void*, std::unique_ptr<torch::optim::OptimizerParamState>> states_;
  std::vector<std::unique_ptr<torch::optim::OptimizerOptions>> options_;
};

}  // namespace slimgrad::detail
