#include "plan/evictor.h"

#include <algorithm>
#include <utility>

namespace slimgrad::detail::plan {
namespace {

constexpr double kGrowthBeforeRetry = 1.125;

}  // namespace

Evictor::Evictor(const Trace& trace, Executor& executor, const Goal& goal)
    : liveness_(trace), executor_(&executor), goal_(goal) {
  liveness_.set_offload(goal.offload);
  update_policy();
}

void Evictor::set_goal(const Goal& goal) {
  if (goal == goal_) return;
  const bool same_kind =
      goal.kind == goal_.kind && goal.min_evicted_bytes == goal_.min_evicted_bytes && goal.offload == goal_.offload;
  goal_ = goal;
  liveness_.set_offload(goal.offload);
  update_policy();
  overshoot_level_bytes_ = 0;
  if (same_kind) return;
  for (ValueId value = 0; value < liveness_.value_count(); ++value) review(value);
  review_changed();
}

void Evictor::follow(std::shared_ptr<const Plan> plan, bool exact) {
  plan_ = std::move(plan);
  exact_ = exact;
  update_policy();
  if (!follows_exact_plan()) return;
  // A step is recognised only after its first operators, and the plan may have no use for the anchors that they left.
  for (size_t i = 0; i < anchors_.size(); ++i) review(anchors_[i]);
  review_changed();
}

void Evictor::update_policy() {
  policy_ = make_policy(goal_, plan_, exact_);
  target_ = {settings().target_bytes};
}

void Evictor::add_source() {
  liveness_.add_value(/*held=*/true);
  states_.emplace_back();
}

void Evictor::add_op() {
  const Op& op = liveness_.trace().ops[liveness_.op_count()];
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    liveness_.add_value(/*held=*/settings().evicts_on_demand);
    states_.emplace_back();
  }
  cursor_ = liveness_.add_op();
  passed_ = kNever;
  fetched_in_pass_.push_back(0);
  forward_seconds_ += op.seconds + kDispatchOverheadSeconds;
  forward_peak_bytes_ = std::max(forward_peak_bytes_, op.baseline.forward_bytes + liveness_.held_bytes());
  plain_peak_bytes_ = std::max(plain_peak_bytes_, op.baseline.forward_bytes + liveness_.held_bytes() +
                                                      liveness_.missing_bytes() - liveness_.unsaved_bytes());
  if (!too_large_.empty() && plain_peak_bytes_ > share_of(plain_peak_at_retry_bytes_, kGrowthBeforeRetry)) {
    plain_peak_at_retry_bytes_ = plain_peak_bytes_;
    should_retry_deferred_ = true;
  }
  if (target_.by_baselines) target_ = {settings().target_bytes};
  forget_discarded();
  evict_cheap_values();
}

void Evictor::save(ValueId value, OpId by) {
  liveness_.save(value, by);
  latest_saver_ = std::max(latest_saver_, by);
  review_changed();
}

void Evictor::on_program_release(ValueId value) {
  if (!liveness_[value].in_program) return;
  liveness_.on_program_release(value);
  review_released(value);
  review_changed();
  if (liveness_[value].producer == kNone) return;
  evict_cheap_values();
  pay_for_unsaved();
}

void Evictor::on_program_acquire(ValueId value) {
  if (liveness_[value].in_program || !liveness_[value].held) return;
  eviction_queue_.remove(liveness_, value);
  states_[value].restored = false;  // It is the program's own tensor now, not a second copy.
  liveness_.on_program_acquire(value);
}

bool Evictor::is_relied_on(ValueId value) const {
  const Liveness::ValueState& state = liveness_[value];
  if (!state.held || !state.wanted()) return false;
  if (states_[value].locks > 0 || (state.saves > 0 && liveness_.trace().values[value].pinned)) return true;
  return !liveness_.eviction_cost(value);
}

void Evictor::discard(ValueId value) {
  liveness_.retain(value, true);
  discarded_.push_back(value);
  eviction_queue_.remove(liveness_, value);
  liveness_.set_held(value, false);
  liveness_.on_program_release(value);
  extend_unsaved_chain(value);
  review_changed();
}

void Evictor::forget_discarded() {
  for (const ValueId value : discarded_) liveness_.retain(value, false);
  discarded_.clear();
  review_changed();
}

// Reviewing.

void Evictor::review_released(ValueId value) {
  const Liveness::ValueState& state = liveness_[value];
  if (state.held && state.wanted() && policy_->evicts_on_release(value) && may_evict(value) && try_evict(value)) return;
  review(value);
  if (state.held && policy_->evicts_if_cheap(value) && may_evict(value)) cheap_queue_.offer(liveness_, value);
}

