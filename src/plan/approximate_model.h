// A simple model of a step that can price one more eviction in microseconds, where the simulator takes milliseconds.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "plan/goal.h"
#include "plan/over_budget_curve.h"
#include "plan/trace.h"

namespace slimgrad::detail::plan {

/// Each evicted value is recomputed once, when first wanted, and then stays until its last use. An unsaved value that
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
  [[nodiscard]] bool is_read(ValueId value) const { return stays_[value].first_read != kNone; }

  /// What holding an evicted value or evicting a held one would do, or nothing if that isn't allowed.
  std::optional<Change> price(ValueId value);
  /// Does so, and returns whether it was allowed.
  bool flip(ValueId value);
  /// The choices whose price the last flip may have lowered.
  [[nodiscard]] std::vector<ValueId> neighbours() const;
  /// At most what evicting the held `value` costs for each unit of area that it removes.
  [[nodiscard]] double least_price(ValueId value) const;

  [[nodiscard]] double seconds() const { return seconds_; }
  [[nodiscard]] const OverBudgetCurve& excess() const { return excess_; }
  void raise_budget(int64_t bytes) { excess_.add(0, moment_count(), -bytes); }
  /// As in Plan::evict.
  [[nodiscard]] std::vector<bool> evictions() const;
  /// In the units of Forecast::work.
  [[nodiscard]] int64_t work() const;

 private:
  /// In terms of the operators whose backward it is there for. Backward counts down, so `first_read` is the larger.
  struct LiveRange {
    OpId first_read = kNone;
    OpId last_held = kNever;

    bool operator==(const LiveRange&) const = default;
  };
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
  [[nodiscard]] LiveRange stay_after_move(ValueId value, OpId from, OpId to) const;
  void note_stay(ValueId value, int64_t sign);
  std::optional<double> spread_flip(ValueId value);
  void take_back(ValueId value);
  template <typename Visit>
  void for_each_changed_range(Visit visit);

  const Trace* trace_;
  std::vector<OpId> readers_;
  std::vector<size_t> first_reader_;
  std::vector<LiveRange> saved_stays_;
  std::vector<char> replayable_;  ///< By operator.
  std::vector<ValueId> choices_;
  std::vector<char> is_choice_;

  std::vector<char> evicted_;
  std::vector<LiveRange> stays_;
  std::vector<OpId> replayed_for_;  ///< By operator: the one before whose backward it is replayed, or kNone.
  OverBudgetCurve excess_;
  double seconds_ = 0;

  // What the last flip changed, with the states before.
  std::vector<std::pair<ValueId, LiveRange>> changed_values_;
  std::vector<std::pair<OpId, OpId>> changed_ops_;
  std::vector<Step> steps_;
  std::vector<OpId> pending_;
  mutable int64_t visits_ = 0;
};

}  // namespace slimgrad::detail::plan
