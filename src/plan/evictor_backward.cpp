#include <algorithm>
#include <utility>

#include "plan/evictor.h"

namespace slimgrad::detail::plan {

void Evictor::begin_backward(MemoryTarget target) {
  target_ = target;
  cursor_ = std::max(liveness_.op_count() - 1, 0);
  if (pass_ == 0) should_retry_deferred_ = true;
  forget_discarded();
}

void Evictor::begin_pass() {
  if (pass_++ > 0) {
    replayed_seconds_ = 0;
    should_retry_deferred_ = true;
  }
  ops_when_pass_began_ = liveness_.op_count();
}

void Evictor::fetch(ValueId value, OpId by, int64_t taken_bytes) {
  if (by != fetcher_) begin_node(by);
  cursor_ = passed_ = by;
  if (std::ranges::find(fetched_, value) == fetched_.end()) {
    lock(value);
    fetched_.push_back(value);
  }
  load(value);
  if (!liveness_[value].held) recompute(value);
  if (target_.bytes == kUnlimited) return;
  const int64_t room_bytes = std::max<int64_t>(backward_room(by) - (target_.by_baselines ? 0 : taken_bytes), 0);
  leave_room(room_bytes);
  const auto is_held = [&](ValueId fetched) { return liveness_[fetched].held; };
  if (liveness_.stored_bytes() > 0 && std::ranges::all_of(fetched_, is_held)) {
    executor_->prefetch(level_bytes() - room_bytes);
  }
}

void Evictor::on_autograd_release(ValueId value, OpId by) {
  liveness_.on_autograd_release(value, by);
  const auto fetched = by == fetcher_ ? std::ranges::find(fetched_, value) : fetched_.end();
  if (fetched != fetched_.end()) {
    fetched_.erase(fetched);
    --states_[value].locks;
    if (!liveness_[value].in_program && !liveness_[value].wanted()) taken_over_bytes_ += liveness_[value].bytes;
  }
  review(value);
  review_changed();
  if (passed_ != kNever && !liveness_.has_saves()) evict_passed_checkpoints(0);
}

// Frees the unsaved checkpoints that only the operators from `op` on read, now that backward has passed them.
void Evictor::evict_passed_checkpoints(OpId op) {
  passed_ = op;
  if (op > swept_ || fetcher_ == kNone) swept_ = liveness_.op_count();
  for (; swept_ > op; --swept_) {
    for (const ValueId input : liveness_.trace().ops[swept_ - 1].inputs) {
      if (!liveness_[input].wanted()) review(input);
    }
  }
  review_changed();
}

// Backward has moved on to the node of `by`: locks what that node saved, and unlocks what the previous node did.
void Evictor::begin_node(OpId by) {
  // A backward visits each operator once, and none that was recorded after it began.
  if (fetched_in_pass_[by] == pass_ || by >= ops_when_pass_began_) begin_pass();
  fetched_in_pass_[by] = pass_;
  evict_passed_checkpoints(by);
  fetcher_ = cursor_ = by;
  taken_over_bytes_ = 0;

  // All its saved values are locked at once, or recomputing one of them could evict another.
  const size_t left_over = fetched_.size();
  liveness_.for_each_saved(by, [&](ValueId value) {
    if (std::find(fetched_.begin() + static_cast<std::ptrdiff_t>(left_over), fetched_.end(), value) != fetched_.end()) {
      return;
    }
    lock(value);
    fetched_.push_back(value);
  });
  unlock_fetched(left_over, by);
}

void Evictor::end_node() {
  unlock_fetched(fetched_.size(), fetcher_ - 1);
}

// Values are still locked after their node has run only if the graph is retained.
void Evictor::unlock_fetched(size_t count, OpId next) {
  retains_graph_ = retains_graph_ || count > 0;
  for (size_t i = 0; i < count; ++i) {
    const ValueId value = fetched_[i];
    --states_[value].locks;
    if (liveness_.next_saver(value, next) == kNone) {
      review_released(value);
    } else {
      review(value);
    }
  }
  fetched_.erase(fetched_.begin(), fetched_.begin() + static_cast<std::ptrdiff_t>(count));
  review_changed();
}

// The bytes that backward will allocate before its next fetch. An operator that saved nothing never fetches, so this
// covers the run of such operators after `by` too, less the values that `by` will have freed by then.
int64_t Evictor::backward_room(OpId by) const {
  const std::vector<Op>& ops = liveness_.trace().ops;
  int64_t later_bytes = 0;
  for (OpId op = by - 1; op >= 0; --op) {
    later_bytes = std::max(later_bytes, ops[op].baseline.waiting_bytes);
    if (liveness_.has_saved(op) || has_fetched(op)) break;
    later_bytes = std::max(later_bytes, ops[op].baseline.backward_bytes);
  }
  later_bytes -= taken_over_bytes_;
  liveness_.for_each_saved(by, [&](ValueId value) {
    const Liveness::ValueState& state = liveness_[value];
    if (state.held && !state.in_program && state.saves == 1 && state.pending_readers == 0) later_bytes -= state.bytes;
  });
  const Baseline& baseline = ops[by].baseline;
  return std::max({baseline.backward_bytes, later_bytes, baseline.waiting_bytes}) - baseline.waiting_bytes;
}

void Evictor::unlock(ValueId value) {
  if (--states_[value].locks == 0) review(value);
}

// Brings a locked value back from the offload store, if that has the only copy.
void Evictor::load(ValueId value) {
  if (liveness_[value].held || !liveness_[value].stored) return;
  evict_for(liveness_[value].bytes);
  executor_->load(value, level_bytes());
  states_[value].restored = true;
  liveness_.set_held(value, true);
}

// Replays the evicted ancestors of `value` in forward's order. An input is locked until its last reader has run, and is
// then reviewed: if backward will want it later, it is held until memory is short. A long chain thereby gets
// checkpoints of its own, much as in Griewank's recursive schedules.
void Evictor::recompute(ValueId value) {
  const std::vector<Op>& ops = liveness_.trace().ops;
  batch_.clear();
  liveness_.walk_ancestors(value, [&](OpId op) {
    batch_.push_back(op);
    return true;
  });
  std::ranges::sort(batch_);
  for (const OpId op : batch_) {
    for (const ValueId input : ops[op].inputs) lock(input);
  }
  const auto unlock_inputs = [&](OpId op) {
    for (const ValueId input : ops[op].inputs) unlock(input);
    review_changed();
  };
  size_t done = 0;
  try {
    for (; done < batch_.size(); ++done) {
      for (const ValueId input : ops[batch_[done]].inputs) load(input);
      replay(batch_[done]);
      unlock_inputs(batch_[done]);
    }
  } catch (...) {
    for (; done < batch_.size(); ++done) unlock_inputs(batch_[done]);
    throw;
  }
}

// Whether the replay of an in-place operator may overwrite its input instead of a copy. The input must have no other
// use, and must be recoverable in case the replay throws.
bool Evictor::may_consume(const Op& op) const {
  if (op.overwrites == kNone || std::ranges::find(op.inputs, op.overwrites) == op.inputs.end()) return false;
  const Liveness::ValueState& input = liveness_[op.overwrites];
  const ValueState& state = states_[op.overwrites];
  return state.restored && state.locks == 1 && input.saves == 0 && input.pending_readers == 1 && !input.in_program &&
         liveness_.eviction_cost(op.overwrites).has_value();
}

void Evictor::replay(OpId id) {
  const Op& op = liveness_.trace().ops[id];
  for (const ValueId output : op.outputs) lock(output);
  const bool in_place = may_consume(op);
  const auto finish = [&] {
    if (in_place) {
      eviction_queue_.remove(liveness_, op.overwrites);
      states_[op.overwrites].restored = false;
      liveness_.set_held(op.overwrites, false);
      liveness_.set_being_overwritten(op.overwrites, false);
      extend_unsaved_chain(op.overwrites);
    }
    for (const ValueId output : op.outputs) unlock(output);
  };

  if (in_place) liveness_.set_being_overwritten(op.overwrites, true);
  leave_room(replay_bytes(liveness_.trace(), id, in_place));
  try {
    executor_->replay(id, in_place);
  } catch (...) {
    finish();
    throw;
  }
  replayed_seconds_ += liveness_.replay_seconds(id);
  for (const ValueId output : op.outputs) {
    if (liveness_[output].held) continue;
    states_[output].restored = true;
    liveness_.set_held(output, true);
  }
  finish();
}

}  // namespace slimgrad::detail::plan
