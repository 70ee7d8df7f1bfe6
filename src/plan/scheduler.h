// What the tape tells the planner as a step runs, and what it is asked to do in return. The scheduler writes the trace
// and passes each event to an Evictor. Forecasts run the same Evictor, so they decide as a real step does.
#pragma once

#include <memory>
#include <span>

#include "plan/goal.h"
#include "plan/trace.h"

namespace slimgrad::detail::plan {

struct Plan;

/// Does what the scheduler decides, on tensors or on counters.
class Executor {
 public:
  virtual ~Executor() = default;

  /// All that counts against the budget right now.
  [[nodiscard]] virtual int64_t live_bytes() const = 0;

  /// Runs `op` again. Its inputs are held, and afterwards its outputs are too. An output that was held is left as it
  /// is. With `in_place`, it consumes the input that it overwrites, which is then gone without a call to `free`. It may
  /// call `Scheduler::make_room`. If it throws, nothing has changed, except that a consumed input is gone.
  virtual void replay(OpId op, bool in_place) = 0;

  /// Frees a held value or source. It never calls the scheduler. With Goal::Kind::kFree, the value can be a replay's
  /// duplicate of an unsaved tensor that the program still has.
  virtual void free(ValueId value) = 0;

  // For a goal with an Offload. Transfers may go on in the background, in memory that `live_bytes` leaves out.

  /// Copies a held value to the offload store, until `unstore`. False if it is full. It never calls the scheduler.
  virtual bool store(ValueId /*value*/) { return false; }
  virtual void unstore(ValueId /*value*/) {}

  /// Makes a stored value held, with memory and transfers together under `level_bytes`. It may call
  /// `Scheduler::make_room`.
  virtual void load(ValueId /*value*/, int64_t /*level_bytes*/) {}

  /// Finishes transfers until they and `live_bytes` together are at most `level_bytes`. It never calls the scheduler.
  virtual void settle(int64_t /*level_bytes*/) {}

  /// May start loading values in the background, as long as they and `live_bytes` stay under `level_bytes`.
  virtual void prefetch(int64_t /*level_bytes*/) {}
};

/// Owned by one step; not thread-safe. Nothing here recurses over the graph, and the cost of a step grows about
/// linearly with its operators. Calls may come in any order that autograd allows: forward can go on after a
/// backward, and a backward can be partial or repeated.
///
/// A value is needed while the program holds it, while it is saved, or while a replayable operator with a needed output
/// reads it. A value that isn't needed is freed at once.
///
/// The invariant: every saved value is held, is in the offload store or can be recomputed.
class Scheduler {
 public:
  Scheduler(Executor& executor, const Goal& goal);
  ~Scheduler();

  /// An inner scope can tighten the goal in the middle of a step.
  void set_goal(const Goal& goal);

  /// Follows a plan made for the same operators, or stops following one if `plan` is null. If `exact`, the sizes have
  /// been the same too, and the plan's evictions happen at release; otherwise they are only the first choice when
  /// memory is short. The invariant holds whatever the plan says.
  void follow(std::shared_ptr<const Plan> plan, bool exact);

  // Forward.

  /// A source is held until it isn't needed, which is no sooner than its `on_program_release`. Its `bytes` go in the
  /// trace, but never count as held.
  ValueId add_source(int64_t bytes = 0);
  /// A source that takes memory of its own. It is an anchor: see Note [Anchors].
  ValueId add_copy(int64_t bytes);
  /// See Trace::has_sharded_sources.
  void note_sharded_sources();

  /// Appends `op` and fills in its outputs, which get consecutive ids and which the program holds.
  /// With Goal::Kind::kFree, the executor holds only those values that get saved before their release.
  /// The caller has already reported what became of `op.overwrites`: `on_program_release` if it took a copy, or else
  /// `discard`.
  OpId add_op(Op op, std::span<const int64_t> output_bytes);

  /// Autograd has saved `value`, which the program holds, for the backward of `by`.
  void save(ValueId value, OpId by);

  /// The program has let go of `value`. It is evicted now, or held until its room is needed. Holding a value that
  /// nobody saved is allowed under a budget, where it shortens replays or makes them possible.
  void on_program_release(ValueId value);

