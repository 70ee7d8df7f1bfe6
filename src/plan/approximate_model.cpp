#include "plan/approximate_model.h"

#include <algorithm>
#include <numeric>
#include <utility>

#include "plan/liveness.h"

namespace slimgrad::detail::plan {
namespace {

std::vector<int64_t> baselines_over(const Trace& trace, int64_t budget_bytes) {
  std::vector<int64_t> over;
  over.reserve(2 * trace.ops.size());
  for (const Op& op : trace.ops) over.push_back(op.baseline.forward_bytes - budget_bytes);
  for (auto op = trace.ops.rbegin(); op != trace.ops.rend(); ++op) {
    over.push_back(std::max(op->baseline.waiting_bytes, op->baseline.backward_bytes) - budget_bytes);
  }
  return over;
}

}  // namespace

template <typename Visit>
void ApproximateModel::for_each_changed_range(Visit visit) {
  std::ranges::sort(steps_, {}, &Step::moment);
  int64_t bytes = 0;
  for (size_t i = 0; i + 1 < steps_.size(); ++i) {
    bytes += steps_[i].bytes;
    if (bytes != 0) visit(steps_[i].moment, steps_[i + 1].moment, bytes);
  }
}

ApproximateModel::ApproximateModel(const Trace& trace, const Goal& goal)
    : trace_(&trace),
      first_reader_(trace.values.size() + 2),
      replayed_for_(trace.ops.size(), kNone),
      over_budget_(baselines_over(trace, goal.budget_bytes)) {
  for (const Op& op : trace.ops) {
    for (const ValueId input : op.inputs) ++first_reader_[input + 2];
  }
  std::partial_sum(first_reader_.begin(), first_reader_.end(), first_reader_.begin());
  readers_.resize(first_reader_.back());
  for (OpId op = 0; op < std::ssize(trace.ops); ++op) {
    for (const ValueId input : trace.ops[op].inputs) readers_[first_reader_[input + 1]++] = op;
  }
  for (const Value& value : trace.values) {
    saved_ranges_.push_back(value.saved_by.empty()
                                ? LiveRange{}
                                : LiveRange{std::ranges::max(value.saved_by), std::ranges::min(value.saved_by)});
  }
  live_ranges_ = saved_ranges_;
  find_choices(goal);
  for (ValueId value = 0; value < std::ssize(trace.values); ++value) record_range(value, 1);
  for_each_changed_range([&](int32_t begin, int32_t end, int64_t bytes) { over_budget_.add(begin, end, bytes); });
  visits_ = 2 * std::ssize(trace.values);
}

void ApproximateModel::find_choices(const Goal& goal) {
  const Trace& trace = *trace_;
  const bool has_no_budget = goal.kind == Goal::Kind::kFree;
  // The unsaved values that can't be held after their release: those overwritten or discarded.
  // Without a budget, that goes for every unsaved value.
  std::vector<bool> never_held(trace.values.size());
  for (const Op& op : trace.ops) {
    if (op.overwrites != kNone) never_held[op.overwrites] = true;
  }
  for (size_t id = 0; id < trace.values.size(); ++id) {
    const Value& value = trace.values[id];
    never_held[id] =
        value.saved_by.empty() && (never_held[id] || value.discarded || (has_no_budget && value.producer != kNone));
  }

  const auto is_recomputable = [&](ValueId value) {
    return trace.values[value].producer != kNone && replayable_[trace.values[value].producer] != 0;
  };
  const auto is_lost = [&](ValueId value) { return never_held[value] && !is_recomputable(value); };
  for (const Op& op : trace.ops) {
    replayable_.push_back(static_cast<char>(op.replayable &&
                                            !(has_no_budget && op.compute_bound && !op.is_matrix_product) &&
                                            std::ranges::none_of(op.inputs, is_lost)));
  }

  for (ValueId id = 0; id < std::ssize(trace.values); ++id) {
    const Value& value = trace.values[id];
    const bool saved = !value.saved_by.empty();
    const bool ours = value.released != kNever && is_recomputable(id);
    evicted_.push_back(static_cast<char>(!saved && (ours || never_held[id])));
    const bool evictable = !saved || (!value.pinned && value.bytes >= goal.min_evicted_bytes);
    is_choice_.push_back(static_cast<char>(ours && !never_held[id] && evictable && value.bytes > 0));
    if (is_choice_.back() != 0) choices_.push_back(id);
  }
}

std::optional<ApproximateModel::Change> ApproximateModel::price(ValueId value) {
  const std::optional<double> seconds = propagate_flip(value);
  undo_flip(value);
  if (!seconds) return std::nullopt;
  Change change{*seconds};
  for_each_changed_range(
      [&](int32_t begin, int32_t end, int64_t bytes) { change.area += over_budget_.area_change(begin, end, bytes); });
  return change;
}

bool ApproximateModel::flip(ValueId value) {
  const std::optional<double> seconds = propagate_flip(value);
  if (!seconds) {
    undo_flip(value);
    return false;
  }
  seconds_ += *seconds;
  for_each_changed_range([&](int32_t begin, int32_t end, int64_t bytes) { over_budget_.add(begin, end, bytes); });
  return true;
}

std::vector<ValueId> ApproximateModel::neighbours() const {
  constexpr size_t kMostReaders = 8;
  std::vector<ValueId> found;
  const auto add = [&](ValueId value) {
    if (is_choice_[value] != 0 && !is_evicted(value)) found.push_back(value);
  };
  for (const auto& [value, before] : changed_values_) {
    add(value);
    if (before.first_read != kNone) continue;
    // The flip made a replay read this value for the first time, so replaying its other readers has become cheaper.
    for (const OpId reader : readers(value).first(std::min(readers(value).size(), kMostReaders))) {
      std::ranges::for_each(trace_->ops[reader].outputs, add);
    }
  }
  for (const auto& [op, before] : changed_ops_) std::ranges::for_each(trace_->ops[op].outputs, add);
  return found;
}

double ApproximateModel::least_price(ValueId value) const {
  const Value& entry = trace_->values[value];
  if (replayed_for_[entry.producer] != kNone) return 0;
  const int64_t moments = std::max(backward_moment(live_ranges_[value].first_read) - entry.released, 1);
  const int64_t area = std::clamp<int64_t>(over_budget_.area(), 1, entry.bytes * moments);
  return (trace_->ops[entry.producer].seconds + kReplayOverheadSeconds) / static_cast<double>(area);
}

std::vector<Treatment> ApproximateModel::treatments() const {
  std::vector<Treatment> treatments(evicted_.size(), Treatment::kHold);
  for (ValueId value = 0; value < std::ssize(evicted_); ++value) {
    if (is_evicted(value) || !is_read(value)) treatments[value] = Treatment::kEvict;
  }
  return treatments;
}

int64_t ApproximateModel::work() const {
  // A visit here takes about a third of the time of one in the simulator, and a step on the curve far less.
  return visits_ / 3 + over_budget_.steps() / 64;
}

// The live range of `value` once one of its readers is replayed for the backward of `to` instead of that of `from`.
// kNone for either means that the reader isn't replayed.
ApproximateModel::LiveRange ApproximateModel::range_after_move(ValueId value, OpId from, OpId to) const {
  LiveRange range = live_ranges_[value];
  ++visits_;
  // The other readers, of which there can be thousands, matter only if this one was at an end of the live range.
  if (from == kNone || (from != range.first_read && from + 1 != range.last_held)) {
    return to == kNone ? range : LiveRange{std::max(range.first_read, to), std::min(range.last_held, to + 1)};
  }
  range = saved_ranges_[value];
  for (const OpId reader : readers(value)) {
    if (replayed_for_[reader] == kNone) continue;
    range.first_read = std::max(range.first_read, replayed_for_[reader]);
    range.last_held = std::min(range.last_held, replayed_for_[reader] + 1);
  }
  visits_ += std::ssize(readers(value)) / 16;
  return range;
}

void ApproximateModel::record_range(ValueId value, int64_t sign) {
  const Value& entry = trace_->values[value];
  if (!is_read(value) || entry.released == kNever || entry.bytes == 0) return;
  const int32_t begin = is_evicted(value) ? backward_moment(live_ranges_[value].first_read) : entry.released;
  const int32_t end = backward_moment(live_ranges_[value].last_held) + 1;
  if (begin >= end) return;
  steps_.push_back({begin, sign * entry.bytes});
  steps_.push_back({end, -sign * entry.bytes});
}

// Flips `value`, updates its ancestors' replays and live ranges, and returns the added seconds. Operators are visited
// latest first, so the readers of an operator's outputs are up to date when its turn comes.
std::optional<double> ApproximateModel::propagate_flip(ValueId value) {
  changed_values_.clear();
  changed_ops_.clear();
  steps_.clear();
  record_range(value, -1);
  evicted_[value] = static_cast<char>(!is_evicted(value));
  record_range(value, 1);
  ++visits_;

  double seconds = 0;
  pending_.assign(1, trace_->values[value].producer);
  while (!pending_.empty()) {
    std::ranges::pop_heap(pending_);
    const OpId id = pending_.back();
    pending_.pop_back();
    const Op& op = trace_->ops[id];
    OpId replayed_for = kNone;
    for (const ValueId output : op.outputs) {
      if (is_evicted(output)) replayed_for = std::max(replayed_for, live_ranges_[output].first_read);
    }
    if (replayed_for == replayed_for_[id]) continue;
    if (replayed_for != kNone && replayable_[id] == 0) return std::nullopt;
    if (replayed_for == kNone) seconds -= op.seconds + kReplayOverheadSeconds;
    if (replayed_for_[id] == kNone) seconds += op.seconds + kReplayOverheadSeconds;
    const OpId before = std::exchange(replayed_for_[id], replayed_for);
    changed_ops_.emplace_back(id, before);

    for (const ValueId input : op.inputs) {
      if (trace_->values[input].producer == kNone && trace_->values[input].bytes == 0) continue;
      const LiveRange range = range_after_move(input, before, replayed_for);
      if (range == live_ranges_[input]) continue;
      record_range(input, -1);
      changed_values_.emplace_back(input, std::exchange(live_ranges_[input], range));
      record_range(input, 1);
      if (!is_evicted(input)) continue;
      pending_.push_back(trace_->values[input].producer);
      std::ranges::push_heap(pending_);
    }
  }
  return seconds;
}

void ApproximateModel::undo_flip(ValueId value) {
  evicted_[value] = static_cast<char>(!is_evicted(value));
  for (auto was = changed_values_.rbegin(); was != changed_values_.rend(); ++was)
    live_ranges_[was->first] = was->second;
  for (auto was = changed_ops_.rbegin(); was != changed_ops_.rend(); ++was) replayed_for_[was->first] = was->second;
}

}  // namespace slimgrad::detail::plan
