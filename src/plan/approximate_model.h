// A simple model of a step that can price one more eviction in microseconds, where the simulator takes milliseconds.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/goal.h"
#include "plan/over_budget_curve.h"
#include "plan/planner.h"
#include "plan/trace.h"

namespace slimgrad::detail::plan {

/// The question is Checkmate's (Jain et al., 2020): the least recomputation under a memory bound. Checkmate solves an
/// integer program, which is too slow to run between two steps, so this model is restricted and searched greedily.
///
/// Each evicted value is recomputed once, when first wanted, and is then held until its last use. An unsaved value that
/// isn't evicted takes memory only if a replay reads it. The temporaries of a replay are left out.
///
/// It starts with the saved values held and the others evicted. The trace outlives it.
class ApproximateModel {
 public:
  ApproximateModel(const Trace& trace, const Goal& goal);

  struct Change {
    double seconds = 0;
    int64_t area = 0;  ///< See OverBudgetCurve::area.
  };

  /// The values that can be either held or evicted, in forward's order.
  [[nodiscard]] std::span<const ValueId> choices() const { return choices_; }
  [[nodiscard]] bool is_evicted(ValueId value) const { return evicted_[value] != 0; }
  /// Whether backward or a replay reads `value`. If not, holding or evicting it is all the same.
  [[nodiscard]] bool is_read(ValueId value) const { return live_ranges_[value].first_read != kNone; }

  /// What `flip(value)` would change, or nothing if it isn't allowed.
  std::optional<Change> price(ValueId value);
  /// Holds an evicted value or evicts a held one, and returns whether that was allowed.
  bool flip(ValueId value);
  /// The choices whose price the last flip may have lowered.
  [[nodiscard]] std::vector<ValueId> neighbours() const;
  /// A lower bound on the seconds that evicting a held `value` adds for each unit of area that it removes.
  [[nodiscard]] double least_price(ValueId value) const;

  [[nodiscard]] double seconds() const { return seconds_; }
  [[nodiscard]] const OverBudgetCurve& over_budget() const { return over_budget_; }
  void raise_budget(int64_t bytes) { over_budget_.add(0, moment_count(), -bytes); }
  /// For each value, Treatment::kHold or Treatment::kEvict.
  [[nodiscard]] std::vector<Treatment> treatments() const;
  /// In the units of Forecast::work.
  [[nodiscard]] int64_t work() const;

 private:
  /// The operators during whose backward a value is in memory. Backward counts down, so `first_read` is the larger.
  struct LiveRange {
    OpId first_read = kNone;
    OpId last_held = kNever;

    bool operator==(const LiveRange&) const = default;
  };
  /// A change in memory, from `moment` on.
  struct Step {
    int32_t moment;
    int64_t bytes;
  };

  // The moments are each operator's forward and then, in reverse, its backward.
  [[nodiscard]] int32_t moment_count() const { return 2 * static_cast<int32_t>(trace_->ops.size()); }
  [[nodiscard]] int32_t backward_moment(OpId op) const { return moment_count() - 1 - op; }
  [[nodiscard]] std::span<const OpId> readers(ValueId value) const {
    return std::span(readers_).subspan(first_reader_[value], first_reader_[value + 1] - first_reader_[value]);
  }

  void find_choices(const Goal& goal);
  [[nodiscard]] LiveRange range_after_move(ValueId value, OpId from, OpId to) const;
  void record_range(ValueId value, int64_t sign);
  std::optional<double> propagate_flip(ValueId value);
  void undo_flip(ValueId value);
  template <typename Visit>
  void for_each_changed_range(Visit visit);

  const Trace* trace_;
  std::vector<OpId> readers_;
  std::vector<size_t> first_reader_;
  std::vector<LiveRange> saved_ranges_;
  std::vector<char> replayable_;  ///< By operator.
  std::vector<ValueId> choices_;
  std::vector<char> is_choice_;

  std::vector<char> evicted_;
  std::vector<LiveRange> live_ranges_;
  std::vector<OpId> replayed_for_;  ///< By operator: the operator whose backward triggers its replay, or kNone.
  OverBudgetCurve over_budget_;
  double seconds_ = 0;

  // What the last flip changed, with the old states, for `undo_flip`.
  std::vector<std::pair<ValueId, LiveRange>> changed_values_;
  std::vector<std::pair<OpId, OpId>> changed_ops_;
  std::vector<Step> steps_;
  std::vector<OpId> pending_;
  mutable int64_t visits_ = 0;
};

}  // namespace slimgrad::detail::plan
