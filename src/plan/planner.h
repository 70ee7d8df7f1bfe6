// From the trace of one step, what the next ones should keep and recompute.
#pragma once

#include "plan/goal.h"
#include "plan/trace.h"

namespace slimgrad::detail::plan {

struct Plan {
  /// For each value, whether it is evicted as soon as the program releases it.
  std::vector<bool> evict;
  /// The forecast for a step that follows the plan.
  int64_t peak_bytes = 0;
  double replay_seconds = 0;

  /// The level at which such a step makes room, when its goal is Goal::Kind::kLeast.
  int64_t aim_bytes = 0;
  /// Nothing better was found than what the scheduler does unaided, and `evict` is only a forecast of that.
  bool unaided = false;
  /// What planning took, in operators visited. One takes about 100 ns.
  int64_t work = 0;
};

/// The plan that meets `goal` in the least time, or comes closest without thrashing. It is deterministic.
Plan make_plan(const Trace& trace, const Goal& goal);

/// A budget, about the least, that a step like `trace` meets without thrashing even when it has no plan to follow.
int64_t least_first_budget(const Trace& trace, const Goal& goal);

}  // namespace slimgrad::detail::plan
