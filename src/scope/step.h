// One training step: from the first operator in a scope until its last graph is released.
#pragma once

#include "budget/memory_profile.h"
#include "budget/plan_cache.h"
#include "scope/overflow.h"
#include "scope/report.h"
#include "scope/small_loop.h"
#include "scope/step_lifetime.h"
#include "scope/step_lock.h"
#include "scope/step_log.h"
#include "tape/tape.h"
#include "tiles/tiling.h"
#include "torch/placement.h"

namespace slimgrad::detail {

class PackedTensor;
class ScopeDispatcher;
class ScopeState;

/// Joins a tape to the meter, the plans and the budget of its scopes. It is owned by the tensors that it saved, and by
/// the dispatcher while the scope is entered. Any thread may call it: see Note [The step's lock].
/// Recording and the budget's check are in step_forward.cpp, and unpacking is in step_backward.cpp.
class Step final : public WriteListener, public PressureListener, public std::enable_shared_from_this<Step> {
 public:
  /// A model that is spread over several accelerators has a step on each. All but the first are `is_sibling`.
  static std::shared_ptr<Step> start(const std::shared_ptr<ScopeState>& scope, c10::Device device, bool is_sibling);
  ~Step() override;

  /// An inner scope takes part: it can tighten the goal, and is told how the step went.
  void join(const std::shared_ptr<ScopeState>& scope);

  /// Stops counting and reports to the scopes. What is left of the graph still works.
  void finish();

  /// The dispatcher that is recording it, if any, for an accelerator's autograd thread to find.
  void set_dispatcher(std::weak_ptr<ScopeDispatcher> dispatcher);
  [[nodiscard]] std::shared_ptr<ScopeDispatcher> dispatcher();

  // Forward.

  /// Where a call began.
  struct CallSite {
    plan::OpId first_op;  ///< The operators from this one on ran inside it.
    GraphMark graph;
  };

  /// Comes before a call runs.
  Call prepare(const OpRule& rule, const c10::OperatorHandle* op, Arguments arguments, CallSite& site);
  /// Records a call that has run, and takes over what autograd saved in it.
  void commit(Call& call, const CallSite& site, Arguments results, c10::ArrayRef<std::shared_ptr<PackedTensor>> saved);
  void abandon(Call& call);

  /// Whether operators are passed on unrecorded for now, and the results of one that was. See Note [Small loops].
  [[nodiscard]] bool skips_small_loop() const { return !has_goal_ && small_loop_.is_running(); }
  void note_skipped(Arguments results);

  /// The device has run out of memory within the budget, as when it is fragmented. The step aims lower from now on.
  /// Returns whether anything could be freed.
  bool back_off();

  /// The program leaves the scope. Returns the error to throw if the budget can't be met.
  std::optional<BudgetError> end_forward();

  /// While it lives, this thread's allocations may throw OverLimit. See Note [A limit is real memory].
  class Stoppable {
   public:
    explicit Stoppable(const Step* step);
    ~Stoppable();
    Stoppable(const Stoppable&) = delete;
    Stoppable& operator=(const Stoppable&) = delete;

   private:
    const Step* outer_;
  };

  /// Ends the step after an OverLimit from the operator `name`, and returns the error to throw.
  BudgetError stop(const OverLimit& over, std::string_view name);

  /// Whether it has a goal, and none of its scopes is exact.
  [[nodiscard]] bool may_tile() const { return has_goal_ && !is_exact_; }
  /// See Note [Choosing tiles].
  [[nodiscard]] tiles::Room room_for_tiles(bool counts_saved);
  tiles::StepTiles& tiles() { return *tiles_; }

  void keep(const at::Tensor& tensor);
  void end_block();  ///< See Note [Sharded blocks].

  // Backward, for the packed tensors. With `is_recorded`, it builds a graph whose operators the step records.

  at::Tensor unpack(SavedId id, bool is_recorded);
  void on_autograd_release(SavedId id, int64_t bytes) noexcept;

  // What happens to memory.

  void before_write(const c10::Storage& storage) override;
  void on_pressure(int64_t bytes) override;

  /// A monitored kernel has taken a pointer to `storage`, perhaps only to read. Returns a copy if replays need one.
  c10::Storage snapshot_if_needed(const c10::Storage& storage);
  /// The kernel did write `storage`, and `snapshot` is that copy.
  void after_write(const c10::Storage& storage, c10::Storage snapshot);

  // What others may know.

  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] bool is_sibling() const { return is_sibling_; }
  [[nodiscard]] const StepLifetime& lifetime() const { return lifetime_; }
  [[nodiscard]] bool is_finished() const { return is_finished_; }
  [[nodiscard]] bool is_over(bool at_entry) const { return is_finished_ || lifetime_.is_over(at_entry); }
  /// Whether it evicts to make room, and whether it may raise BudgetError.
  [[nodiscard]] bool has_goal() const { return has_goal_; }
  [[nodiscard]] bool has_budget() const { return has_budget_; }
  /// Whether its operators and sizes so far match a step that finished backward. Such a step is seldom refused.
  [[nodiscard]] bool is_known() const { return is_known_; }
  /// Whether a backward has accumulated gradients, as opposed to returning some.
  [[nodiscard]] bool has_trained() const { return has_trained_; }
  /// Freeing a tensor or replaying can run the program's own code, such as a finaliser, under the lock.
  [[nodiscard]] bool is_locked_by_this_thread() const { return lock_.is_held_by_this_thread(); }
  /// Nothing orders a replay against other streams, so their operators are left to PyTorch.
  [[nodiscard]] bool is_on_its_stream() const { return stream_ && current_stream(device_) == stream_; }
  [[nodiscard]] const std::weak_ptr<WriteListener>& as_listener() const { return as_listener_; }
  [[nodiscard]] bool knows_history_of(const at::Tensor& tensor);
  [[nodiscard]] Report report();

