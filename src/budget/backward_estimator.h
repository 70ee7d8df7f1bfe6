// What backward will hold besides saved tensors, estimated from the autograd graph before it has ever run.
#pragma once

#include <ATen/core/Tensor.h>

#include <vector>

#include "plan/trace.h"
#include "rules/node_rules.h"
#include "torch/node.h"

namespace slimgrad::detail {

/// Owned by a Step.
class BackwardEstimator {
 public:
  /// Gradients and temporaries, just before an operator's backward and at its peak.
  struct Bytes {
    int64_t waiting = 0;
    int64_t peak = 0;
  };

  /// Notes the node, if any, that `op` gave to `result`. It doesn't keep the node alive.
  void add(plan::OpId op, const at::Tensor& result);

  /// For each operator. A node of no operator (a view,
  /// a custom function, the accumulation into a weight) counts towards the operator whose backward comes before it.
  [[nodiscard]] std::vector<Bytes> estimate(const plan::Trace& trace, Caution caution) const;

  /// The size of the latest result that needs a gradient.
  [[nodiscard]] int64_t last_result_bytes() const { return last_result_bytes_; }

 private:
  std::vector<std::pair<plan::OpId, WeakNodePtr>> nodes_;
  int64_t last_result_bytes_ = 0;
};

}  // namespace slimgrad::detail
