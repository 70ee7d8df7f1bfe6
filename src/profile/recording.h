// A step under a scope of our own, for the trace that predictions are made from.
#pragma once

#include <slimgrad/scope.h>

#include "scope/step_log.h"

namespace slimgrad::detail {

/// While it lives, this thread runs at the least budget, which takes the least risk, and enters no other scope.
class Recording {
 public:
  Recording() = default;
  ~Recording() noexcept { guard_.abandon(); }
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

 private:
  Scope scope_{{.budget_bytes = kMinBudget}};
  Scope::Guard guard_ = scope_.enter();
  ScopesIgnored others_ignored_;
};

}  // namespace slimgrad::detail
