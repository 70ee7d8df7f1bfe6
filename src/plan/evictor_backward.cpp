#include <algorithm>
#include <utility>

#include "plan/evictor.h"

namespace slimgrad::detail::plan {

void Evictor::begin_backward(MemoryTarget target) {
  target_ = target;
  planned_pass_ = pass_ + 1;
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

// Note [Catching up]
// A first forward evicts greedily, without knowing what backward will hold. It may evict a value whose replay has no
// room by the time that it is wanted, where a plan would have kept it. Such a budget needn't be refused: before
// backward holds many gradients, it evicts what the plan evicts and recomputes what the plan holds. That takes about
// one forward.
void Evictor::catch_up(const Plan& plan) {
  target_.is_stated = true;
  retry_deferred();
  const auto count = std::min(static_cast<ValueId>(plan.treatments.size()), liveness_.value_count());
  const auto is_planned = [&](ValueId value) { return plan.treatments[value] == Treatment::kHold; };
  std::vector<ValueId> locked;
  const auto unlock_all = [&] {
    for (const ValueId value : locked) unlock(value);
    review_changed();
  };
  try {
    for (ValueId value = 0; value < count; ++value) {
      const Liveness::ValueState& state = liveness_[value];
      if (!is_planned(value) || !state.needed || state.in_program || state.stored) continue;
      if (liveness_.trace().values[value].discarded) continue;  // no plan can hold it
      if (!state.held && !liveness_.eviction_cost(value)) continue;
      lock(locked.emplace_back(value));
      if (!state.held) recompute(value);
    }
  } catch (...) {
    unlock_all();
    throw;
  }
  for (ValueId value = 0; value < count; ++value) {
    if (!is_planned(value) && liveness_[value].held && (may_evict(value) || is_anchor(value))) try_evict(value);
  }
  unlock_all();
  should_retry_deferred_ = true;
}

// Frees the unsaved checkpoints that only the operators from `op` on read, now that backward has passed them.
void Evictor::evict_passed_checkpoints(OpId op) {
  passed_ = op;
  if (op > swept_ || fetcher_ == kNone) swept_ = liveness_.op_count();
  for (; swept_ > op; --swept_) {
    if (swept_ - 1 > op && liveness_.has_saved(swept_ - 1)) has_skipped_saves_ = true;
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
  constexpr int kMostRestarts = 3;
  // Only a wanted value's ancestors are sure to stay recomputable between two tries.
  int restarts = liveness_[value].wanted() && target_.is_stated ? kMostRestarts : 0;
  while (!liveness_[value].held) try_recompute(value, /*may_give_up=*/restarts-- > 0);
}

// It may give up half way, if a replay has no room beside the inputs of later ones that can be recomputed after it.
void Evictor::try_recompute(ValueId value, bool may_give_up) {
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
  const auto unlock_the_rest = [&] {
    for (; done < batch_.size(); ++done) unlock_inputs(batch_[done]);
  };
  ValueId in_the_way = kNone;
  try {
    for (; done < batch_.size(); ++done) {
      for (const ValueId input : ops[batch_[done]].inputs) load(input);
      // The search is linear in the batch, so it is made once.
      if (may_give_up && !make_room_for_replay(batch_[done])) {
        may_give_up = false;
        in_the_way = later_input_in_the_way(done);
        if (in_the_way != kNone) break;
      }
      replay(batch_[done]);
      unlock_inputs(batch_[done]);
    }
  } catch (...) {
    unlock_the_rest();
    throw;
  }
  unlock_the_rest();
  if (in_the_way != kNone && liveness_[in_the_way].held && may_evict(in_the_way)) try_evict(in_the_way);
  review_changed();
}

bool Evictor::make_room_for_replay(OpId op) {
  const int64_t bytes = replay_bytes(liveness_.trace(), op, may_consume(liveness_.trace().ops[op]));
  evict_for(bytes);
  return live_bytes() + bytes <= level_bytes();
}

ValueId Evictor::later_input_in_the_way(size_t position) const {
  const Trace& trace = liveness_.trace();
  const OpId op = batch_[position];
  for (const OpId later : std::span(batch_).subspan(position + 1)) {
    for (const ValueId input : trace.ops[later].inputs) {
      const Liveness::ValueState& state = liveness_[input];
      const bool is_ours = state.held && !state.in_program && std::ranges::find(fetched_, input) == fetched_.end();
      if (is_ours && state.producer > op && state.bytes >= settings().min_evicted_bytes &&
          liveness_.is_recomputable(input))
        return input;
    }
  }
  return kNone;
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
  leave_room(replay_bytes(liveness_.trace(), id, in_place));  // this may evict an output, which is made anew anyway
  for (const ValueId output : op.outputs) lock(output);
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
