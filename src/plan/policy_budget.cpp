// With a budget: evict nothing until an allocation wouldn't fit, as Dynamic Tensor Rematerialization (DTR) does.
#include <algorithm>

#include "plan/policy.h"

namespace slimgrad::detail::plan {
namespace {

class BudgetPolicy final : public Policy {
 public:
  explicit BudgetPolicy(const Goal& goal)
      : Policy({.budget_bytes = goal.budget_bytes,
                .target_bytes = std::min(goal.budget_bytes, kUnlimited),
                .min_evicted_bytes = std::max<int64_t>(goal.min_evicted_bytes, 1)}) {}

  [[nodiscard]] bool holds_unsaved(const Liveness& liveness, const UnsavedValue& value) const override {
    return is_useful_checkpoint(liveness, value);
  }
};

}  // namespace

PolicyPtr budget_policy(const Goal& goal) {
  return std::make_shared<BudgetPolicy>(goal);
}

}  // namespace slimgrad::detail::plan
