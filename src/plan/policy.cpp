#include "plan/policy.h"

#include <utility>

namespace slimgrad::detail::plan {
namespace {

// A chain of unsaved values gets a checkpoint at this length, and sooner at a value with several readers, which is
// what a residual stream looks like.
constexpr int32_t kLongestUnsavedChain = 16;
constexpr int32_t kLongestUnsavedChainAtFork = 4;

}  // namespace

PolicyPtr make_policy(const Goal& goal, std::shared_ptr<const Plan> plan, bool exact) {
  PolicyPtr policy;
  switch (goal.kind) {
    case Goal::Kind::kFree:
      policy = no_budget_policy(goal);
      break;
    case Goal::Kind::kBudget:
      policy = budget_policy(goal);
      break;
    case Goal::Kind::kLeast:
      policy = least_memory_policy(goal, exact && plan != nullptr ? plan->target_bytes : kUnlimited);
      break;
  }
  if (plan != nullptr && !plan->greedy) policy = follow_plan_policy(std::move(policy), std::move(plan), exact);
  if (goal.evict_everything) policy = evict_everything_policy(std::move(policy));
  return policy;
}

bool is_useful_checkpoint(const Liveness& liveness, const UnsavedValue& value) {
  const Liveness::ValueState& state = liveness[value.id];
  if (state.producer == kNone) return true;  // later operators may read the same copy
  if (!liveness.is_recomputable(value.id)) return liveness.anchors_more_than_itself(value.id);
  return value.chain_length >= (state.readers > 1 ? kLongestUnsavedChainAtFork : kLongestUnsavedChain);
}

}  // namespace slimgrad::detail::plan
