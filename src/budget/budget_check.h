// Whether a step can stay within its budget, decided when forward ends.
#pragma once

#include <slimgrad/scope.h>

#include <span>

#include "budget/memory_profile.h"
#include "budget/module_path.h"

namespace slimgrad::detail {

/// The error to throw, if any. `modules` has an entry for each operator. Without `forward_counts`, a peak so far that
/// is over the budget is forgiven: it was a backward's. It leaves its estimates in the tape's baselines.
std::optional<BudgetError> check_budget(Tape& tape, const MemoryProfile& memory, std::span<const ModulePath> modules,
                                        bool forward_counts, const ScopeOptions& options);

}  // namespace slimgrad::detail
