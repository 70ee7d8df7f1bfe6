// Following a plan. One for exactly these sizes decides each value's treatment at its release; one for other sizes only
// says what to evict first. Values beyond the plan's end are left to the goal's own policy.
#include <utility>

#include "plan/policy.h"

namespace slimgrad::detail::plan {
namespace {

class FollowPlanPolicy final : public Policy {
 public:
  FollowPlanPolicy(const Settings& settings, PolicyPtr base, std::shared_ptr<const Plan> plan, bool exact)
      : Policy(settings), base_(std::move(base)), plan_(std::move(plan)), exact_(exact) {}

  [[nodiscard]] bool evicts_on_release(ValueId value) const override { return exact_ && plan_evicts(value); }

  [[nodiscard]] bool evicts_if_cheap(ValueId value) const override {
    return !(exact_ && plan_covers(value)) && base_->evicts_if_cheap(value);
  }

  [[nodiscard]] bool evicts_first(ValueId value) const override { return plan_evicts(value); }

  [[nodiscard]] bool holds_unsaved(const Liveness& liveness, const UnsavedValue& value) const override {
    if (settings().evicts_on_demand && plan_covers(value.id) && !value.restored) {
      if (!plan_evicts(value.id)) return true;
      if (exact_) return false;
    }
    return base_->holds_unsaved(liveness, value);
  }

  [[nodiscard]] bool prefers_offload(ValueId value, bool restored, bool offload_is_faster) const override {
    if (exact_ && plan_covers(value) && !restored) {
      if (plan_->treatments[value] == Treatment::kOffload) return true;
      if (plan_->treatments[value] == Treatment::kRecompute) return false;
    }
    return base_->prefers_offload(value, restored, offload_is_faster);
  }

  [[nodiscard]] std::optional<int64_t> growth_allowance_bytes(const Liveness& liveness) const override {
    return base_->growth_allowance_bytes(liveness);
  }

 private:
  [[nodiscard]] bool plan_covers(ValueId value) const { return value < std::ssize(plan_->treatments); }
  [[nodiscard]] bool plan_evicts(ValueId value) const {
    return plan_covers(value) && plan_->treatments[value] != Treatment::kHold;
  }

  PolicyPtr base_;
  std::shared_ptr<const Plan> plan_;
  bool exact_;
};

}  // namespace

PolicyPtr follow_plan_policy(PolicyPtr base, std::shared_ptr<const Plan> plan, bool exact) {
  Policy::Settings settings = base->settings();
  if (exact) settings.pays_for_unsaved_from_bytes = kUnlimited;  // it holds one only if a replay will read it
  return std::make_shared<FollowPlanPolicy>(settings, std::move(base), std::move(plan), exact);
}

}  // namespace slimgrad::detail::plan
