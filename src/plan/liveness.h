// What is held, what is needed and what could be recomputed. This is bookkeeping only, and makes no choices.
#pragma once

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

#include "plan/goal.h"
#include "plan/trace.h"

namespace slimgrad::detail::plan {

/// What a replay costs beyond its operator's kernel. On small tensors it is more than the kernel itself.
inline constexpr double kReplayOverheadSeconds = 3e-6;
/// The same for the operator's first run.
inline constexpr double kDispatchOverheadSeconds = 1e-6;

/// No limit, with room to add sizes to it without overflow.
inline constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max() / 4;

inline int64_t share_of(int64_t amount, double share) {
  return static_cast<int64_t>(share * static_cast<double>(amount));
}

// Note [Pending replays]
// A value is wanted while it is saved or a pending replay reads it. An operator's replay is pending while one of its
// outputs is wanted and neither held nor stored. So these are the replays that backward will run if nothing more is
// evicted, and the scheduler's invariant holds as long as every one of them is possible.
//
// "Needed" is weaker than "wanted": some future eviction could make a replay read the value. See Scheduler.

/// Tracks the operators of a trace that have been added so far. The trace outlives it. Forecasts run on copies.
class Liveness {
 public:
  struct ValueState {
    int64_t bytes = 0;
    OpId producer = kNone;
    int32_t saves = 0;
    // The replayable operators that read it: those with a needed output, those whose replay is pending, and all.
    int32_t needed_readers = 0;
    int32_t pending_readers = 0;
    int32_t readers = 0;
    OpId first_reader = kNever;
    int32_t last_read = kNone;  ///< The head of its list in `reads_`.
    int32_t last_save = kNone;  ///< The head of its list in `saves_`.
    bool held = false;
    bool stored = false;  ///< It has a copy in the offload store.
    bool in_program = true;
    bool being_overwritten = false;
    // What the producer's counts of needed and missing outputs currently include for this value.
    bool needed = false;
    bool missing = false;

    [[nodiscard]] bool wanted() const { return saves > 0 || pending_readers > 0; }
    [[nodiscard]] bool held_or_stored() const { return held || stored; }
  };

  explicit Liveness(const Trace& trace) : trace_(&trace) {}

  /// These add the trace's next value or operator. An operator's outputs are added before the operator.
  ValueId add_value(bool held);
  OpId add_op();

  void save(ValueId value, OpId by);
  void on_autograd_release(ValueId value, OpId by);
  void on_program_release(ValueId value);
  void on_program_acquire(ValueId value);
  void set_held(ValueId value, bool held);
  void set_stored(ValueId value, bool stored);
  void set_offload(const Offload& offload) { offload_ = offload; }

  /// While an in-place replay overwrites a value, the value counts as evicted already. That keeps its ancestors, in
  /// case the replay throws.
  void set_being_overwritten(ValueId value, bool being_overwritten);

  /// Keeps `value` needed, as a reader would, or stops doing so.
  void retain(ValueId value, bool retained);

  /// Pops a held or stored value that is no longer wanted or no longer needed, or returns kNone.
  ValueId take_next_to_review();

  [[nodiscard]] const Trace& trace() const { return *trace_; }
  [[nodiscard]] const ValueState& operator[](ValueId value) const { return values_[value]; }
  [[nodiscard]] OpId op_count() const { return static_cast<OpId>(ops_.size()); }
  [[nodiscard]] ValueId value_count() const { return static_cast<ValueId>(values_.size()); }

  [[nodiscard]] bool is_pending_replay(OpId op) const { return ops_[op].missing_outputs > 0; }
  [[nodiscard]] bool is_recomputable(ValueId value) const {
    return values_[value].producer != kNone && ops_[values_[value].producer].recomputable;
  }
  [[nodiscard]] bool is_available(ValueId value) const {
    return values_[value].held_or_stored() || values_[value].in_program || is_recomputable(value);
  }
  [[nodiscard]] double replay_seconds(OpId op) const { return trace_->ops[op].seconds + kReplayOverheadSeconds; }

  /// The time to copy `value` to the offload store, unless it is there, and back. Nothing if the store has no room.
  [[nodiscard]] std::optional<double> transfer_seconds(ValueId value) const;

  struct EvictionCost {
    double seconds = 0;           ///< Of the replays that become pending.
    int64_t retained_bytes = 0;   ///< Of the released values that those replays read, and that can't be recomputed.
    ValueId anchor = kNone;       ///< The largest of those.
    int64_t footprint_bytes = 0;  ///< The most that one replay on the way has in memory, with its released inputs.
  };
  /// The cost of evicting a wanted `value`, or nothing if that would break the invariant.
  [[nodiscard]] std::optional<EvictionCost> eviction_cost(ValueId value) const;

  /// Whether holding `value`, which can't be recomputed, keeps more than its own size recomputable. Otherwise the
  /// values that were computed from it are better checkpoints.
  [[nodiscard]] bool anchors_more_than_itself(ValueId value) const;

