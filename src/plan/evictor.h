// The mechanism of evicting values and bringing them back. It reads a trace but never writes one, so the simulator can
// run it on a finished trace.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "plan/cheap_recompute_queue.h"
#include "plan/eviction_queue.h"
#include "plan/goal.h"
#include "plan/liveness.h"
#include "plan/policy.h"
#include "plan/scheduler.h"

namespace slimgrad::detail::plan {

/// The level that the evictor keeps memory under.
struct MemoryTarget {
  int64_t bytes = kUnlimited;
  /// Whether live memory is computed from the trace's baselines instead of measured by the executor. Backward then
  /// repeats its forecast's decisions exactly, however wrong the baselines are.
  bool by_baselines = false;
  /// Whether it is the program's budget, for which more replays are allowed than for a level that we choose.
  bool is_stated = false;
};

// Note [Anchors]
// An anchor is a released value that can't be recomputed and that nothing wants yet: the result of an operator that
// can't be replayed, or the copy of an input. Plain PyTorch would free it. But once it is gone, the values that were
// computed from it can never be evicted, so it is evicted only if it anchors no more than its own size, or if nothing
// else is left.

/// Its calls mean the same as Scheduler's, except that values and operators are in the trace already. A Policy makes
/// the choices that depend on the goal. A forecast is a copy of the evictor that continues with another executor.
/// Evicting is in evictor.cpp, and fetching and replaying are in evictor_backward.cpp.
class Evictor {
 public:
  Evictor(const Trace& trace, Executor& executor, const Goal& goal);

  [[nodiscard]] Executor& executor() const { return *executor_; }
  void set_executor(Executor& executor) { executor_ = &executor; }
  void set_goal(const Goal& goal);
  void follow(std::shared_ptr<const Plan> plan, bool exact);

  void add_source();
  void add_op();
  void save(ValueId value, OpId by);
  void on_program_release(ValueId value);
  void on_program_acquire(ValueId value);
  [[nodiscard]] bool is_relied_on(ValueId value) const;
  void discard(ValueId value);
  void forget_discarded();
  bool make_room(int64_t incoming_bytes, bool is_for_probe = false);
  void evict_unsaved(bool only_unwanted = false);

  /// Before backward, brings back what `plan` would have held. See Note [Catching up].
  void catch_up(const Plan& plan);

  void begin_backward(MemoryTarget target);
  void aim_at(MemoryTarget target) { target_ = target; }
  /// Starts a new count of replays. `fetch` calls it when it sees that another backward has begun.
  void begin_pass();
  void fetch(ValueId value, OpId by, int64_t taken_bytes = 0);
  void end_node();
  void on_autograd_release(ValueId value, OpId by);

  [[nodiscard]] const Liveness& liveness() const { return liveness_; }
  [[nodiscard]] bool follows_exact_plan() const { return plan_ != nullptr && exact_; }
  [[nodiscard]] const MemoryTarget& target() const { return target_; }
  [[nodiscard]] const Goal& goal() const { return goal_; }
  [[nodiscard]] const Policy::Settings& settings() const { return policy_->settings(); }
  /// Whether a backward has passed an operator whose saved values live on: its graph is retained, or wasn't reached.
  [[nodiscard]] bool has_passed_saves() const { return retains_graph_ || has_skipped_saves_; }
  [[nodiscard]] bool has_fetched(OpId op) const { return fetched_in_pass_[op] > 0; }
  [[nodiscard]] bool is_in_first_pass() const { return pass_ == planned_pass_; }
  /// Whether an earlier backward reached `op`, and the latest didn't.
  [[nodiscard]] bool has_left_behind(OpId op) const { return has_fetched(op) && fetched_in_pass_[op] < pass_; }
  /// Forward's peak so far, computed from the baselines.
  [[nodiscard]] int64_t forward_peak_bytes() const { return forward_peak_bytes_; }
  /// Whether this backward's replays, done and pending, take longer than its target may cost.
  [[nodiscard]] bool is_thrashing() const;
  /// Whether backward has evicted a value whose replay has no room when it is due. It may still fit, if the value comes
  /// back earlier on the way to another.
  [[nodiscard]] bool has_gambled() const { return has_gambled_; }
  /// The operators walked over and the values reviewed so far.
  [[nodiscard]] int64_t work() const { return liveness_.walked_ops() + reviews_; }

 private:
  struct ValueState {
    int32_t locks = 0;          ///< A locked value is in use by a backward node or a replay, and can't be evicted.
    int32_t unsaved_chain = 0;  ///< See UnsavedValue::chain_length.
    bool restored = false;      ///< The held tensor came from a replay or from the offload store.
    bool is_in_anchors = false;
  };

  // Reviewing a value: deciding whether it is freed, held or queued for eviction.
  void update_policy();
  void review_released(ValueId value);
  void review(ValueId value);
  void review_changed();
  int32_t extend_unsaved_chain(ValueId value);
  [[nodiscard]] bool should_hold_unsaved(ValueId value);
  [[nodiscard]] bool may_evict(ValueId value) const;
  [[nodiscard]] bool is_anchor(ValueId value) const;

