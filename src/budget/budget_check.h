// Whether a step can stay within its budget, decided when forward ends.
#pragma once

#include <slimgrad/scope.h>

#include <span>

#include "budget/memory_profile.h"
#include "scope/module_path.h"

namespace slimgrad::detail {

class ScopeState;

/// The error to throw, if any. Without `forward_counts`, a peak so far that is over the budget is forgiven: it was a
/// backward's. It leaves estimates in the tape's baselines.
std::optional<BudgetError> check_budget(Tape& tape, const MemoryProfile& baselines, std::span<const ModulePath> places,
                                        bool forward_counts, const ScopeState& scope);

}  // namespace slimgrad::detail
