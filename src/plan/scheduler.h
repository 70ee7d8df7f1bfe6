// Which values are held, as a step unfolds. The tape and the planner's simulations drive the same scheduler, so a
// forecast is what will happen.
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

  /// Runs `op` again; its inputs are held. Afterwards all its outputs are (one that was held already stays as it is).
  /// With `in_place`, it consumes the input that it overwrites, which is then gone without a call to `free`.
  /// It may call `Scheduler::make_room`. If it throws, nothing has changed, except that a consumed input is gone.
  virtual void replay(OpId op, bool in_place) = 0;

  /// Lets go of a value or a source, which is held. It never calls back. With Goal::Kind::kFree it can be an unsaved
  /// value that the program still has and that a replay made a second time.
  virtual void free(ValueId value) = 0;

  // These are for a goal with an Offload. Transfers may go on in the background, in memory that `live_bytes` leaves
  // out.

  /// Makes a copy of a held value, which lasts until `unstore`. False if there is no room. It never calls back.
  virtual bool store(ValueId /*value*/) { return false; }
  virtual void unstore(ValueId /*value*/) {}

  /// Makes a stored value held, and keeps to `level_bytes` in all. It may call `Scheduler::make_room`.
  virtual void load(ValueId /*value*/, int64_t /*level_bytes*/) {}

  /// Ends transfers until what is live with them is at most `level_bytes`. It never calls back.
  virtual void settle(int64_t /*level_bytes*/) {}

  /// Backward has come to an operator that needs nothing below `level_bytes`, which transfers may fill.
  virtual void prefetch(int64_t /*level_bytes*/) {}
};

/// Owned by one step; not thread-safe. Nothing here recurses over the graph, and the cost of a step grows about
/// linearly with its operators. Calls may come in any order that autograd allows: forward can go on after a
/// backward, and a backward can be partial or repeated.
///
/// A value is needed while the program holds it, while it is saved, or while a replayable operator with a needed output
/// reads it. One that isn't needed is freed at once. The invariant: every saved value is held, is stored or can be
/// recomputed.
class Scheduler {
 public:
  Scheduler(Executor& executor, const Goal& goal);
  ~Scheduler();

  /// An inner scope can tighten the goal in the middle of a step.
  void set_goal(const Goal& goal);

  /// Takes advice from a plan for the same operators, or none. If `exact`, the sizes have been the same too, and its
  /// evictions happen at once; otherwise they are only the first choice when room is needed. It is no more than advice:
  /// the invariant holds whatever it says.
  void follow(std::shared_ptr<const Plan> plan, bool exact);

  // Forward.

  /// A source is held until it isn't needed, which is no sooner than its `release`. That frees no bytes.
  ValueId add_source();

  /// Appends `op` and fills in its outputs, which get consecutive ids and which the program holds.
  /// With Goal::Kind::kFree, the executor holds only those values that get saved before their release.
  /// The caller has already told us what became of `op.overwrites`, by `release` (of a copy) or `discard`.
  OpId add_op(Op op, std::span<const int64_t> output_bytes);

  void save(ValueId value, OpId by);

  /// The program has let go of `value`. It is evicted now, or held until its room is needed. Holding a value that
  /// nobody saved is allowed under a budget, where it shortens replays or makes them possible.
  void on_program_release(ValueId value);

  /// The program has a released `value` again: backward unpacked it for a pass with `create_graph=True`, or for a
  /// custom backward that may overwrite it. Until the next `on_program_release` or `discard` it stays held, under any
  /// goal, and is left out of `held_bytes`. The trace keeps the first release.
  /// It does nothing if the program holds the value already, or if the value isn't held.
  void on_program_acquire(ValueId value);

  /// `value` is never evicted while it is saved.
  void pin(ValueId value);

  /// Whether losing what we hold of `value` would break the invariant.
  [[nodiscard]] bool is_relied_on(ValueId value) const;

  /// The executor has lost `value`, which wasn't relied on, and the program has too. It may still be recomputed,
  /// and stays needed until the next `add_op`, which may be the operator that overwrites it.
  void discard(ValueId value);

  /// The history of a discarded value is kept for the operator that overwrites it. This says that none will come.
  void forget_discarded();

  /// Evicts until `incoming_bytes` more fit in the budget, or nothing is left to evict. Returns whether they fit.
  /// It never has the executor allocate, so it may be called from inside an allocation.
  /// Once the step has been over its budget, nothing is evicted to stay below what it reached then.
  bool make_room(int64_t incoming_bytes);

  // Backward.

  /// Called when backward starts, with every `Op::baseline` filled in.
  void begin_backward();

  /// Makes a value that `by` saved held, replaying what it takes, and leaves room for the backward of `by`. The value
  /// isn't evicted until `by` has unsaved it or another operator fetches.
  void fetch(ValueId value, OpId by);

  void on_autograd_release(ValueId value, OpId by);

  // What is known.

  [[nodiscard]] const Trace& trace() const;
  [[nodiscard]] Baseline& baseline(OpId op);

  /// Whether the value is held or could be recomputed from what is. One that the program holds counts, as it may yet
  /// be saved.
  [[nodiscard]] bool is_available(ValueId value) const;

  /// Whether backward will ask for `value`, which isn't held.
  [[nodiscard]] bool is_awaited(ValueId value) const;

  /// The bytes of the released values that are held.
  [[nodiscard]] int64_t held_bytes() const;

  /// Whether backward, from the present state and by the baselines, stays within the budget without thrashing.
  [[nodiscard]] bool backward_fits() const;

  /// What the scheduler's searches and forecasts have cost so far, in operators visited. Tests bound it.
  [[nodiscard]] int64_t work() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace slimgrad::detail::plan
