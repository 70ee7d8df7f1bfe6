#include "plan/cheap_recompute_queue.h"

#include <algorithm>

namespace slimgrad::detail::plan {
namespace {

constexpr int kMostCheapOps = 12;
// A product's replay also goes through the small operators that make a norm's scale and shift, or a LoRA branch.
constexpr int kMostOpsWithProduct = 48;
constexpr double kLeastSavingShare = 0.3;
// The first operators of a step say little of how much the memory-bound ones will save.
constexpr OpId kLeastOpsToJudge = 128;
// A product isn't replayed for a value this much smaller than its result, such as the signs of a ReLU.
constexpr double kLeastShareOfProduct = 0.25;
// A replay may exceed the room for it by this share of the value, for small outputs such as a norm's statistics.
constexpr double kTemporariesSlackShare = 1.0 / 16;

}  // namespace

void CheapRecomputeQueue::offer(const Liveness& liveness, ValueId value) {
  if (const auto entry = evaluate(liveness, value))
    (entry->takes_product ? with_products_ : memory_bound_).push(*entry);
}

ValueId CheapRecomputeQueue::take(const Liveness& liveness, double seconds) {
  if (const ValueId value = take_from(memory_bound_, liveness, seconds); value != kNone) return value;
  const bool has_saved_little = liveness.op_count() >= kLeastOpsToJudge &&
                                liveness.missing_bytes() < share_of(liveness.saved_bytes(), kLeastSavingShare);
  return has_saved_little ? take_from(with_products_, liveness, seconds) : kNone;
}

ValueId CheapRecomputeQueue::take_from(std::priority_queue<Entry>& queue, const Liveness& liveness, double seconds) {
  while (!queue.empty() && queue.top().seconds <= seconds) {
    const Entry queued = queue.top();
    queue.pop();
    const auto entry = evaluate(liveness, queued.value);
    if (!entry || (entry->takes_product && !queued.takes_product)) continue;
    if (entry->seconds <= queued.seconds) return entry->value;
    queue.push(*entry);
  }
  return kNone;
}

std::optional<CheapRecomputeQueue::Entry> CheapRecomputeQueue::evaluate(const Liveness& liveness, ValueId value) {
  const Liveness::ValueState& state = liveness[value];
  if (!state.held || state.saves == 0 || !liveness.is_recomputable(value)) return std::nullopt;
  const OpId due = liveness.next_saver(value, liveness.op_count());
  const Trace& trace = liveness.trace();

  bool cheap = true;
  bool takes_product = false;
  int ops = 0;
  double seconds = 0;
  int64_t workspace_bytes = 0;
  int64_t unsaved_bytes = 0;    // The replay's intermediate results, which plain PyTorch wouldn't have in backward.
  int64_t returning_bytes = 0;  // Other evicted values that the replay brings back.
  bool has_gradient = false;
  liveness.walk_ancestors(value, [&](OpId id) {
    const Op& op = trace.ops[id];
    takes_product = takes_product || op.is_matrix_product;
    const bool is_worth_it =
        op.is_matrix_product && state.bytes >= share_of(liveness[op.outputs[0]].bytes, kLeastShareOfProduct);
    cheap = cheap && (!op.compute_bound || is_worth_it) && ++ops <= kMostOpsWithProduct;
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
  if (!takes_product && ops > kMostCheapOps) return std::nullopt;
  if (!cheap || unsaved_bytes + workspace_bytes > room_bytes + share_of(state.bytes, kTemporariesSlackShare))
    return std::nullopt;
  return Entry{seconds / static_cast<double>(state.bytes), seconds, value, takes_product};
}

}  // namespace slimgrad::detail::plan
