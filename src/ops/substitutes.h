// The ATen operators that a scope replaces with the memory-saving operations.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

namespace slimgrad::detail {

/// Replaces the arguments on top of `stack` with the results and returns true, or leaves them and returns false where
/// nothing would be saved. The work is done by `slimgrad::` operators, which a tape can record like any other.
using Substitute = bool (*)(torch::jit::Stack& stack);

/// Null for most operators.
Substitute substitute_for(const c10::OperatorHandle& op);

}  // namespace slimgrad::detail
