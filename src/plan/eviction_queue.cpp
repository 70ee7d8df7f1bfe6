#include "plan/eviction_queue.h"

#include <algorithm>
#include <cmath>

namespace slimgrad::detail::plan {
namespace {

// Walks are paid for from a credit that each offer adds to, which keeps a step's cost linear. Without credit they are
// cut short.
constexpr int64_t kWalkCreditPerOffer = 48;
constexpr int64_t kShortestWalk = 8;
constexpr int32_t kMostReadersInStretch = 32;
constexpr int kFreeReturns = 1;
constexpr int kMostDoublings = 30;
constexpr double kAdvisedDiscount = 1e-6;

}  // namespace

void EvictionQueue::offer(const Liveness& liveness, ValueId value, bool advised) {
  if (candidates_.size() <= static_cast<size_t>(value)) candidates_.resize(2 * static_cast<size_t>(value) + 1);
  Candidate& candidate = candidates_[value];
  if (!candidate.offered) bytes_ += liveness[value].bytes;
  if (!candidate.waiting) waiting_.push_back(value);
  candidate = {liveness.replay_seconds(liveness[value].producer),
               candidate.version + 1,
               true,
               advised,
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
    candidate.seconds = std::max(candidate.seconds, stretch_seconds(liveness, best.value));
    const double promised = best.score;
    best.score = score(liveness, best.value, cursor);
    if (best.score <= promised || heap_.empty() || best.score <= heap_.front().score) {
      known_stretch_[liveness[best.value].producer] = candidate.seconds;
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
  // On a chain, the best stretches between checkpoints grow as the square root of their distance.
  const double distance = std::sqrt(std::max(cursor - due, 0) + 1);
  const Candidate& candidate = candidates_[value];
  // What keeps coming back, such as a recurrent layer's input projection, is dearer than one replay of it.
  const double returns = std::exp2(std::clamp(candidate.times_taken - kFreeReturns, 0, kMostDoublings));
  double seconds = candidate.seconds;
  if (const auto transfer = liveness.transfer_seconds(value); transfer && state.wanted()) {
    seconds = liveness.is_recomputable(value) && !state.stored ? std::min(seconds, *transfer) : *transfer;
  }
  return seconds * returns * (candidate.advised ? kAdvisedDiscount : 1) / (static_cast<double>(state.bytes) * distance);
}

double EvictionQueue::stretch_seconds(const Liveness& liveness, ValueId value) {
  double total = 0;
  int64_t steps_left = 0;
  double unexplored = 0;
  const auto visit = [&](OpId op) {
    // What many replays share, such as a recurrent layer's input projection, is paid for and belongs to no stretch.
    const Liveness::ValueState& result = liveness[liveness.trace().ops[op].outputs[0]];
    if (!result.held && result.readers > kMostReadersInStretch && liveness.is_pending_replay(op)) return false;
    if (steps_left-- <= 0) {
      unexplored = std::max(unexplored, known_stretch_[op]);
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
  known_stretch_.resize(liveness.op_count());
  changes_ += waiting_.size();
  // Distances drift as the step goes on. Scoring everything anew after a quarter has changed costs O(1) a change.
  const bool rescore = 4 * changes_ >= heap_.size();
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
