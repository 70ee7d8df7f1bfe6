#include "plan/liveness.h"

#include <algorithm>

namespace slimgrad::detail::plan {

template <typename Change>
void Liveness::update(ValueId value, Change change) {
  const bool was_available = is_available(value);
  count_bytes(values_[value], -1);
  change(values_[value]);
  count_bytes(values_[value], 1);
  propagate(value);
  if (was_available && !is_available(value)) propagate_loss(value);
}

ValueId Liveness::add_value(bool held) {
  const ValueId id = value_count();
  const Value& value = trace_->values[id];
  values_.push_back({.bytes = value.bytes, .producer = value.producer, .held = held, .needed = true});
  return id;
}

OpId Liveness::add_op() {
  const OpId id = op_count();
  const Op& op = trace_->ops[id];
  const auto available = [&](ValueId input) { return is_available(input); };
  ops_.push_back({.needed_outputs = static_cast<int32_t>(op.outputs.size()),
                  .recomputable = op.replayable && std::ranges::all_of(op.inputs, available)});
  if (!op.replayable || op.outputs.empty()) return id;
  for (const ValueId input : op.inputs) {
    ValueState& state = values_[input];
    reads_.push_back({id, state.last_read});
    state.last_read = static_cast<int32_t>(reads_.size()) - 1;
    ++state.readers;
    state.first_reader = std::min(state.first_reader, id);
    ++state.needed_readers;
    if (!state.needed) propagate(input);
  }
  return id;
}

void Liveness::save(ValueId value, OpId by) {
  const auto bytes = static_cast<double>(values_[value].bytes);
  if (values_[value].saves == 0) sum_of_squared_saved_bytes_ += bytes * bytes;
  ++live_saves_;
  saves_.push_back({value, by, values_[value].last_save, ops_[by].last_save, true});
  ops_[by].last_save = values_[value].last_save = static_cast<int32_t>(saves_.size()) - 1;
  update(value, [](ValueState& state) {
    ++state.saves;
    state.held = state.held || state.in_program;
  });
}

void Liveness::on_autograd_release(ValueId value, OpId by) {
  int32_t at = ops_[by].last_save;
  while (at != kNone && !(saves_[at].live && saves_[at].value == value)) at = saves_[at].previous_of_op;
  if (at == kNone) return;
  saves_[at].live = false;
  --live_saves_;
  int32_t& of_op = ops_[by].last_save;
  while (of_op != kNone && !saves_[of_op].live) of_op = saves_[of_op].previous_of_op;
  int32_t& of_value = values_[value].last_save;
  while (of_value != kNone && !saves_[of_value].live) of_value = saves_[of_value].previous_of_value;
  update(value, [](ValueState& state) { --state.saves; });
}

void Liveness::on_program_release(ValueId value) {
  update(value, [](ValueState& state) { state.in_program = false; });
}

void Liveness::on_program_acquire(ValueId value) {
  update(value, [](ValueState& state) { state.in_program = true; });
}

void Liveness::set_held(ValueId value, bool held) {
  update(value, [&](ValueState& state) { state.held = held; });
}

void Liveness::set_stored(ValueId value, bool stored) {
  update(value, [&](ValueState& state) { state.stored = stored; });
}

void Liveness::set_being_overwritten(ValueId value, bool being_overwritten) {
  values_[value].being_overwritten = being_overwritten;
  propagate(value);
}

void Liveness::retain(ValueId value, bool retained) {
  values_[value].needed_readers += retained ? 1 : -1;
  propagate(value);
}

ValueId Liveness::take_next_to_review() {
  if (to_review_.empty()) return kNone;
  const ValueId value = to_review_.back();
  to_review_.pop_back();
  return value;
}

std::optional<double> Liveness::transfer_seconds(ValueId value) const {
  const ValueState& state = values_[value];
  if (state.stored) return offload_.one_way_seconds(state.bytes);
  if (state.bytes == 0 || state.bytes > offload_.capacity_bytes - stored_bytes_) return std::nullopt;
  return 2 * offload_.one_way_seconds(state.bytes);
}

std::optional<Liveness::EvictionCost> Liveness::eviction_cost(ValueId value) const {
  if (values_[value].stored) return EvictionCost{};
  if (!is_recomputable(value)) return std::nullopt;
  const auto footprint_of = [&](OpId op) {
    int64_t bytes = replay_bytes(*trace_, op, trace_->ops[op].overwrites != kNone);
    for (const ValueId input : trace_->ops[op].inputs) bytes += values_[input].in_program ? 0 : values_[input].bytes;
    return bytes;
  };
  EvictionCost cost;
  bool possible = true;
  walk_ancestors(value, [&](OpId op) {
    // A pending replay is already paid for, and was found possible when it became pending. But it may now have to run
    // sooner, where there is less room.
    cost.footprint_bytes = std::max(cost.footprint_bytes, footprint_of(op));
    if (!possible || is_pending_replay(op)) return false;
    cost.seconds += replay_seconds(op);
    for (const ValueId input : trace_->ops[op].inputs) {
      const ValueState& state = values_[input];
      if (state.stored || is_recomputable(input)) continue;
      if (!state.held) possible = false;
      if (state.wanted() || state.in_program) continue;
      cost.retained_bytes += state.bytes;
      if (cost.anchor == kNone || state.bytes > values_[cost.anchor].bytes) cost.anchor = input;
    }
    return possible;
  });
  return possible ? std::optional(cost) : std::nullopt;
}

int64_t Liveness::replay_peak_bytes(ValueId value) const {
  constexpr size_t kMostOps = 64;  // a longer history repeats its blocks
  std::vector<OpId> ops;
  walk_ancestors(value, [&](OpId op) {
    ops.push_back(op);
    return ops.size() < kMostOps;
  });
  // From the last replay to the first: an input is in memory from its producer, or from the start, to its last reader.
  std::ranges::sort(ops, std::greater());
  std::vector<ValueId> waiting;
  int64_t peak_bytes = 0;
  for (const OpId op : ops) {
    std::erase_if(waiting, [&](ValueId input) { return values_[input].producer == op; });
    for (const ValueId input : trace_->ops[op].inputs) {
      if (!values_[input].in_program && std::ranges::find(waiting, input) == waiting.end()) waiting.push_back(input);
    }
    int64_t bytes = replay_bytes(*trace_, op, trace_->ops[op].overwrites != kNone);
    for (const ValueId input : waiting) bytes += values_[input].bytes;
    peak_bytes = std::max(peak_bytes, bytes);
  }
  return peak_bytes;
}

bool Liveness::anchors_more_than_itself(ValueId value) const {
  // A history that is longer than this is taken to be worth its anchor.
  constexpr int kMostReads = 128;
  int reads = 0;
  int64_t bytes = 0;
  const auto is_decided = [&] { return reads > kMostReads || bytes > values_[value].bytes; };
  const auto reach_readers = [&](ValueId read) {
    for (int32_t at = values_[read].last_read; at != kNone && ++reads <= kMostReads; at = reads_[at].previous) {
      if (ops_[reads_[at].op].recomputable && ops_[reads_[at].op].needed_outputs > 0) reach(reads_[at].op);
    }
  };
  start_walk();
  reach_readers(value);
  finish_walk([&](OpId op) {
    if (is_decided()) return;
    for (const ValueId output : trace_->ops[op].outputs) {
      if (values_[output].held || values_[output].in_program) {
        bytes += values_[output].bytes;
      } else {
        reach_readers(output);
      }
    }
  });
  return is_decided();
}

OpId Liveness::next_saver(ValueId value, OpId cursor) const {
  // A value that very many operators saved is in constant use, and the exact answer isn't worth the search.
  constexpr int kMostSavers = 8;
  OpId next = kNone;
  int seen = 0;
  for (int32_t at = values_[value].last_save; at != kNone; at = saves_[at].previous_of_value) {
    if (++seen > kMostSavers) return next == kNone ? cursor : next;
    if (saves_[at].live && saves_[at].by <= cursor) next = std::max(next, saves_[at].by);
  }
  return next;
}

void Liveness::count_bytes(const ValueState& state, int64_t sign) {
  const int64_t bytes = sign * state.bytes;
  if (state.stored) stored_bytes_ += bytes;
  if (state.saves > 0) saved_bytes_ += bytes;
  if (state.saves > 0 && !state.held) missing_bytes_ += bytes;
  if (!state.held || state.in_program) return;
  held_bytes_ += bytes;
  if (state.saves == 0) unsaved_bytes_ += bytes;
}

// Updates which ancestors of `changed` are needed and which replays are pending.
void Liveness::propagate(ValueId changed) {
  // Sets `flag` to `now` and adjusts `count`, the number of set flags.
  // Returns +1 if the count left zero, and -1 if it reached zero.
  const auto follow = [](bool& flag, bool now, int32_t& count) {
    if (flag == now) return 0;
    flag = now;
    return now ? (++count == 1 ? 1 : 0) : (--count == 0 ? -1 : 0);
  };
  to_update_.push_back(changed);
  while (!to_update_.empty()) {
    const ValueId value = to_update_.back();
    to_update_.pop_back();
    ValueState& state = values_[value];
    const bool needed = state.in_program || state.saves > 0 || state.needed_readers > 0;
    if (state.held_or_stored() && state.needed && !needed) to_review_.push_back(value);
    if (state.producer == kNone || !trace_->ops[state.producer].replayable) {
      state.needed = needed;
      continue;
    }
    OpState& producer = ops_[state.producer];
    const int more_needed = follow(state.needed, needed, producer.needed_outputs);
    const bool missing = state.wanted() && !state.stored && (!state.held || state.being_overwritten);
    const int more_pending = follow(state.missing, missing, producer.missing_outputs);
    if (more_needed == 0 && more_pending == 0) continue;
    pending_replays_ += more_pending;
    pending_seconds_ += more_pending * replay_seconds(state.producer);
    for (const ValueId input : trace_->ops[state.producer].inputs) {
      ValueState& read = values_[input];
      read.needed_readers += more_needed;
      read.pending_readers += more_pending;
      if (more_pending < 0 && read.held && !read.wanted() && (read.producer != kNone || read.bytes > 0))
        to_review_.push_back(input);
      to_update_.push_back(input);
    }
  }
}

// Marks the operators that depended on `lost` as no longer recomputable. That is permanent.
void Liveness::propagate_loss(ValueId lost) {
  to_update_.push_back(lost);
  while (!to_update_.empty()) {
    const ValueId value = to_update_.back();
    to_update_.pop_back();
    for (int32_t at = values_[value].last_read; at != kNone; at = reads_[at].previous) {
      const OpId reader = reads_[at].op;
      if (!ops_[reader].recomputable) continue;
      ops_[reader].recomputable = false;
      for (const ValueId output : trace_->ops[reader].outputs) {
        if (!is_available(output)) to_update_.push_back(output);
      }
    }
  }
}

void Liveness::reach_pending_readers(ValueId value) const {
  // This walk only estimates a cost, so it may skip readers. A value can have thousands, which would make it quadratic.
  constexpr int kMostReaders = 64;
  int32_t left = values_[value].pending_readers;
  int seen = 0;
  for (int32_t at = values_[value].last_read; left > 0 && seen < kMostReaders; at = reads_[at].previous, ++seen) {
    if (!is_pending_replay(reads_[at].op)) continue;
    reach(reads_[at].op);
    --left;
  }
}

}  // namespace slimgrad::detail::plan
