// Whether a step can stay within its budget, decided when forward ends.
#pragma once

#include <slimgrad/scope.h>

#include <span>

#include "budget/memory_profile.h"
#include "budget/module_path.h"

namespace slimgrad::detail {

/// Each leaves its estimates in the tape's baselines.
///
/// False only if the step surely can't fit. Without `forward_counts`, a peak so far that is over the budget is
/// forgiven: it was a backward's. A scope that `has_trained` is taken to give the weights their gradients again.
/// With `may_run_kernels`, it may probe nodes and replay operators.
bool may_fit_budget(Tape& tape, MemoryProfile& memory, bool forward_counts, bool has_trained, bool may_run_kernels);

/// For a step that can't. `modules` has an entry for each operator.
BudgetError budget_error(Tape& tape, MemoryProfile& memory, std::span<const ModulePath> modules,
                         const ScopeOptions& options);

}  // namespace slimgrad::detail
