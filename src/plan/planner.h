// From the trace of one step, what the next ones should hold, recompute and offload.
#pragma once

#include "plan/goal.h"
#include "plan/trace.h"

namespace slimgrad::detail::plan {

/// What becomes of a value when the program releases it.
enum class Treatment : uint8_t {
  kHold,
  kRecompute,
  kOffload,
  kEvict,  ///< Recompute or offload it, whichever is faster at that moment.
};

struct Plan {
  std::vector<Treatment> treatments;  ///< By value.
  /// The variants to run, as ascending indices into `Trace::variants`. Whoever runs the operators must apply them.
  std::vector<size_t> variants;

  // The forecast for a step that follows the plan: see Forecast.
  int64_t peak_bytes = 0;
  double replay_seconds = 0;

  /// The level that such a step keeps memory under, when its goal is Goal::Kind::kLeast.
  int64_t target_bytes = 0;
  /// The search found nothing better than the scheduler's greedy choices, and `treatments` only predicts those.
  bool greedy = false;
  /// What planning took, in operators visited. One takes about 100 ns.
  int64_t work = 0;
};

/// The plan that meets `goal` in the least time, or comes closest without thrashing. It is deterministic.
/// It picks variants only to meet a budget that evictions alone can't, or to lower the peak for Goal::Kind::kLeast.
Plan make_plan(const Trace& trace, const Goal& goal);

/// The peak of a step that holds each saved value until its last backward, and nothing else: at most plain PyTorch's.
int64_t peak_without_evictions(const Trace& trace);

/// About the least budget that a step like `trace` meets without thrashing when it has no plan, and so no variants.
int64_t least_first_budget(const Trace& trace, const Goal& goal);

}  // namespace slimgrad::detail::plan
