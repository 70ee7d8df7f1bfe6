// One stay of a thread in a scope.
#pragma once

#include "scope/dispatcher.h"

namespace slimgrad::detail {

/// Owned by a Scope::Guard. Any one thread may end it.
class ScopeEntry {
 public:
  explicit ScopeEntry(std::shared_ptr<ScopeState> scope);
  ~ScopeEntry();
  ScopeEntry(const ScopeEntry&) = delete;
  ScopeEntry& operator=(const ScopeEntry&) = delete;

  /// Returns the error to throw, if any. Only the outermost entry has one.
  std::optional<BudgetError> leave();
  void abandon();

 private:
  std::shared_ptr<ScopeState> scope_;
  std::shared_ptr<ScopeDispatcher> dispatcher_;  // null while scopes are turned off
  std::optional<InterceptGuard> outermost_;
  BirthsSuspended no_births_;
};

}  // namespace slimgrad::detail
