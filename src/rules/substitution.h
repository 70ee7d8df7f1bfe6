// The memory-saving operations outside a scope.
#pragma once

#include "torch/intercept.h"

namespace slimgrad::detail {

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
