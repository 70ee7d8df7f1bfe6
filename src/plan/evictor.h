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

/// Its calls mean the same as Scheduler's, except that values and operators are in the trace already. A Policy makes
/// the choices that depend on the goal. A forecast is a copy of the evictor that continues with another executor.
/// Evicting is in evictor.cpp, and fetching and replaying are in evictor_backward.cpp.
class Evictor {
 public:
  Evictor(const Trace& trace, Executor& executor, const Goal& goal);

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
  bool make_room(int64_t incoming_bytes, bool keeps_history = false);
  void evict_unsaved();

  void begin_backward(MemoryTarget target);
  /// Starts a new count of replays. `fetch` calls it when it sees that another backward has begun.
  void begin_pass();
  void fetch(ValueId value, OpId by, int64_t taken_bytes = 0);
  void end_node();
  void on_autograd_release(ValueId value, OpId by);

  [[nodiscard]] const Liveness& liveness() const { return liveness_; }
  [[nodiscard]] const Goal& goal() const { return goal_; }
  [[nodiscard]] const Policy::Settings& settings() const { return policy_->settings(); }
  [[nodiscard]] bool has_evicted() const { return has_evicted_; }
  [[nodiscard]] bool has_fetched(OpId op) const { return fetched_in_pass_[op] > 0; }
  /// Forward's peak so far, computed from the baselines.
  [[nodiscard]] int64_t forward_peak_bytes() const { return forward_peak_bytes_; }
  /// Whether this backward's replays, done and pending, take longer than its target may cost.
  [[nodiscard]] bool is_thrashing() const;
  /// The operators walked over and the values reviewed so far.
  [[nodiscard]] int64_t work() const { return liveness_.walked_ops() + reviews_; }

 private:
  struct ValueState {
    int32_t locks = 0;          ///< A locked value is in use by a backward node or a replay, and can't be evicted.
    int32_t unsaved_chain = 0;  ///< See UnsavedValue::chain_length.
    bool restored = false;      ///< The held tensor came from a replay or from the offload store.
  };

  // Reviewing a value: deciding whether it is freed, held or queued for eviction.
  void update_policy();
  void review_released(ValueId value);
  void review(ValueId value);
  void review_changed();
  int32_t extend_unsaved_chain(ValueId value);
  [[nodiscard]] bool should_hold_unsaved(ValueId value);
  [[nodiscard]] bool may_evict(ValueId value) const;

  // Evicting.
  [[nodiscard]] int64_t live_bytes() const;
  [[nodiscard]] int64_t level_bytes() const { return std::max(target_.bytes, overshoot_level_bytes_); }
  void limit_growth(int64_t incoming_bytes, int64_t allowance_bytes);
  void leave_room(int64_t incoming_bytes);
  void evict_for(int64_t incoming_bytes);
  void evict_unsaved_checkpoints(int64_t down_to_bytes);
  void evict_cheap_values();
  bool evict_one();
  bool try_evict(ValueId value);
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
  std::deque<ValueId> unsaved_checkpoints_;  ///< Oldest first. Filled only until `has_evicted_`.
  std::vector<ValueId> deferred_;            ///< Taken from `eviction_queue_`, but too costly to evict at the time.
  bool should_retry_deferred_ = false;
  bool keeps_history_ = false;      ///< During a call of `make_room` that says so.
  std::vector<ValueId> discarded_;  ///< Since the last operator.

  MemoryTarget target_;
  /// The highest level at which nothing was left to evict. Evicting to stay below it can't lower the peak any more.
  int64_t overshoot_level_bytes_ = 0;
  int64_t forward_peak_bytes_ = 0;
  double forward_seconds_ = 0;
  bool has_evicted_ = false;  ///< Whether a value that backward needs has been evicted.
  int64_t reviews_ = 0;

  OpId cursor_ = 0;               ///< The operator that forward or backward has reached.
  OpId passed_ = kNever;          ///< Backward is done with the operators from this one on.
  OpId swept_ = 0;                ///< `evict_passed_checkpoints` has handled the operators from this one on.
  OpId fetcher_ = kNone;          ///< The operator whose backward node is running.
  std::vector<ValueId> fetched_;  ///< Locked for `fetcher_`.
  int64_t taken_over_bytes_ = 0;  ///< Of values that autograd has released, but that the running node still holds.
  std::vector<OpId> batch_;       ///< The operators being replayed.

  // A pass is one call of backward. They are numbered from 1.
  int32_t pass_ = 0;
  bool retains_graph_ = false;  ///< Whether a node has run and kept what it saved.
  OpId ops_when_pass_began_ = 0;
  std::vector<int32_t> fetched_in_pass_;  ///< By operator: the last pass in which it fetched, or 0.
  double replayed_seconds_ = 0;           ///< In this pass, including the transfers that it has decided on.
};

}  // namespace slimgrad::detail::plan
