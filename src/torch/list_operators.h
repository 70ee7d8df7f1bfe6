// Running `_foreach_*`, the fused optimisers and GradScaler's unscaling on one tensor of their lists at a time, so that
// only that one has to be in memory.
#pragma once

#include "torch/intercept.h"

namespace slimgrad::detail {

/// Whether the operator takes lists, and what it does at one position depends on no other.
bool treats_each_tensor_alone(const c10::FunctionSchema& schema);

/// Whether this call of such an operator will reach its kernel only in parts.
bool will_run_in_parts(const c10::OperatorName& name, c10::ArrayRef<c10::IValue> arguments);

/// While any lives, every thread's calls with a large tensor run in parts, apart from those of the fused optimisers.
class ListsInParts {
 public:
  ListsInParts();
  ~ListsInParts();
  ListsInParts(const ListsInParts&) = delete;
  ListsInParts& operator=(const ListsInParts&) = delete;
};

/// While it lives, so do this thread's fused optimisers. They have a kernel of ours already: see fused_steps.cpp.
class FusedStepsInParts {
 public:
  FusedStepsInParts();

 private:
  InterceptGuard guard_;
};

}  // namespace slimgrad::detail
