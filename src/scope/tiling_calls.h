// What a scope does for tiles: it offers them the calls that widen, and records each chain as one operator.
#pragma once

#include "scope/step.h"
#include "torch/intercept.h"

namespace slimgrad::detail {

/// Whether the thread's next operator may begin a chain of deferred tensors.
bool may_begin_tiles(const Step& step);

/// Returns true if it has replaced the call's arguments with its result. `bytes` is from `tiles::widened_bytes`.
bool try_tiles(Step& step, const OperatorCall& call, const OpRule& rule, int64_t bytes);

}  // namespace slimgrad::detail
