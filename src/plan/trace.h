// What the planner knows of a step: sizes, costs and edges. No tensors.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

namespace slimgrad::detail::plan {

/// Operators are numbered in forward's order, and backward visits them in reverse.
using OpId = int32_t;
using ValueId = int32_t;
inline constexpr int32_t kNone = -1;
inline constexpr OpId kNever = std::numeric_limits<OpId>::max();

/// The contents of one storage between two writes. Views share a value; an in-place operator makes a new one.
struct Value {
  int64_t bytes = 0;
  /// kNone for a source: a tensor from outside, such as a weight. It can't be recomputed. Holding it takes no more
  /// memory, so its `bytes` are 0, unless it is a copy that was made for replays.
  OpId producer = kNone;
  /// The program no longer holds it when this operator starts; the number of operators means "once forward is over".
  /// Until then its bytes are part of the baselines, and evicting it would free nothing.
  OpId released = kNever;
  /// The operators whose backward reads it, once for each read.
  std::vector<OpId> saved_by;
  bool pinned = false;       ///< See Scheduler::pin.
  bool discarded = false;    ///< Its release was a `Scheduler::discard`, so holding it wasn't an option.
  int64_t source_bytes = 0;  ///< The size of a source. Its uses are in `Op::inputs` and `saved_by`.
};

/// The memory that no eviction can free: all that is live, except the released values that the scheduler holds.
struct Baseline {
  int64_t forward_bytes = 0;   ///< At the peak of the operator's forward, with its outputs and workspace.
  int64_t waiting_bytes = 0;   ///< Just before its backward, while the values that it saved are brought back.
  int64_t backward_bytes = 0;  ///< At the peak of its backward, with the gradients that it makes.
};

struct Op {
  std::vector<ValueId> inputs;  ///< Without duplicates.
  std::vector<ValueId> outputs;
  /// The input whose storage `outputs[0]` takes over. A replay works on a copy if that input is still needed.
  ValueId overwrites = kNone;
  bool replayable = false;
  /// Products, convolutions, attention and random numbers, as opposed to what is bound by memory traffic.
  bool compute_bound = false;
  /// The one compute-bound kind that may be replayed without a budget, where nothing cheaper saves much.
  bool is_matrix_product = false;
  double seconds = 0;           ///< Of one run, by the cost model.
  int64_t workspace_bytes = 0;  ///< What a run needs beside its inputs and outputs.
  Baseline baseline;
};

/// Another way to run an operator, such as tile by tile, that reads and makes the same values in less memory.
struct Variant {
  OpId op = kNone;
  double extra_seconds = 0;  ///< What it adds to forward and backward together.
  // These replace the operator's own.
  int64_t workspace_bytes = 0;
  Baseline baseline;
};

/// The backwards that a step's graph gets. Several losses may each have one, and all but the last then retain it.
struct Backwards {
  bool repeat = false;  ///< There are two. The second stands for any further ones too.
  bool last_retains_graph = false;
  /// By operator, what the second adds to the baselines: the weights' gradients that the first hadn't made by then.
  /// It is empty if the baselines cover both.
  std::vector<int64_t> later_bytes;
  /// By operator, whether the second doesn't reach it, so that what it saved stays. It is empty if that isn't known.
  std::vector<bool> left_behind;

  [[nodiscard]] bool retain_graph() const { return repeat || last_retains_graph; }
  [[nodiscard]] int64_t later_bytes_at(OpId op) const {
    return op < std::ssize(later_bytes) && !is_left_behind(op) ? later_bytes[op] : 0;
  }
  [[nodiscard]] bool is_left_behind(OpId op) const { return op < std::ssize(left_behind) && left_behind[op]; }
};

/// A step has three phases: the operators' forwards, their backwards in reverse, and the optimiser.
struct Trace {
  std::vector<Op> ops;
  std::vector<Value> values;
  std::vector<Variant> variants;  ///< Any number for each operator, in any order.
  int64_t optimizer_bytes = 0;    ///< The baseline at the optimiser's peak, or 0 if the budget doesn't cover it.
  Backwards backwards;
  /// Values that the program still holds, but that count as released: see Scheduler::assume_released.
  std::vector<ValueId> leaving;
  /// Some sources are in memory only during their own block, so a value can't be recomputed ahead of its backward.
  bool has_sharded_sources = false;
};

/// What a replay of `op` allocates at its peak.
inline int64_t replay_bytes(const Trace& trace, OpId op, bool in_place) {
  int64_t bytes = trace.ops[op].workspace_bytes;
  for (const ValueId output : trace.ops[op].outputs) bytes += trace.values[output].bytes;
  return in_place ? bytes - trace.values[trace.ops[op].outputs[0]].bytes : bytes;
}

}  // namespace slimgrad::detail::plan