  /// Calls `visit(op)` once for the producer of `value` and, where it returns true, for the producers of the inputs
  /// that are neither held nor stored, and so on. `visit` must not start another walk.
  template <typename Visit>
  void walk_ancestors(ValueId value, Visit visit) const {
    start_walk();
    reach(values_[value].producer);
    finish_walk([&](OpId op) {
      if (!visit(op)) return;
      for (const ValueId input : trace_->ops[op].inputs) {
        if (!values_[input].held_or_stored()) reach(values_[input].producer);
      }
    });
  }

  /// Likewise for the pending replays that read `value`, directly or through evicted values.
  template <typename Visit>
  void walk_dependents(ValueId value, Visit visit) const {
    start_walk();
    reach_pending_readers(value);
    finish_walk([&](OpId op) {
      if (!visit(op)) return;
      for (const ValueId output : trace_->ops[op].outputs) {
        if (!values_[output].held_or_stored()) reach_pending_readers(output);
      }
    });
  }

  /// Calls `visit(value)` for each value that `op` has saved and autograd hasn't released.
  template <typename Visit>
  void for_each_saved(OpId op, Visit visit) const {
    for (int32_t at = ops_[op].last_save; at != kNone; at = saves_[at].previous_of_op) {
      if (saves_[at].live) visit(saves_[at].value);
    }
  }
  [[nodiscard]] bool has_saved(OpId op) const { return ops_[op].last_save != kNone; }

  /// The next operator to fetch `value` when backward has come down to `cursor`, or kNone.
  [[nodiscard]] OpId next_saver(ValueId value, OpId cursor) const;

  /// The most that the replays of `value` and its evicted ancestors hold at once, with the inputs of later ones.
  [[nodiscard]] int64_t replay_peak_bytes(ValueId value) const;

  /// Of the released values that are held: all, and those that nobody has saved.
  [[nodiscard]] int64_t held_bytes() const { return held_bytes_; }
  [[nodiscard]] int64_t unsaved_bytes() const { return unsaved_bytes_; }
  /// Of the saved values: all, and those that aren't held.
  [[nodiscard]] int64_t saved_bytes() const { return saved_bytes_; }
  [[nodiscard]] int64_t missing_bytes() const { return missing_bytes_; }
  [[nodiscard]] int64_t stored_bytes() const { return stored_bytes_; }
  /// Over all values saved so far, including those that autograd has released since.
  [[nodiscard]] double sum_of_squared_saved_bytes() const { return sum_of_squared_saved_bytes_; }
  [[nodiscard]] bool has_saves() const { return live_saves_ > 0; }
  [[nodiscard]] int32_t pending_replays() const { return pending_replays_; }
  [[nodiscard]] double pending_seconds() const { return pending_seconds_; }
  /// The operators that all walks have visited: the part of the scheduler's cost that isn't linear by construction.
  [[nodiscard]] int64_t walked_ops() const { return walked_ops_; }

 private:
  struct OpState {
    int32_t needed_outputs = 0;
    int32_t missing_outputs = 0;
    int32_t last_save = kNone;
    bool recomputable = false;
    mutable int64_t walk = 0;
  };
  // Lists are linked through flat arrays, which makes a copy a few memcpys.
  struct Read {
    OpId op;
    int32_t previous;
  };
  struct Save {
    ValueId value;
    OpId by;
    int32_t previous_of_value;
    int32_t previous_of_op;
    bool live;
  };

  template <typename Change>
  void update(ValueId value, Change change);
  void count_bytes(const ValueState& state, int64_t sign);
  void propagate(ValueId changed);
  void propagate_loss(ValueId lost);

  void start_walk() const { ++walk_; }
  void reach(OpId op) const {
    if (op == kNone || ops_[op].walk == walk_) return;
    ops_[op].walk = walk_;
    to_visit_.push_back(op);
  }
  void reach_pending_readers(ValueId value) const;
  template <typename Step>
  void finish_walk(Step step) const {
    while (!to_visit_.empty()) {
      const OpId op = to_visit_.back();
      to_visit_.pop_back();
      ++walked_ops_;
      step(op);
    }
  }

  const Trace* trace_;
  std::vector<ValueState> values_;
  std::vector<OpState> ops_;
  std::vector<Read> reads_;
  std::vector<Save> saves_;
  std::vector<ValueId> to_review_;
  int64_t held_bytes_ = 0;
  int64_t unsaved_bytes_ = 0;
  int64_t saved_bytes_ = 0;
  int64_t missing_bytes_ = 0;
  int64_t stored_bytes_ = 0;
  double sum_of_squared_saved_bytes_ = 0;
  Offload offload_;
  int64_t live_saves_ = 0;
  int32_t pending_replays_ = 0;
  double pending_seconds_ = 0;

  std::vector<ValueId> to_update_;
  mutable std::vector<OpId> to_visit_;
  mutable int64_t walk_ = 0;
  mutable int64_t walked_ops_ = 0;
};

}  // namespace slimgrad::detail::plan
