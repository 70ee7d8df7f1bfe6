// What a step that ran without tiles would need with them, for the advice in an error or a profile.
#pragma once

#include <optional>
#include <span>

#include "plan/goal.h"
#include "plan/trace.h"
#include "tape/call.h"

namespace slimgrad::detail {

/// What an operator would do with `exact=False`.
enum class TileRole : uint8_t { kNone, kBeginsChain, kContinuesChain, kRunsInSlabs };

TileRole tile_role_of(const Call& call, Arguments results);

/// About the least budget, if that is much less than `exact_bytes`. `trace` must have baselines for backward.
std::optional<int64_t> least_tiled_budget(plan::Trace trace, std::span<const TileRole> roles, int64_t exact_bytes);

}  // namespace slimgrad::detail
