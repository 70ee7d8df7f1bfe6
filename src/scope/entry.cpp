#include "scope/entry.h"

#include <cstdlib>

#include "scope/custom_function.h"

namespace slimgrad::detail {
namespace {

bool is_disabled() {
  const char* value = std::getenv("SLIMGRAD_DISABLE");
  return value != nullptr && *value != '\0' && std::string_view(value) != "0";
}

}  // namespace

ScopeEntry::ScopeEntry(std::shared_ptr<ScopeState> scope) : scope_(std::move(scope)) {
  if (is_disabled() || ScopesIgnored::is_on()) return;
  dispatcher_ = ScopeDispatcher::current();
  // A replay that runs the program's code is no part of any step.
  if (dispatcher_ && ScopeDispatcher::current_step()->is_locked_by_this_thread()) {
    dispatcher_ = nullptr;
  } else if (dispatcher_) {
    dispatcher_->add_inner_scope(scope_);
  } else {
    dispatcher_ = ScopeDispatcher::enter(scope_);
    follow_cpp_functions();
    outermost_.emplace(dispatcher_);
  }
}

ScopeEntry::~ScopeEntry() {
  if (dispatcher_ && !outermost_) dispatcher_->remove_inner_scope(scope_);
}

std::optional<BudgetError> ScopeEntry::leave() {
  if (!outermost_) return std::nullopt;
  auto error = dispatcher_->leave();
  if (error && scope_->paging() != nullptr) scope_->paging()->place().throw_if_failed();  // which is the real cause
  return error;
}

void ScopeEntry::abandon() {
  if (outermost_) dispatcher_->abandon();
}

}  // namespace slimgrad::detail