// Frees a held value that is of no use, or queues it for eviction. It is called whenever the answer may have changed.
void Evictor::review(ValueId value) {
  const Liveness::ValueState& state = liveness_[value];
  ++reviews_;
  if (states_[value].locks > 0) return;
  if (state.stored && !state.needed) {
    liveness_.set_stored(value, false);
    executor_->unstore(value);
  }
  if (!state.held) return;
  if (!state.needed) return evict(value);
  const bool on_demand = settings().evicts_on_demand;
  if (state.producer == kNone && (state.bytes == 0 || (!on_demand && passed_ == kNever))) return;
  const bool is_intermediate = states_[value].restored && state.saves == 0;
  if (state.in_program) {
    // A replay has duplicated a tensor that the program still has.
    if (is_intermediate && (!state.wanted() || liveness_.eviction_cost(value))) evict(value);
    return;
  }
  if (!state.wanted()) {
    if (!should_hold_unsaved(value)) return evict(value);
    if (is_anchor(value)) {
      if (!std::exchange(states_[value].is_in_anchors, true)) anchors_.push_back(value);
      return eviction_queue_.remove(liveness_, value);
    }
  } else if (!on_demand && is_intermediate && try_evict(value)) {
    return;  // Holding it for a later replay could raise the peak above plain PyTorch's.
  }
  if (on_demand && state.bytes > 0 && may_evict(value)) {
    eviction_queue_.offer(liveness_, value, !states_[value].restored && policy_->evicts_first(value));
  }
}

void Evictor::review_changed() {
  for (ValueId value = liveness_.take_next_to_review(); value != kNone; value = liveness_.take_next_to_review())
    review(value);
}

void Evictor::retry_deferred() {
  should_retry_deferred_ = false;
  for (const ValueId value : std::exchange(deferred_, {})) review(value);
  for (const ValueId value : std::exchange(too_large_, {})) review(value);
  review_changed();
}

int32_t Evictor::extend_unsaved_chain(ValueId value) {
  if (liveness_[value].producer == kNone) return 0;
  int32_t longest = 0;
  for (const ValueId input : liveness_.trace().ops[liveness_[value].producer].inputs) {
    if (!liveness_[input].held && liveness_[input].saves == 0)
      longest = std::max(longest, states_[input].unsaved_chain);
  }
  return states_[value].unsaved_chain = longest + 1;
}

bool Evictor::should_hold_unsaved(ValueId value) {
  // A loss that the program still holds keeps its whole history needed, but this backward won't replay the
  // operators that it has passed.
  if (liveness_[value].first_reader >= passed_ && passed_ != kNever) return false;
  if (liveness_[value].stored) return false;
  return policy_->holds_unsaved(liveness_,
                                {.id = value,
                                 .chain_length = settings().evicts_on_demand ? extend_unsaved_chain(value) : 0,
                                 .restored = states_[value].restored,
                                 .pressure_bytes = has_been_short_ ? kUnlimited : forward_peak_bytes_});
}

bool Evictor::may_evict(ValueId value) const {
  const Liveness::ValueState& state = liveness_[value];
  if (state.in_program || state.producer == kNone || states_[value].locks > 0) return false;
  if (state.wanted() && !liveness_.is_recomputable(value) && !liveness_.transfer_seconds(value)) return false;
  if (state.saves == 0) return true;
  return !liveness_.trace().values[value].pinned && state.bytes >= settings().min_evicted_bytes;
}

// See Note [Anchors].
bool Evictor::is_anchor(ValueId value) const {
  const Liveness::ValueState& state = liveness_[value];
  return state.held && state.bytes > 0 && !state.in_program && !state.wanted() && !state.stored &&
         states_[value].locks == 0 && !liveness_.is_recomputable(value);
}

// Evicting.

int64_t Evictor::waiting_bytes(OpId op, bool in_later_pass) const {
  const Trace& trace = liveness_.trace();
  return trace.ops[op].baseline.waiting_bytes + (in_later_pass ? trace.backwards.later_bytes_at(op) : 0);
}

int64_t Evictor::live_bytes() const {
  if (!target_.by_baselines) return executor_->live_bytes();
  return waiting_bytes(cursor_, pass_ > planned_pass_) + liveness_.held_bytes();
}

bool Evictor::make_room(int64_t incoming_bytes, bool is_for_probe) {
  is_for_probe_ = is_for_probe;
  const auto allowance_bytes = target_.bytes == kUnlimited ? policy_->growth_allowance_bytes(liveness_) : std::nullopt;
  if (allowance_bytes) {
    limit_growth(incoming_bytes, *allowance_bytes);
  } else if (!target_.by_baselines) {
    leave_room(incoming_bytes);
  }
  is_for_probe_ = false;
  for (const ValueId value : std::exchange(probed_, {})) review(value);
  const std::optional<int64_t>& budget_bytes = settings().budget_bytes;
  return !budget_bytes || executor_->live_bytes() <= *budget_bytes - incoming_bytes;
}

