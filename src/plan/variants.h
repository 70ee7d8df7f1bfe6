// Choosing among the variants of operators. A choice is a list of indices into `Trace::variants`, as in a Plan.
#pragma once

#include <span>
#include <vector>

#include "plan/trace.h"

namespace slimgrad::detail::plan {

/// For each operator that needs more than `most_bytes` at once, picks its fastest variant that doesn't, or else its
/// smallest. An operator needs its baselines and, in backward, the values that it saved.
std::vector<size_t> choose_variants(const Trace& trace, int64_t most_bytes);

/// The trace of a step that runs the `chosen` variants. It has no variants of its own.
Trace with_variants(const Trace& trace, std::span<const size_t> chosen);

double extra_seconds(const Trace& trace, std::span<const size_t> chosen);

}  // namespace slimgrad::detail::plan
