// For tests of exactness: evict every value as soon as possible, at any cost, to exercise every replay.
#include <utility>

#include "plan/policy.h"

namespace slimgrad::detail::plan {
namespace {

class EvictEverythingPolicy final : public Policy {
 public:
  EvictEverythingPolicy(const Settings& settings, PolicyPtr base) : Policy(settings), base_(std::move(base)) {}

  [[nodiscard]] bool evicts_on_release(ValueId /*value*/) const override { return true; }
  [[nodiscard]] bool evicts_if_cheap(ValueId value) const override { return base_->evicts_if_cheap(value); }
  [[nodiscard]] bool evicts_first(ValueId value) const override { return base_->evicts_first(value); }

  [[nodiscard]] bool holds_unsaved(const Liveness& liveness, const UnsavedValue& value) const override {
    return !liveness.is_recomputable(value.id);
  }

  // Alternating makes replays read offloaded values.
  [[nodiscard]] bool prefers_offload(ValueId value, bool /*restored*/, bool /*offload_is_faster*/) const override {
    return value % 2 == 0;
  }

  [[nodiscard]] std::optional<int64_t> growth_allowance_bytes(const Liveness& liveness) const override {
    return base_->growth_allowance_bytes(liveness);
  }

 private:
  PolicyPtr base_;
};

}  // namespace

PolicyPtr evict_everything_policy(PolicyPtr base) {
  Policy::Settings settings = base->settings();
  settings.min_evicted_bytes = 0;
  settings.limits_replays = false;
  return std::make_shared<EvictEverythingPolicy>(settings, std::move(base));
}

}  // namespace slimgrad::detail::plan
