#include "plan/evictor.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace slimgrad::detail::plan {
namespace {

constexpr double kFreeReplays = 0.18;  // of forward, which is a third of the step

// A run of unsaved values is cut at this length, and sooner at a value with several readers: a residual stream.
constexpr int32_t kLongestUnsavedRun = 16;
constexpr int32_t kLongestUnsavedRunAtFork = 4;
constexpr int64_t kSavedBytesPerSpareByte = 8;

}  // namespace

Evictor::Evictor(const Trace& trace, Executor& executor, const Goal& goal)
    : liveness_(trace), executor_(&executor), goal_(goal), aim_{asked_bytes()} {
  liveness_.set_offload(goal.offload);
}

void Evictor::set_goal(const Goal& goal) {
  if (goal == goal_) return;
  const bool same_kind =
      goal.kind == goal_.kind && goal.min_evicted_bytes == goal_.min_evicted_bytes && goal.offload == goal_.offload;
  goal_ = goal;
  liveness_.set_offload(goal.offload);
  aim_ = {asked_bytes()};
  reached_bytes_ = 0;
  if (same_kind) return;
  for (ValueId value = 0; value < liveness_.value_count(); ++value) review(value);
  review_loosened();
}

void Evictor::follow(std::shared_ptr<const Plan> plan, bool exact) {
  planned_aim_bytes_ = exact && plan != nullptr ? plan->aim_bytes : kUnlimited;
  plan_ = plan != nullptr && plan->unaided ? nullptr : std::move(plan);
  exact_ = exact && plan_ != nullptr;
  aim_ = {asked_bytes()};
}

int64_t Evictor::asked_bytes() const {
  if (goal_.kind == Goal::Kind::kBudget) return std::min(goal_.budget_bytes, kUnlimited);
  return goal_.kind == Goal::Kind::kLeast ? planned_aim_bytes_ : kUnlimited;
}

void Evictor::add_source() {
  liveness_.add_value(/*held=*/true);
  holdings_.emplace_back();
}

void Evictor::add_op() {
  const Op& op = liveness_.trace().ops[liveness_.op_count()];
  for (size_t i = 0; i < op.outputs.size(); ++i) {
    liveness_.add_value(/*held=*/goal_.kind != Goal::Kind::kFree);
    holdings_.emplace_back();
  }
  cursor_ = liveness_.add_op();
  passed_ = kNever;
  fetched_in_pass_.push_back(0);
  forward_seconds_ += op.seconds + kReplayOverheadSeconds / 3;
  forward_peak_bytes_ = std::max(forward_peak_bytes_, op.baseline.forward_bytes + liveness_.held_bytes());
  if (aim_.by_baselines) aim_ = {asked_bytes()};
  forget_discarded();
  take_bargains();
}

void Evictor::save(ValueId value, OpId by) {
  if (liveness_[value].saves == 0) saved_square_bytes_ += std::pow(static_cast<double>(liveness_[value].bytes), 2);
  liveness_.save(value, by);
  review_loosened();
}

void Evictor::on_program_release(ValueId value) {
  if (!liveness_[value].in_program) return;
  liveness_.on_program_release(value);
  review_released(value);
  review_loosened();
  if (liveness_[value].producer != kNone) take_bargains();
}

void Evictor::on_program_acquire(ValueId value) {
  if (liveness_[value].in_program || !liveness_[value].held) return;
  candidates_to_evict_.remove(liveness_, value);
  holdings_[value].replayed = false;  // It is the program's own tensor now, not a second copy.
  liveness_.on_program_acquire(value);
}

bool Evictor::is_relied_on(ValueId value) const {
  const Liveness::ValueState& state = liveness_[value];
  if (!state.held || !state.wanted()) return false;
  if (holdings_[value].locks > 0 || (state.saves > 0 && liveness_.trace().values[value].pinned)) return true;
  return !liveness_.debt_of_evicting(value);
}

void Evictor::discard(ValueId value) {
  liveness_.retain(value, true);
  discarded_.push_back(value);
  candidates_to_evict_.remove(liveness_, value);
  liveness_.set_held(value, false);
  liveness_.on_program_release(value);
  if (liveness_[value].producer != kNone) extend_unsaved_run(value);
  review_loosened();
}

void Evictor::forget_discarded() {
  for (const ValueId value : discarded_) liveness_.retain(value, false);
  discarded_.clear();
  review_loosened();
}

// Deciding.