// Evicts to stay under forward's peak so far, but keeps `allowance_bytes` of evictable values as checkpoints.
void Evictor::limit_growth(int64_t incoming_bytes, int64_t allowance_bytes) {
  while (eviction_queue_.bytes() > allowance_bytes && live_bytes() + incoming_bytes > forward_peak_bytes_) {
    if (!evict_one(Ceiling::kPlainsPeak)) break;
  }
  executor_->settle(forward_peak_bytes_ - incoming_bytes);
}

void Evictor::leave_room(int64_t incoming_bytes) {
  evict_for(incoming_bytes);
  executor_->settle(level_bytes() - incoming_bytes);
}

void Evictor::evict_for(int64_t incoming_bytes) {
  if (target_.bytes == kUnlimited) return;
  const int64_t room_level_bytes = level_bytes() - incoming_bytes;
  if (live_bytes() <= room_level_bytes) return;
  if (!std::exchange(has_been_short_, true)) should_retry_deferred_ = true;
  while (live_bytes() > room_level_bytes) {
    if (evict_one(passed_ == kNever ? Ceiling::kNone : Ceiling::kLevel) || evict_as_last_resort()) continue;
    overshoot_level_bytes_ = std::max(overshoot_level_bytes_, live_bytes());
    return;
  }
}

void Evictor::pay_for_unsaved() {
  if (forward_peak_bytes_ < settings().pays_for_unsaved_from_bytes) return;
  while (liveness_.unsaved_bytes() > liveness_.missing_bytes()) {
    if (!evict_one(Ceiling::kPlainsPeak)) break;
  }
}

void Evictor::evict_unsaved(bool only_unwanted) {
  for (ValueId value = 0; value < liveness_.value_count(); ++value) {
    const Liveness::ValueState& state = liveness_[value];
    if (!state.held || state.saves > 0 || !(may_evict(value) || is_anchor(value))) continue;
    if (!state.wanted() || (!only_unwanted && liveness_.eviction_cost(value))) evict(value);
  }
  review_changed();
}

void Evictor::evict_cheap_values() {
  if (settings().cheap_replay_share == 0) return;
  const double allowed_seconds = settings().cheap_replay_share * forward_seconds_;
  while (true) {
    const ValueId value = cheap_queue_.take(liveness_, allowed_seconds - liveness_.pending_seconds());
    if (value == kNone) break;
    if (may_evict(value)) try_evict(value);
  }
  review_changed();
}

bool Evictor::evict_one(Ceiling ceiling) {
  if (should_retry_deferred_) retry_deferred();
  if (evict_anchor(/*only_if_useless=*/true)) return true;
  while (true) {
    const ValueId value = eviction_queue_.take(liveness_, cursor_);
    if (value == kNone) return false;
    if (!may_evict(value)) continue;  // A later review queues it again once it may be evicted.
    if (is_anchor(value)) {           // It has become one in the queue.
      review(value);
      if (!liveness_[value].held) return true;
    } else if (is_for_probe_ && is_spared_by_probe(value)) {
      probed_.push_back(value);
    } else if (try_evict(value, ceiling)) {
      return true;
    } else {
      deferred_.push_back(value);
    }
  }
}

// A probe can be stopped, so it isn't worth a replay that may have no room. The gradients that will wait beside that
// replay aren't known yet, but they are about as large as what the program held at the same place in forward.
bool Evictor::is_spared_by_probe(ValueId value) const {
  const OpId due = liveness_.next_saver(value, latest_saver_);
  if (due == latest_saver_) return true;  // the probe reads it
  const auto cost = due == kNone ? std::nullopt : liveness_.eviction_cost(value);
  if (!cost) return false;
  const Op& saver = liveness_.trace().ops[due];
  const int64_t gradient_bytes = saver.baseline.forward_bytes - saver.workspace_bytes - liveness_[value].bytes;
  const int64_t staying_bytes = liveness_.held_bytes() - eviction_queue_.bytes() - liveness_[value].bytes;
  return gradient_bytes + staying_bytes + cost->footprint_bytes > level_bytes();
}

bool Evictor::evict_as_last_resort() {
  if (is_for_probe_) return false;
  // In backward, no anchor is worth a replay that goes over the level.
  if (passed_ != kNever && evict_anchor(/*only_if_useless=*/false)) return true;
  while (!too_large_.empty()) {
    const ValueId value = too_large_.back();
    too_large_.pop_back();
    if (!liveness_[value].held || !may_evict(value) || is_anchor(value) || !try_evict(value)) continue;
    if (passed_ != kNever) has_gambled_ = true;
    return true;
  }
  return evict_anchor(/*only_if_useless=*/false);
}

