// Without a budget: recompute only what is nearly free, and never hold what plain PyTorch wouldn't.
#include <algorithm>

#include "plan/policy.h"

namespace slimgrad::detail::plan {
namespace {

class NoBudgetPolicy final : public Policy {
 public:
  explicit NoBudgetPolicy(const Goal& goal)
      : Policy({.evicts_on_demand = false,
                .cheap_replay_share = kCheapReplayShare,
                .min_evicted_bytes = std::max<int64_t>(goal.min_evicted_bytes, 1)}) {}

  [[nodiscard]] bool evicts_if_cheap(ValueId /*value*/) const override { return true; }

  [[nodiscard]] bool holds_unsaved(const Liveness& /*liveness*/, const UnsavedValue& /*value*/) const override {
    return false;
  }
};

}  // namespace

PolicyPtr no_budget_policy(const Goal& goal) {
  return std::make_shared<NoBudgetPolicy>(goal);
}

}  // namespace slimgrad::detail::plan
