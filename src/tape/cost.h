// How long an operator takes, by a model of bytes and arithmetic. Timing would be closer, but would make plans differ
// from run to run and between ranks, and would have to wait for an accelerator. Only ratios matter.
#pragma once

#include <ATen/core/ivalue.h>

#include "tape/replay_list.h"

namespace slimgrad::detail {

struct Cost {
  double seconds = 0;
  bool compute_bound = false;
};

Cost cost_of(Work work, c10::ArrayRef<c10::IValue> arguments, c10::ArrayRef<c10::IValue> results);

/// Of an operator that only moves `bytes`.
Cost traffic_cost(int64_t bytes);

}  // namespace slimgrad::detail