  // Evicting.
  /// Under what a value's replay must stay for the value to be evicted.
  enum class Ceiling {
    kNone,
    kPlainsPeak,  ///< For evictions that memory isn't short enough to call for.
    kLevel,       ///< By backward's baselines, so not in forward.
  };
  [[nodiscard]] int64_t live_bytes() const;
  [[nodiscard]] int64_t level_bytes() const { return std::max(target_.bytes, overshoot_level_bytes_); }
  void limit_growth(int64_t incoming_bytes, int64_t allowance_bytes);
  void leave_room(int64_t incoming_bytes);
  void evict_for(int64_t incoming_bytes);
  void pay_for_unsaved();
  void evict_cheap_values();
  bool evict_one(Ceiling ceiling);
  [[nodiscard]] bool is_spared_by_probe(ValueId value) const;
  bool evict_as_last_resort();
  bool evict_anchor(bool only_if_useless);
  bool try_evict(ValueId value, Ceiling ceiling = Ceiling::kNone);
  [[nodiscard]] bool has_room_to_replay(ValueId value, int64_t footprint_bytes, Ceiling ceiling) const;
  [[nodiscard]] int64_t waiting_bytes(OpId op, bool in_later_pass) const;
  [[nodiscard]] bool can_afford(double seconds) const;
  bool try_transfer(ValueId value, double seconds);
  void evict(ValueId value);
  void retry_deferred();

  // Bringing values back.
  void begin_node(OpId by);
  void unlock_fetched(size_t count, OpId next);
  void evict_passed_checkpoints(OpId op);
  void load(ValueId value);
  void recompute(ValueId value);
  void try_recompute(ValueId value, bool may_give_up);
  bool make_room_for_replay(OpId op);
  [[nodiscard]] ValueId later_input_in_the_way(size_t position) const;
  [[nodiscard]] bool may_consume(const Op& op) const;
  void replay(OpId id);
  [[nodiscard]] int64_t backward_room(OpId by) const;
  void lock(ValueId value) { ++states_[value].locks; }
  void unlock(ValueId value);

  // Bounds on one backward's replays, as multiples of forward's time. In each pair, a forecast must keep to the first,
  // and evictions stop at the second, which leaves a margin for errors in the forecast.
  // For "min", plans, and the advice in an error:
  static constexpr double kChosenReplays = 3;
  static constexpr double kMostReplays = 4;
  // For a budget that the program has stated. Greedy choices vary, and mustn't get one refused that "min" reaches or
  // that an error has advised. The second is also for a retained graph, whose later backwards no forecast foresees.
  static constexpr double kAcceptedReplays = 5;
  static constexpr double kMostReplaysWithinBudget = 8;

  Liveness liveness_;
  Executor* executor_;
  Goal goal_;
  std::shared_ptr<const Plan> plan_;
  bool exact_ = false;
  PolicyPtr policy_;  ///< Made from the three members above.

  std::vector<ValueState> states_;
  EvictionQueue eviction_queue_;
  CheapRecomputeQueue cheap_queue_;
  std::deque<ValueId> anchors_;     ///< Some may have ceased to be one.
  std::vector<ValueId> deferred_;   ///< Taken from `eviction_queue_`, but too costly to evict at the time.
  std::vector<ValueId> too_large_;  ///< Likewise, but their replays had no room.
  int64_t plain_peak_at_retry_bytes_ = 0;
  bool should_retry_deferred_ = false;
  bool is_for_probe_ = false;       ///< During a call of `make_room` that says so.
  std::vector<ValueId> probed_;     ///< Taken from `eviction_queue_` in that call, and spared.
  std::vector<ValueId> discarded_;  ///< Since the last operator.

  MemoryTarget target_;
  /// The highest level at which nothing was left to evict. Evicting to stay below it can't lower the peak any more.
  int64_t overshoot_level_bytes_ = 0;
  int64_t forward_peak_bytes_ = 0;
  int64_t plain_peak_bytes_ = 0;  ///< The same if nothing had been evicted.
  double forward_seconds_ = 0;
  bool has_been_short_ = false;  ///< Of memory.
  int64_t reviews_ = 0;

  OpId latest_saver_ = kNone;
  OpId cursor_ = 0;               ///< The operator that forward or backward has reached.
  OpId passed_ = kNever;          ///< Backward is done with the operators from this one on.
  OpId swept_ = 0;                ///< `evict_passed_checkpoints` has handled the operators from this one on.
  OpId fetcher_ = kNone;          ///< The operator whose backward node is running.
  std::vector<ValueId> fetched_;  ///< Locked for `fetcher_`.
  int64_t taken_over_bytes_ = 0;  ///< Of values that autograd has released, but that the running node still holds.
  std::vector<OpId> batch_;       ///< The operators being replayed.

  // A pass is one call of backward. They are numbered from 1.
  int32_t pass_ = 0;
  int32_t planned_pass_ = 0;    ///< The first since `begin_backward`.
  bool retains_graph_ = false;  ///< Whether a node has run and kept what it saved.
  bool has_skipped_saves_ = false;
  bool has_gambled_ = false;
  OpId ops_when_pass_began_ = 0;
  std::vector<int32_t> fetched_in_pass_;  ///< By operator: the last pass in which it fetched, or 0.
  double replayed_seconds_ = 0;           ///< In this pass, including the transfers that it has decided on.
};

}  // namespace slimgrad::detail::plan
