// For `budget="min"`: keep to the level that a plan has found, or without a plan to a square-root schedule.
#include <algorithm>
#include <cmath>

#include "plan/policy.h"

namespace slimgrad::detail::plan {
namespace {

class LeastMemoryPolicy final : public Policy {
 public:
  LeastMemoryPolicy(const Goal& goal, int64_t planned_target_bytes)
      : Policy({.target_bytes = planned_target_bytes,
                .min_evicted_bytes = std::max<int64_t>(goal.min_evicted_bytes, 1)}) {}

  [[nodiscard]] bool holds_unsaved(const Liveness& liveness, const UnsavedValue& value) const override {
    return is_useful_checkpoint(liveness, value);
  }

  // The first forward doesn't know how long it will be, so the allowance grows with it. For n saved values of one size
  // it is sqrt(n) / 2 of them: the order of the checkpoints in Chen et al.'s sublinear-memory training.
  [[nodiscard]] std::optional<int64_t> growth_allowance_bytes(const Liveness& liveness) const override {
    return static_cast<int64_t>(0.5 * std::sqrt(liveness.sum_of_squared_saved_bytes()));
  }
};

}  // namespace

PolicyPtr least_memory_policy(const Goal& goal, int64_t planned_target_bytes) {
  return std::make_shared<LeastMemoryPolicy>(goal, planned_target_bytes);
}

}  // namespace slimgrad::detail::plan