void Evictor::review_released(ValueId value) {
  const Liveness::ValueState& state = liveness_[value];
  const bool at_once = goal_.evict_everything || (exact_ && is_advised(value));
  if (at_once && state.held && state.wanted() && may_evict(value) && try_evict(value)) return;
  review(value);
  if (goal_.kind == Goal::Kind::kFree && !(exact_ && has_advice(value)) && state.held && may_evict(value)) {
    bargains_.offer(liveness_, value);
  }
}

// Frees a held value that is of no use, or makes it a victim. It is called whenever the answer may have changed.
void Evictor::review(ValueId value) {
  const Liveness::ValueState& state = liveness_[value];
  ++reviews_;
  if (holdings_[value].locks > 0) return;
  if (state.stored && !state.needed) {
    liveness_.set_stored(value, false);
    executor_->unstore(value);
  }
  if (!state.held) return;
  if (!state.needed) return drop(value);
  if (state.producer == kNone) return;
  const bool is_free = goal_.kind == Goal::Kind::kFree;
  if (state.in_program) {
    const bool is_second_copy = holdings_[value].replayed && state.saves == 0;
    if (is_second_copy && (!state.wanted() || liveness_.debt_of_evicting(value))) drop(value);
    return;
  }
  if (!state.wanted()) {
    if (!is_worth_holding_unsaved(value)) return drop(value);
    if (!has_evicted_) spares_.push_back(value);
  } else if (is_free && state.saves == 0 && holdings_[value].replayed && try_evict(value)) {
    return;  // Plain wouldn't hold it, and making it once more is cheap.
  }
  if (!is_free && state.bytes > 0 && may_evict(value)) {
    candidates_to_evict_.offer(liveness_, value, is_advised(value) && !holdings_[value].replayed);
  }
}

void Evictor::review_loosened() {
  for (ValueId value = liveness_.take_loosened(); value != kNone; value = liveness_.take_loosened()) review(value);
}

void Evictor::review_refused() {
  refused_may_pass_ = false;
  for (const ValueId value : std::exchange(refused_, {})) review(value);
  review_loosened();
}

int32_t Evictor::extend_unsaved_run(ValueId value) {
  int32_t run = 0;
  for (const ValueId input : liveness_.trace().ops[liveness_[value].producer].inputs) {
    if (!liveness_[input].held && liveness_[input].saves == 0) run = std::max(run, holdings_[input].unsaved_run);
  }
  return holdings_[value].unsaved_run = run + 1;
}

bool Evictor::is_worth_holding_unsaved(ValueId value) {
  // A loss that the program still holds keeps its whole history needed, but nothing will be replayed from there.
  if (liveness_[value].first_reader >= passed_ && passed_ != kNever) return false;
  if (liveness_[value].stored) return false;
  const bool recomputable = liveness_.is_recomputable(value);
  if (goal_.evict_everything) return !recomputable;
  if (goal_.kind == Goal::Kind::kFree) return false;
  const int32_t run = extend_unsaved_run(value);
  if (has_advice(value) && !holdings_[value].replayed) {
    if (!is_advised(value)) return true;
    if (exact_) return false;
  }
  if (recomputable && run < (liveness_[value].readers > 1 ? kLongestUnsavedRunAtFork : kLongestUnsavedRun))
    return false;
  // Until room has been short, it may never be.
  const int64_t other_spare_bytes = liveness_.unsaved_bytes() - liveness_[value].bytes;
  return has_evicted_ || other_spare_bytes * kSavedBytesPerSpareByte <= liveness_.saved_bytes();
}

bool Evictor::has_advice(ValueId value) const {
  return plan_ != nullptr && static_cast<size_t>(value) < plan_->evict.size();
}

bool Evictor::is_advised(ValueId value) const {
  return has_advice(value) && plan_->evict[value];
}

bool Evictor::may_evict(ValueId value) const {
  const Liveness::ValueState& state = liveness_[value];
  if (state.in_program || state.producer == kNone || holdings_[value].locks > 0) return false;
  if (state.wanted() && !liveness_.is_recomputable(value) && !liveness_.transfer_seconds(value)) return false;
  if (state.saves == 0) return true;
  return !liveness_.trace().values[value].pinned &&
         (goal_.evict_everything || state.bytes >= std::max<int64_t>(goal_.min_evicted_bytes, 1));
}

void Evictor::take_bargains() {
  if (goal_.kind != Goal::Kind::kFree) return;
  while (true) {
    const ValueId value = bargains_.take(liveness_, kFreeReplays * forward_seconds_ - liveness_.pending_seconds());
    if (value == kNone) break;
    if (may_evict(value)) try_evict(value);
  }
  review_loosened();
}

// Evicting.

int64_t Evictor::live_bytes() const {
  if (!aim_.by_baselines) return executor_->live_bytes();
  return liveness_.trace().ops[cursor_].baseline.waiting_bytes + liveness_.held_bytes();
}

