#include "plan/eviction_queue.h"

#include <algorithm>
#include <cmath>

namespace slimgrad::detail::plan {
namespace {

// Each offer allows walks over evicted neighbourhoods to visit this many more operators, which keeps a step's cost
// linear. Once the credit is spent, a walk stops after kShortestWalk operators and uses older costs for the rest.
constexpr int64_t kWalkCreditPerOffer = 48;
constexpr int64_t kShortestWalk = 8;
constexpr int32_t kMostReadersInNeighbourhood = 32;
constexpr int kUnpenalizedEvictions = 1;
constexpr int kMostDoublings = 30;
constexpr double kPlannedDiscount = 1e-6;
constexpr double kChangedShareBeforeRescoring = 0.25;

}  // namespace

void EvictionQueue::offer(const Liveness& liveness, ValueId value, bool planned) {
  if (candidates_.size() <= static_cast<size_t>(value)) candidates_.resize(2 * static_cast<size_t>(value) + 1);
  Candidate& candidate = candidates_[value];
  if (!candidate.offered) bytes_ += liveness[value].bytes;
  if (!candidate.waiting) waiting_.push_back(value);
  candidate = {liveness.replay_seconds(liveness[value].producer),
               candidate.version + 1,
               true,
               planned,
               true,
               candidate.times_taken};
  walk_credit_ += kWalkCreditPerOffer;
}

void EvictionQueue::remove(const Liveness& liveness, ValueId value) {
  if (candidates_.size() <= static_cast<size_t>(value) || !candidates_[value].offered) return;
  candidates_[value].offered = false;
  ++candidates_[value].version;
  bytes_ -= liveness[value].bytes;
}

ValueId EvictionQueue::take(const Liveness& liveness, OpId cursor) {
  if (bytes_ == 0) return kNone;
  refresh_heap(liveness, cursor);
  while (true) {
    std::pop_heap(heap_.begin(), heap_.end());
    Entry best = heap_.back();
    heap_.pop_back();
    if (is_dead(best)) continue;
    Candidate& candidate = candidates_[best.value];
    candidate.seconds = std::max(candidate.seconds, neighbourhood_seconds(liveness, best.value));
    const double queued = best.score;
    best.score = score(liveness, best.value, cursor);
    if (best.score <= queued || heap_.empty() || best.score <= heap_.front().score) {
      known_neighbourhood_seconds_[liveness[best.value].producer] = candidate.seconds;
      ++candidate.times_taken;
      remove(liveness, best.value);
      ++changes_;
      return best.value;
    }
    heap_.push_back(best);
    std::push_heap(heap_.begin(), heap_.end());
  }
}

double EvictionQueue::score(const Liveness& liveness, ValueId value, OpId cursor) const {
  const Liveness::ValueState& state = liveness[value];
  OpId due = liveness.next_saver(value, cursor);
  // A saved value that backward has passed belongs to a retained graph, and is due only in another backward.
  if (due == kNone) due = state.saves > 0 && state.pending_readers == 0 ? -liveness.op_count() : state.producer;
  // On a chain, the best gap between checkpoints grows as the square root of the distance to their use.
  const double distance = std::sqrt(std::max(cursor - due, 0) + 1);
  const Candidate& candidate = candidates_[value];
  // A value that is evicted and recomputed over and over, such as a recurrent layer's input projection, costs more
  // than one replay, so its score doubles each time.
  const double penalty = std::exp2(std::clamp(candidate.times_taken - kUnpenalizedEvictions, 0, kMostDoublings));
  double seconds = candidate.seconds;
  if (const auto transfer = liveness.transfer_seconds(value); transfer && state.wanted()) {
    seconds = liveness.is_recomputable(value) && !state.stored ? std::min(seconds, *transfer) : *transfer;
  }
  return seconds * penalty * (candidate.planned ? kPlannedDiscount : 1) / (static_cast<double>(state.bytes) * distance);
}

double EvictionQueue::neighbourhood_seconds(const Liveness& liveness, ValueId value) {
  double total = 0;
  int64_t steps_left = 0;
  double unexplored = 0;
  const auto visit = [&](OpId op) {
    // A pending replay that many others read, such as a recurrent layer's input projection, runs anyway. Walking
    // through it would join all neighbourhoods into one.
    const Liveness::ValueState& result = liveness[liveness.trace().ops[op].outputs[0]];
    if (!result.held && result.readers > kMostReadersInNeighbourhood && liveness.is_pending_replay(op)) return false;
    if (steps_left-- <= 0) {
      unexplored = std::max(unexplored, known_neighbourhood_seconds_[op]);
      return false;
    }
    --walk_credit_;
    total += liveness.replay_seconds(op);
    return true;
  };
  steps_left = std::max(walk_credit_, kShortestWalk);
  liveness.walk_ancestors(value, visit);
  steps_left = std::max(walk_credit_, kShortestWalk);
  liveness.walk_dependents(value, visit);
  walk_credit_ = std::max<int64_t>(walk_credit_, 0);
  return total + unexplored;
}

void EvictionQueue::refresh_heap(const Liveness& liveness, OpId cursor) {
  known_neighbourhood_seconds_.resize(liveness.op_count());
  changes_ += waiting_.size();
  // Distances drift as the step goes on. Scoring everything anew after a quarter has changed costs O(1) a change.
  const bool rescore =
      static_cast<double>(changes_) >= kChangedShareBeforeRescoring * static_cast<double>(heap_.size());
  if (rescore) {
    std::erase_if(heap_, [&](const Entry& entry) { return is_dead(entry); });
    for (Entry& entry : heap_) entry.score = score(liveness, entry.value, cursor);
    changes_ = 0;
  }
  for (const ValueId value : waiting_) {
    candidates_[value].waiting = false;
    if (!candidates_[value].offered) continue;
    heap_.push_back({score(liveness, value, cursor), value, candidates_[value].version});
    if (!rescore) std::push_heap(heap_.begin(), heap_.end());
  }
  waiting_.clear();
  if (rescore) std::make_heap(heap_.begin(), heap_.end());
}

}  // namespace slimgrad::detail::plan