  /// The program has a released `value` again: it was unpacked for a backward with `create_graph=True`, or because
  /// the program read `grad_fn._saved_self`. Until the next `on_program_release` or `discard` it stays held, under any
  /// goal, and is left out of `held_bytes`. The trace keeps the first release.
  /// It does nothing if the program holds the value already, or if the value isn't held.
  void on_program_acquire(ValueId value);

  /// `value` is never evicted while it is saved.
  void pin(ValueId value);

  /// Whether losing the executor's tensor for `value` would break the invariant.
  [[nodiscard]] bool is_relied_on(ValueId value) const;

  /// The contents of `value`, which wasn't relied on, are gone for the executor and the program alike. It may still be
  /// recomputed, and stays needed until the next `add_op`, which may be the operator that overwrites it.
  void discard(ValueId value);

  /// The history of a discarded value is kept for the operator that overwrites it. This says that none will come.
  void forget_discarded();

  /// Evicts until `incoming_bytes` more fit in the budget, or nothing is left to evict. Returns whether they fit.
  /// It never has the executor allocate, so it may be called from inside an allocation.
  /// Once the step has been over its budget, it keeps to the level that it reached, since less wouldn't lower the peak.
  /// With `is_for_probe`, it spares the anchors, and what the latest node has saved.
  bool make_room(int64_t incoming_bytes, bool is_for_probe = false);

  /// Evicts the values that are held only to shorten replays, however long those get.
  void evict_unsaved();

  // Backward.

  /// The trace and forecasts take it that the program releases `values` before backward. That lasts until the next
  /// call, which must come before the next operator or backward.
  void assume_released(std::span<const ValueId> values);

  /// For a budget that backward won't meet as things are, with every `Op::baseline` filled in. Returns whether replays
  /// have changed that. See Note [Catching up].
  bool catch_up();

  /// Called when backward starts, with every `Op::baseline` filled in.
  void begin_backward();
  /// Called when another backward of a retained graph starts, with no operator added since the last.
  void begin_later_backward();
  /// See Backwards::left_behind. These are the operators that the backwards so far have really left behind.
  [[nodiscard]] std::vector<bool> left_behind() const;

  /// Makes a value that `by` saved held, replaying what it takes, and leaves room for the backward of `by`. The value
  /// isn't evicted until autograd releases it for `by`, or another operator fetches. `taken_bytes` is the part of that
  /// room which the node has allocated already, and which the executor counts as live.
  void fetch(ValueId value, OpId by, int64_t taken_bytes = 0);

  /// The node that fetched last has run, although autograd may keep what it saved.
  void end_node();

  /// Undoes one `save`: the node of `by` has run, or its graph was freed.
  void on_autograd_release(ValueId value, OpId by);

  // What is known.

  [[nodiscard]] const Trace& trace() const;
  [[nodiscard]] Baseline& baseline(OpId op);
  void set_backwards(Backwards backwards);

  [[nodiscard]] bool is_needed(ValueId value) const;
  /// Whether a backward has passed an operator whose saved values live on: its graph is retained, or wasn't reached.
  [[nodiscard]] bool has_passed_saves() const;

  /// Whether the value is held or stored, or could be recomputed from values that are. A value that the program holds
  /// counts too, since it may yet be saved.
  [[nodiscard]] bool is_available(ValueId value) const;

  /// Whether backward will ask for `value`, which isn't held.
  [[nodiscard]] bool is_awaited(ValueId value) const;

  /// The bytes of the released values that are held.
  [[nodiscard]] int64_t held_bytes() const;
  /// The bytes of the saved values that aren't.
  [[nodiscard]] int64_t missing_bytes() const;

  /// Whether backward, from the present state and by the baselines, stays within the budget without thrashing.
  /// It takes time linear in the whole trace.
  [[nodiscard]] bool backward_fits() const;

  /// Whether to call `backward_fits` at the end of this forward. Calling it only then keeps the total time linear when
  /// a module is called many times before one backward. It is true for the first dozen or so calls of equal size, and
  /// later whenever the operators, or the memory relative to the budget, have grown by about an eighth. A long
  /// step that is far below its budget must have doubled.
  /// A caller that has skipped the latest check must make it before backward starts.
  [[nodiscard]] bool is_budget_check_due() const;

  /// Roughly what the scheduler's searches and forecasts have cost so far, in operators visited. Tests bound it.
  [[nodiscard]] int64_t work() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace slimgrad::detail::plan