bool Evictor::make_room(int64_t incoming_bytes) {
  if (goal_.kind == Goal::Kind::kLeast && aim_.bytes == kUnlimited) {
    slow_growth(incoming_bytes);
  } else if (!aim_.by_baselines) {
    leave_room(incoming_bytes);
  }
  return goal_.kind != Goal::Kind::kBudget || executor_->live_bytes() <= goal_.budget_bytes - incoming_bytes;
}

// With no level to keep to, the peak may rise only as far as holding half the square root of n values takes it.
void Evictor::slow_growth(int64_t incoming_bytes) {
  const auto allowed_bytes = static_cast<int64_t>(std::sqrt(saved_square_bytes_) / 2);
  while (candidates_to_evict_.bytes() > allowed_bytes && live_bytes() + incoming_bytes > forward_peak_bytes_) {
    if (!evict_one()) break;
  }
  executor_->settle(forward_peak_bytes_ - incoming_bytes);
}

void Evictor::leave_room(int64_t incoming_bytes) {
  evict_for(incoming_bytes);
  executor_->settle(level_bytes() - incoming_bytes);
}

void Evictor::evict_for(int64_t incoming_bytes) {
  if (aim_.bytes == kUnlimited) return;
  const int64_t room_level_bytes = level_bytes() - incoming_bytes;
  if (live_bytes() <= room_level_bytes) return;
  if (!has_evicted_ && !exact_) drop_spares(room_level_bytes);
  while (live_bytes() > room_level_bytes) {
    if (evict_one()) continue;
    reached_bytes_ = std::max(reached_bytes_, live_bytes());
    return;
  }
}

// As long as plain would fit, nothing is recomputed for the sake of values that plain wouldn't hold.
void Evictor::drop_spares(int64_t down_to_bytes) {
  if (live_bytes() - liveness_.unsaved_bytes() > down_to_bytes) return;
  while (!spares_.empty() && live_bytes() > down_to_bytes) {
    const ValueId value = spares_.front();
    spares_.pop_front();
    if (liveness_[value].held && !liveness_[value].wanted() && may_evict(value)) drop(value);
  }
}

bool Evictor::evict_one() {
  if (refused_may_pass_) review_refused();
  while (true) {
    const ValueId value = candidates_to_evict_.take(liveness_, cursor_);
    if (value == kNone) return false;
    if (!may_evict(value)) continue;  // It is reviewed again when that changes.
    if (try_evict(value)) return true;
    refused_.push_back(value);
  }
}

bool Evictor::try_evict(ValueId value) {
  if (liveness_[value].wanted()) {
    const auto debt = liveness_[value].stored ? std::nullopt : liveness_.debt_of_evicting(value);
    const bool may_replay =
        debt && can_afford(debt->seconds) &&
        (debt->stuck_bytes <= liveness_[value].bytes || goal_.evict_everything || (exact_ && is_advised(value)));
    const auto transfer = liveness_.transfer_seconds(value);
    // Copying out what can't be recomputed happens once, so it is no thrashing however slow it is.
    const bool is_last_resort = !debt && !liveness_[value].stored;
    // Tests of exactness get a mixture of the two.
    const bool prefers_transfer =
        transfer && (!may_replay || (goal_.evict_everything ? value % 2 == 0 : *transfer < debt->seconds));
    if (!(prefers_transfer && try_transfer(value, is_last_resort ? 0 : *transfer)) && !may_replay) return false;
    has_evicted_ = true;
  }
  drop(value);
  return true;
}

bool Evictor::can_afford(double seconds) const {
  return goal_.evict_everything ||
         replayed_seconds_ + liveness_.pending_seconds() + seconds <= kMostReplays * forward_seconds_;
}

bool Evictor::try_transfer(ValueId value, double seconds) {
  if (seconds > 0 && !can_afford(seconds)) return false;
  if (!liveness_[value].stored && !executor_->store(value)) {
    liveness_.set_offload({goal_.offload.seconds_per_byte, /*capacity_bytes=*/0});
    return false;
  }
  liveness_.set_stored(value, true);
  replayed_seconds_ += seconds;
  return true;
}

void Evictor::drop(ValueId value) {
  candidates_to_evict_.remove(liveness_, value);
  holdings_[value].replayed = false;
  liveness_.set_held(value, false);
  executor_->free(value);
}

bool Evictor::is_thrashing() const {
  return !goal_.evict_everything &&
         replayed_seconds_ + liveness_.pending_seconds() > kPromisedReplays * forward_seconds_;
}

}  // namespace slimgrad::detail::plan
