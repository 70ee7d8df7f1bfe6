// How long an operator takes, by a model of bytes and arithmetic. Timing would be closer, but would make plans differ
// from run to run and between ranks, and would have to wait for an accelerator. Only ratios matter.
#pragma once

#include <ATen/core/ivalue.h>

#include "rules/op_rule.h"

namespace slimgrad::detail {

struct Cost {
  double seconds = 0;
  bool compute_bound = false;
};

Cost cost_of(const OpRule& rule, Arguments arguments, c10::ArrayRef<c10::IValue> results, c10::Device device);

Cost product_cost(int64_t rows, int64_t inner, int64_t columns, int64_t element_bytes, c10::Device device);

/// Of an operator that only moves `bytes`.
Cost traffic_cost(int64_t bytes, c10::Device device);

}  // namespace slimgrad::detail