// It looks at one anchor, and they take turns.
bool Evictor::evict_anchor(bool only_if_useless) {
  for (; !anchors_.empty(); anchors_.pop_front()) {
    const ValueId value = anchors_.front();
    states_[value].is_in_anchors = is_anchor(value);
    if (!is_anchor(value)) continue;
    if (only_if_useless && should_hold_unsaved(value)) {
      anchors_.push_back(value);
      anchors_.pop_front();
      return false;
    }
    evict(value);
    return true;
  }
  return false;
}

// Evicts `value` for a later replay or by offloading it, unless neither is possible at an acceptable cost.
bool Evictor::try_evict(ValueId value, Ceiling ceiling) {
  const Liveness::ValueState& state = liveness_[value];
  if (state.wanted()) {
    const auto cost = state.stored ? std::nullopt : liveness_.eviction_cost(value);
    const bool is_too_large = cost && !has_room_to_replay(value, cost->footprint_bytes, ceiling);
    if (is_too_large) too_large_.push_back(value);
    const bool may_replay = cost && !is_too_large && can_afford(cost->seconds) &&
                            (cost->retained_bytes < state.bytes || policy_->evicts_on_release(value) ||
                             (cost->anchor != kNone && liveness_.anchors_more_than_itself(cost->anchor)));
    const auto transfer = liveness_.transfer_seconds(value);
    // A value that can't be recomputed is copied out only once, which doesn't count as thrashing however slow it is.
    const bool is_last_resort = !cost && !state.stored;
    const bool prefers_transfer = transfer && (!may_replay || policy_->prefers_offload(value, states_[value].restored,
                                                                                       *transfer < cost->seconds));
    if (!(prefers_transfer && try_transfer(value, is_last_resort ? 0 : *transfer)) && !may_replay) return false;
  }
  evict(value);
  return true;
}

bool Evictor::has_room_to_replay(ValueId value, int64_t footprint_bytes, Ceiling ceiling) const {
  if (ceiling == Ceiling::kNone) return true;
  // The step may end here, and the replay would then run beside a gradient of about the value's size.
  if (ceiling == Ceiling::kPlainsPeak) return footprint_bytes + liveness_[value].bytes <= plain_peak_bytes_;
  OpId due = liveness_.next_saver(value, cursor_);
  const bool is_passed = due == kNone && liveness_[value].saves > 0;
  if (is_passed &&
      (pass_ > planned_pass_ ? !liveness_.trace().backwards.last_retains_graph : !liveness_.trace().backwards.repeat))
    return true;
  if (is_passed) due = liveness_.next_saver(value, liveness_.op_count() - 1);
  if (due == kNone) return true;
  // With one backward, the forecast notices replays that have no room together. With two, it is too inexact for that.
  if (liveness_.trace().backwards.repeat) {
    footprint_bytes = std::max(footprint_bytes, liveness_.replay_peak_bytes(value));
  }
  return waiting_bytes(due, is_passed || pass_ > planned_pass_) + footprint_bytes <= level_bytes();
}

bool Evictor::can_afford(double seconds) const {
  const double most_replays = retains_graph_ || target_.is_stated ? kMostReplaysWithinBudget : kMostReplays;
  return !settings().limits_replays ||
         replayed_seconds_ + liveness_.pending_seconds() + seconds <= most_replays * forward_seconds_;
}

bool Evictor::try_transfer(ValueId value, double seconds) {
  if (seconds > 0 && !can_afford(seconds)) return false;
  if (!liveness_[value].stored && !executor_->store(value)) {
    // The store is full, so don't try it again.
    liveness_.set_offload({goal_.offload.seconds_per_byte, /*capacity_bytes=*/0});
    return false;
  }
  liveness_.set_stored(value, true);
  replayed_seconds_ += seconds;
  return true;
}

void Evictor::evict(ValueId value) {
  eviction_queue_.remove(liveness_, value);
  states_[value].restored = false;
  liveness_.set_held(value, false);
  executor_->free(value);
}

bool Evictor::is_thrashing() const {
  // What a retained graph has passed may be pending again, for the next backward.
  const double most_replays = (target_.is_stated ? kAcceptedReplays : kChosenReplays) + (retains_graph_ ? 1 : 0);
  return settings().limits_replays && replayed_seconds_ + liveness_.pending_seconds() > most_replays * forward_seconds_;
}

}  // namespace slimgrad::detail::plan