  /// PyTorch only prints the warnings of an accelerator's autograd thread, and those from outside its own functions.
  /// The bindings set a better way.
  static inline c10::WarningHandler* device_warning_handler = nullptr;

 private:
  // Forward and backward are two axes, since either can follow the other any number of times: a gradient penalty has a
  // forward after a backward, and a retained graph has several backwards.
  enum class Forward {
    kOpen,     ///< Operators have been recorded since the budget was last checked.
    kChecked,  ///< The scope was left, or a backward began.
  };
  enum class Backward {
    kUnplanned,  ///< The planner has no baselines yet for the backward of the latest operators.
    kPlanned,
  };

  class Locked;

  Step(const std::shared_ptr<ScopeState>& scope, c10::Device device, bool is_sibling);

  void adopt_goal();
  void listen_for_pressure();
  void follow_limit();
  void follow_match();
  [[nodiscard]] std::optional<MemoryProfile::Precedent> find_precedent() const;
  void aim_at(int64_t bytes);
  bool aim_lower();
  void make_room(int64_t bytes);
  void throw_deferred_error();
  void handle_deferred_events();
  [[nodiscard]] bool is_idle() const { return forward_ == Forward::kChecked && running_backward_ == BackwardId::kNone; }
  [[nodiscard]] Report make_current_report(int64_t peak_bytes) const;
  void finish_locked();

  bool commit_locked(Call& call, const CallSite& site, Arguments results,
                     c10::ArrayRef<std::shared_ptr<PackedTensor>> saved);
  void note_new_operators(const TrainedInputs& inputs = {});
  void probe_latest();
  void add_gap_op();
  void close_forward();
  void note_expected_for_log();
  std::optional<BudgetError> check_budget(bool forward_counts);

  void plan_backward();
  at::Tensor fetch(SavedId id, bool is_last, bool is_recorded);
  void end_backward();
  void sweep_after_backward();

  const c10::Device device_;
  const bool is_sibling_;
  std::optional<c10::Stream> stream_;                // none while a graph is captured
  std::vector<std::shared_ptr<ScopeState>> scopes_;  // the outermost first
  std::weak_ptr<WriteListener> as_listener_;
  StepLock lock_;

  // Read without the lock.
  StepLifetime lifetime_;
  SmallLoop small_loop_;
  std::atomic<bool> is_finished_ = false;
  std::atomic<bool> has_goal_ = false;
  std::atomic<bool> has_budget_ = false;
  std::atomic<bool> is_known_ = false;
  std::atomic<bool> has_trained_ = false;
  std::atomic<bool> is_exact_ = false;
  const std::shared_ptr<tiles::StepTiles> tiles_ = std::make_shared<tiles::StepTiles>();

  std::weak_ptr<ScopeDispatcher> dispatcher_;
  MemoryProfile memory_;
  Overflow overflow_{device_, memory_};
  std::optional<Tape> tape_;
  PlanCache& plans_;
  PlanMatch match_{plans_};
  std::vector<ModulePath> modules_;  // by operator
  size_t named_operators_ = 0;

  Forward forward_ = Forward::kChecked;
  Backward backward_ = Backward::kUnplanned;
  BackwardId running_backward_ = BackwardId::kNone;
  bool has_backed_off_ = false;  // it aims below its budget, and is never refused
  bool has_run_out_ = false;
  bool has_retained_graph_ = false;
  int32_t backward_count_ = 0;  // since the last operator, and likewise those that retained the graph
  int32_t retaining_backward_count_ = 0;
  bool is_muted_ = false;  // allocations have to grow by a share before it hears of them again
  std::exception_ptr deferred_error_;
  int64_t waiting_bytes_at_last_sweep_ = std::numeric_limits<int64_t>::max();
  int64_t reported_peak_bytes_ = 0;
  int64_t level_bytes_ = 0;   // what the scheduler keeps to, which a limit may put below the goal's budget
  int64_t stated_bytes_ = 0;  // the budget, before a limit has moved it
  size_t operators_at_last_look_ = 0;
  std::optional<BudgetError> budget_error_;
  std::optional<std::promise<FinishedStep>> log_entry_;
  std::vector<plan::Baseline> expected_for_log_;
};

/// Holds the step's lock. Allocations meanwhile count as the tape's and not towards an operator's baseline, and the
/// pointers that the tape takes aren't reported as writes.
class Step::Locked {
 public:
  explicit Locked(Step& step) : Locked(step, std::unique_lock(step.lock_)) {}
  Locked(Step& step, std::adopt_lock_t adopt) : Locked(step, std::unique_lock(step.lock_, adopt)) {}
  ~Locked();
  Locked(const Locked&) = delete;
  Locked& operator=(const Locked&) = delete;

 private:
  Locked(Step& step, std::unique_lock<StepLock> lock);

  Step& step_;
  std::unique_lock<StepLock> lock_;
  TrustedAccessGuard trusted_;
};

}  // namespace slimgrad::detail
