// Whether a step can stay within its budget, decided when forward ends.
#pragma once

#include <slimgrad/scope.h>

#include <span>

#include "scope/baselines.h"
#include "scope/label.h"

namespace slimgrad::detail {

class ScopeState;

/// The error to throw, if any. Without `forward_counts`, a peak so far that is over the budget is forgiven: it was a
/// backward's. It leaves estimates in the tape's baselines.
std::optional<BudgetError> judge_budget(Tape& tape, const Baselines& baselines, std::span<const Place> places,
                                        bool forward_counts, const ScopeState& scope);

}  // namespace slimgrad::detail
