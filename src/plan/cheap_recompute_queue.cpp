#include "plan/cheap_recompute_queue.h"

#include <algorithm>

namespace slimgrad::detail::plan {
namespace {

constexpr int kMostCheapOps = 12;
// A replay may exceed the room for it by this share of the value, for small outputs such as a norm's statistics.
constexpr double kTemporariesSlackShare = 1.0 / 16;

}  // namespace

void CheapRecomputeQueue::offer(const Liveness& liveness, ValueId value) {
  if (const auto entry = evaluate(liveness, value)) queue_.push(*entry);
}

ValueId CheapRecomputeQueue::take(const Liveness& liveness, double seconds) {
  while (!queue_.empty() && queue_.top().seconds <= seconds) {
    const Entry queued = queue_.top();
    queue_.pop();
    const auto entry = evaluate(liveness, queued.value);
    if (!entry) continue;
    if (entry->seconds <= queued.seconds) return entry->value;
    queue_.push(*entry);
  }
  return kNone;
}

std::optional<CheapRecomputeQueue::Entry> CheapRecomputeQueue::evaluate(const Liveness& liveness, ValueId value) {
  const Liveness::ValueState& state = liveness[value];
  if (!state.held || state.saves == 0 || !liveness.is_recomputable(value)) return std::nullopt;
  const OpId due = liveness.next_saver(value, liveness.op_count());
  const Trace& trace = liveness.trace();

  bool cheap = true;
  int ops = 0;
  double seconds = 0;
  int64_t workspace_bytes = 0;
  int64_t unsaved_bytes = 0;    // The replay's intermediate results, which plain PyTorch wouldn't have in backward.
  int64_t returning_bytes = 0;  // Other evicted values that the replay brings back.
  bool has_gradient = false;
  liveness.walk_ancestors(value, [&](OpId id) {
    const Op& op = trace.ops[id];
    cheap = cheap && !op.compute_bound && ++ops <= kMostCheapOps;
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
        // Plain PyTorch must hold this input until the replay too, or the eviction would extend the input's life.
        cheap = cheap && read.saves > 0 && liveness.next_saver(input, due) != kNone;
      } else if (input == op.overwrites && !read.held && read.saves == 0 && read.readers == 1) {
        unsaved_bytes -= read.bytes;
      }
    }
    return cheap;
  });
  // To stay under plain PyTorch's peak, the replay's temporaries must fit in the memory that other evictions have
  // freed, plus that of the value's gradient, which is allocated next. We assume a gradient if an ancestor is saved.
  const int64_t room_bytes = liveness.missing_bytes() - returning_bytes + (has_gradient ? state.bytes : 0);
  if (!cheap || unsaved_bytes + workspace_bytes > room_bytes + share_of(state.bytes, kTemporariesSlackShare))
    return std::nullopt;
  return Entry{seconds / static_cast<double>(state.bytes), seconds, value};
}

}  // namespace slimgrad::detail::plan
