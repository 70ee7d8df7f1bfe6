// The scheduler's decisions, apart from the writing of the trace, so that they can run on a finished trace too.
#pragma once

#include <deque>
#include <memory>
#include <vector>

#include "plan/cheap_recompute_queue.h"
#include "plan/eviction_queue.h"
#include "plan/goal.h"
#include "plan/liveness.h"
#include "plan/planner.h"
#include "plan/scheduler.h"

namespace slimgrad::detail::plan {

inline constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 4;

/// The level that backward keeps to.
struct Aim {
  int64_t bytes = kUnlimited;
  /// Whether memory is read off the baselines instead of the executor. Backward then does just what its forecast did,
  /// however far off the baselines are.
  bool by_baselines = false;
};

/// The calls mean what Scheduler's do, except that values and operators are in the trace already. A copy with another
/// executor goes on from the same state. What to hold is in keeper.cpp, and bringing it back in keeper_backward.cpp.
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
  bool make_room(int64_t incoming_bytes);

  void begin_backward(Aim aim);
  /// Starts a new count of replays. `fetch` calls it when it sees that another backward has begun.
  void begin_pass();
  void fetch(ValueId value, OpId by);
  void on_autograd_release(ValueId value, OpId by);

  [[nodiscard]] const Liveness& liveness() const { return liveness_; }
  [[nodiscard]] const Goal& goal() const { return goal_; }
  [[nodiscard]] Aim aim() const { return aim_; }
  [[nodiscard]] bool has_fetched(OpId op) const { return fetched_in_pass_[op] > 0; }
  /// What the goal and the plan ask for, or kUnlimited.
  [[nodiscard]] int64_t asked_bytes() const;
  /// By the baselines.
  [[nodiscard]] int64_t forward_peak_bytes() const { return forward_peak_bytes_; }
  /// Whether the replays of this backward, done and owed, take more than can be promised to anyone.
  [[nodiscard]] bool is_thrashing() const;
  /// The operators walked over and the values reviewed so far.
  [[nodiscard]] int64_t work() const { return liveness_.walked_ops() + reviews_; }

 private:
  struct Holding {
    int32_t locks = 0;
    int32_t unsaved_run = 0;  ///< The longest run of dropped, unsaved values that ends in it.
    bool replayed = false;    ///< What is held of it came from a replay or from the store.
  };

  // Deciding.
  void review_released(ValueId value);
  void review(ValueId value);
  void review_loosened();
  int32_t extend_unsaved_run(ValueId value);
  [[nodiscard]] bool is_worth_holding_unsaved(ValueId value);
  [[nodiscard]] bool is_advised(ValueId value) const;
  [[nodiscard]] bool has_advice(ValueId value) const;
  [[nodiscard]] bool may_evict(ValueId value) const;
  void take_bargains();

  // Evicting.
  [[nodiscard]] int64_t live_bytes() const;
  void slow_growth(int64_t incoming_bytes);
  [[nodiscard]] int64_t level_bytes() const { return std::max(aim_.bytes, reached_bytes_); }
  void leave_room(int64_t incoming_bytes);
  void evict_for(int64_t incoming_bytes);
  void drop_spares(int64_t down_to_bytes);
  bool evict_one();
  bool try_evict(ValueId value);
  [[nodiscard]] bool can_afford(double seconds) const;
  bool try_transfer(ValueId value, double seconds);
  void drop(ValueId value);
  void review_refused();

  // Bringing back.
  void turn_to(OpId by);
  void leave_behind(OpId op);
  void load(ValueId value);
  void recompute(ValueId value);
  [[nodiscard]] bool may_consume(const Op& op) const;
  void replay(OpId id);
  [[nodiscard]] int64_t backward_room(OpId by) const;
  void lock(ValueId value) { ++holdings_[value].locks; }
  void unlock(ValueId value);

  // In forwards. A forecast must stay within the first, and the second leaves room for its errors.
  static constexpr double kPromisedReplays = 3;
  static constexpr double kMostReplays = 4;

  Liveness liveness_;
  Executor* executor_;
  Goal goal_;
  std::shared_ptr<const Plan> plan_;
  bool exact_ = false;
  int64_t planned_aim_bytes_ = kUnlimited;

  std::vector<Holding> holdings_;
  EvictionQueue candidates_to_evict_;
  CheapRecomputeQueue bargains_;
  std::deque<ValueId> spares_;      ///< Unsaved values held in case they help, oldest first.
  std::vector<ValueId> refused_;    ///< EvictionQueue that couldn't be evicted when their turn came.
  std::vector<ValueId> discarded_;  ///< Since the last operator.
  bool refused_may_pass_ = false;

  Aim aim_;
  int64_t reached_bytes_ = 0;  ///< A level that we failed to get under. Aiming lower can't lower the peak.
  int64_t forward_peak_bytes_ = 0;
  double forward_seconds_ = 0;
  double saved_square_bytes_ = 0;
  bool has_evicted_ = false;

  OpId cursor_ = 0;
  OpId passed_ = kNever;  ///< Backward is done with the operators from this one on.
  OpId swept_ = 0;        ///< The inputs of the operators from this one on have been reviewed since it was.
  OpId fetcher_ = kNone;
  std::vector<ValueId> fetched_;  ///< Locked for `fetcher_`.
  int64_t taken_over_bytes_ = 0;  ///< Of values that it has unsaved, and holds until its backward ends.
  std::vector<OpId> batch_;       ///< The operators being replayed.
  std::vector<int32_t> fetched_in_pass_;
  int32_t pass_ = 0;
  OpId ops_when_pass_began_ = 0;
  int64_t reviews_ = 0;
  double replayed_seconds_ = 0;  ///< In this pass, with the transfers that it has decided on.
};

}  // namespace slimgrad::detail::plan
