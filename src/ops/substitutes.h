// The ATen operators that a scope replaces with the memory-saving operations.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include "torch/intercept.h"

namespace slimgrad::detail {

/// Replaces the arguments on top of `stack` with the results and returns true, or leaves them and returns false where
/// nothing would be saved. The work is done by `slimgrad::` operators, which a tape can record like any other.
using Substitute = bool (*)(torch::jit::Stack& stack);

/// Null for most operators.
Substitute substitute_for(const c10::OperatorHandle& op);

/// While it lives, this thread's calls to PyTorch are the memory-saving operations: a scope's substitutes, and those
/// that a scope has no use for, as it drops and packs saved tensors itself. PyTorch still checks the arguments, applies
/// autocast and unfolds its composite operators, so an explicit operation is PyTorch's function under this guard.
class SubstitutionGuard {
 public:
  SubstitutionGuard();

 private:
  InterceptGuard guard_;
};

}  // namespace slimgrad::detail
