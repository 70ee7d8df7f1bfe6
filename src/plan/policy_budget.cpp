// With a budget: evict nothing until an allocation wouldn't fit, as Dynamic Tensor Rematerialization (DTR) does.
#include <algorithm>

#include "plan/policy.h"

namespace slimgrad::detail::plan {
namespace {

// A step that has saved less than this share of its budget is far from needing checkpoints.
constexpr double kRoomyShare = 0.125;

class BudgetPolicy final : public Policy {
 public:
  explicit BudgetPolicy(const Goal& goal)
      : Policy({.budget_bytes = goal.budget_bytes,
                .target_bytes = std::min(goal.budget_bytes, kUnlimited),
                .cheap_replay_share = goal.evicts_cheap_values ? kCheapReplayShare : 0,
                .min_evicted_bytes = std::max<int64_t>(goal.min_evicted_bytes, 1)}) {}

  [[nodiscard]] bool evicts_if_cheap(ValueId /*value*/) const override { return settings().cheap_replay_share > 0; }

  [[nodiscard]] bool holds_unsaved(const Liveness& liveness, const UnsavedValue& value) const override {
    if (evicts_if_cheap(value.id) && liveness.saved_bytes() < share_of(settings().target_bytes, kRoomyShare)) {
      return false;
    }
    return is_useful_checkpoint(liveness, value);
  }
};

}  // namespace

PolicyPtr budget_policy(const Goal& goal) {
  return std::make_shared<BudgetPolicy>(goal);
}

}  // namespace slimgrad::detail::plan
