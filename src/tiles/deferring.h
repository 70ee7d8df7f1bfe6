// Where operators meet deferred tensors.
//
// A product, a selection or a broadcast whose result is too wide returns a deferred tensor. Operators that can compute
// any box of their result from boxes of their arguments extend its expression, by their `Tiles` rule. The first whose
// result is narrow runs the chain in tiles. Any other operator has its deferred arguments made whole.
#pragma once

#include "rules/op_rule.h"
#include "tiles/tiling.h"
#include "torch/intercept.h"

namespace slimgrad::detail::tiles {

/// The bytes of the result, if this call on ordinary tensors could begin a chain or run in slabs. Otherwise 0.
int64_t widened_bytes(const OpRule& rule, Arguments arguments);

/// For such a call. Replaces its arguments with its result and returns true, unless tiles aren't needed.
bool try_deferring(const OperatorCall& call, const OpRule& rule, const Room& room);

}  // namespace slimgrad::detail::tiles
