// With a budget: evict nothing until an allocation wouldn't fit, as Dynamic Tensor Rematerialization (DTR) does.
#include <algorithm>

#include "plan/policy.h"

namespace slimgrad::detail::plan {
namespace {

// A step may never run short of memory, and its checkpoints would then only cost the replays that pay for them. So it
// holds none until it has filled this share of its budget. Anchors are held much sooner, since their loss is final.
constexpr double kShareForCheckpoints = 1.0 / 2;
constexpr double kShareForAnchors = 1.0 / 64;
constexpr double kShareForAnchorsUnderLimit = 1.0 / 8;

class BudgetPolicy final : public Policy {
 public:
  explicit BudgetPolicy(const Goal& goal)
      : Policy({.budget_bytes = goal.budget_bytes,
                .target_bytes = std::min(goal.budget_bytes, kUnlimited),
                .pays_for_unsaved_from_bytes = share_of(
                    goal.budget_bytes, goal.evicts_cheap_values ? kShareForAnchorsUnderLimit : kShareForAnchors),
                .cheap_replay_share = goal.evicts_cheap_values ? kCheapReplayShare : 0,
                .min_evicted_bytes = std::max<int64_t>(goal.min_evicted_bytes, 1)}) {}

  [[nodiscard]] bool evicts_if_cheap(ValueId /*value*/) const override { return settings().cheap_replay_share > 0; }

  [[nodiscard]] bool holds_unsaved(const Liveness& liveness, const UnsavedValue& value) const override {
    const int64_t from_bytes = liveness.is_recomputable(value.id)
                                   ? share_of(settings().target_bytes, kShareForCheckpoints)
                                   : settings().pays_for_unsaved_from_bytes;
    if (liveness[value.id].producer != kNone && value.pressure_bytes < from_bytes) return false;
    return is_useful_checkpoint(liveness, value);
  }
};

}  // namespace

PolicyPtr budget_policy(const Goal& goal) {
  return std::make_shared<BudgetPolicy>(goal);
}

}  // namespace slimgrad::detail::plan
