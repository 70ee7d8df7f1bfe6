// The choices that depend on the goal or on a plan. The evictor asks a policy, and does the evicting itself.
#pragma once

#include <memory>
#include <optional>

#include "plan/goal.h"
#include "plan/liveness.h"
#include "plan/planner.h"

namespace slimgrad::detail::plan {

/// A released value that nobody has saved and no pending replay reads. Plain PyTorch would free it, but it could serve
/// as a checkpoint for later replays.
struct UnsavedValue {
  ValueId id = kNone;
  /// The length of the longest chain of evicted, unsaved values that would end in this value if it were evicted.
  int32_t chain_length = 0;
  bool restored = false;  ///< It came from a replay or from the offload store, not from forward.
  /// How full memory has been: forward's peak so far, or kUnlimited once memory has been short.
  int64_t pressure_bytes = 0;
};

/// A policy is immutable, so a copy of the evictor shares it. Its answers are preferences: the evictor refuses any
/// eviction that would lose a saved value.
class Policy {
 public:
  /// The choices that are the same for every value.
  struct Settings {
    /// What `make_room` reports against.
    std::optional<int64_t> budget_bytes;
    /// The level to keep memory under.
    int64_t target_bytes = kUnlimited;
    /// Whether values are evicted when memory is short. That takes checkpoints, so the executor then holds every new
    /// value. Otherwise it holds only saved ones, and a replay's intermediate results are freed at once.
    bool evicts_on_demand = true;
    /// Once forward's peak has reached this, holding unsaved values is paid for by evicting as many bytes of saved
    /// ones, so that the step holds no more than plain PyTorch.
    int64_t pays_for_unsaved_from_bytes = kUnlimited;
    /// The share of forward's time that may go to replays of the values that `evicts_if_cheap` selects.
    double cheap_replay_share = 0;
    /// Smaller saved values are never evicted.
    int64_t min_evicted_bytes = 0;
    /// Whether evictions stop before backward would thrash.
    bool limits_replays = true;
  };

  explicit Policy(const Settings& settings) : settings_(settings) {}
  virtual ~Policy() = default;

  [[nodiscard]] const Settings& settings() const { return settings_; }

  /// Whether `value` is evicted as soon as the program releases it, even if its replay keeps larger values alive.
  [[nodiscard]] virtual bool evicts_on_release(ValueId /*value*/) const { return false; }

  /// Whether a released `value` is a candidate for the CheapRecomputeQueue.
  [[nodiscard]] virtual bool evicts_if_cheap(ValueId /*value*/) const { return false; }

  /// Whether `value` goes ahead of the others when memory is short.
  [[nodiscard]] virtual bool evicts_first(ValueId /*value*/) const { return false; }

  [[nodiscard]] virtual bool holds_unsaved(const Liveness& liveness, const UnsavedValue& value) const = 0;

  /// Chooses for a value that could be either offloaded or recomputed. `restored` is as in UnsavedValue.
  [[nodiscard]] virtual bool prefers_offload(ValueId /*value*/, bool /*restored*/, bool offload_is_faster) const {
    return offload_is_faster;
  }

  /// While there is no target: the bytes of evictable values that may be held even if they raise the peak.
  /// Nothing means any amount.
  [[nodiscard]] virtual std::optional<int64_t> growth_allowance_bytes(const Liveness& /*liveness*/) const {
    return std::nullopt;
  }

 private:
  Settings settings_;
};

/// The `cheap_replay_share` of a policy that has one. Forward is about a third of a step, so this is 6% of the step.
inline constexpr double kCheapReplayShare = 0.18;

using PolicyPtr = std::shared_ptr<const Policy>;

/// The policy for `goal`, combined with `plan` if there is one. See Scheduler::follow for `exact`.
PolicyPtr make_policy(const Goal& goal, std::shared_ptr<const Plan> plan, bool exact);

// One for each kind of goal.
PolicyPtr no_budget_policy(const Goal& goal);
PolicyPtr budget_policy(const Goal& goal);
PolicyPtr least_memory_policy(const Goal& goal, int64_t planned_target_bytes);

// These override some of the choices of `base`.
PolicyPtr follow_plan_policy(PolicyPtr base, std::shared_ptr<const Plan> plan, bool exact);
PolicyPtr evict_everything_policy(PolicyPtr base);

/// Whether an unsaved value is worth its memory to a policy that evicts on demand.
bool is_useful_checkpoint(const Liveness& liveness, const UnsavedValue& value);

}  // namespace slimgrad::detail::plan
