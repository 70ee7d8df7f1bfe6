#include "plan/cheap_recompute_queue.h"

#include <algorithm>

namespace slimgrad::detail::plan {
namespace {

constexpr int kLongestBargain = 12;  // operators

}  // namespace

void CheapRecomputeQueue::offer(const Liveness& liveness, ValueId value) {
  if (const auto entry = appraise(liveness, value)) queue_.push(*entry);
}

ValueId CheapRecomputeQueue::take(const Liveness& liveness, double seconds) {
  while (!queue_.empty() && queue_.top().seconds <= seconds) {
    const Entry promised = queue_.top();
    queue_.pop();
    const auto entry = appraise(liveness, promised.value);
    if (!entry) continue;
    if (entry->seconds <= promised.seconds) return entry->value;
    queue_.push(*entry);
  }
  return kNone;
}

std::optional<CheapRecomputeQueue::Entry> CheapRecomputeQueue::appraise(const Liveness& liveness, ValueId value) {
  const Liveness::ValueState& state = liveness[value];
  if (!state.held || state.saves == 0 || !liveness.is_recomputable(value)) return std::nullopt;
  const OpId due = liveness.next_saver(value, liveness.op_count());
  const Trace& trace = liveness.trace();

  bool cheap = true;
  int ops = 0;
  double seconds = 0;
  int64_t workspace_bytes = 0;
  int64_t unsaved_bytes = 0;  // that the replay makes, and plain wouldn't have had
  int64_t returning_bytes = 0;
  bool has_gradient = false;
  liveness.walk_ancestors(value, [&](OpId id) {
    const Op& op = trace.ops[id];
    cheap = cheap && !op.compute_bound && ++ops <= kLongestBargain;
    if (!cheap) return false;
    if (!liveness.is_pending_replay(id)) seconds += liveness.replay_seconds(id);
    workspace_bytes = std::max(workspace_bytes, op.workspace_bytes);
    for (const ValueId output : op.outputs) {
      if (output == value) continue;
      (liveness[output].saves > 0 && !liveness[output].held ? returning_bytes : unsaved_bytes) +=
          liveness[output].bytes;
    }
    for (const ValueId input : op.inputs) {
      const Liveness::ValueState& read = liveness[input];
      if (read.held && read.producer != kNone) {
        has_gradient = true;
        // Plain must have held it for as long as we will.
        cheap = cheap && read.saves > 0 && liveness.next_saver(input, due) != kNone;
      } else if (input == op.overwrites && !read.held && read.saves == 0 && read.readers == 1) {
        unsaved_bytes -= read.bytes;
      }
    }
    return cheap;
  });
  // To stay under plain's peak, the replay's temporaries must fit in what other evictions have saved, and in the room
  // that the value's gradient takes next. It has one if it was computed from something saved.
  const int64_t spared_bytes = liveness.missing_bytes() - returning_bytes + (has_gradient ? state.bytes : 0);
  if (!cheap || unsaved_bytes + workspace_bytes > spared_bytes + state.bytes / 16) return std::nullopt;
  return Entry{seconds / static_cast<double>(state.bytes), seconds, value};
}

}  // namespace slimgrad::detail::plan
