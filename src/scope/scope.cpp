#include <slimgrad/scope.h>

#include "scope/dispatcher.h"
#include "scope/state.h"

namespace slimgrad {

Scope::Scope(const ScopeOptions& options) : state_(std::make_shared<detail::ScopeState>(options)) {}

Scope::Guard Scope::enter() const {
  return Guard(std::make_unique<detail::ScopeDispatcher>(state_));
}

ScopeStats Scope::stats(bool worst) const {
  return worst ? state_->worst_stats() : state_->last_report()->stats;
}

std::string Scope::explain() const {
  return state_->last_report()->explain();
}

const ScopeOptions& Scope::options() const {
  return state_->options();
}

Scope::Guard::Guard(std::unique_ptr<detail::ScopeDispatcher> session)
    : session_(std::move(session)), exceptions_at_entry_(std::uncaught_exceptions()) {}

Scope::Guard::Guard(Guard&&) noexcept = default;

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): leaving the block is where forward ends
Scope::Guard::~Guard() noexcept(false) {
  if (std::uncaught_exceptions() > exceptions_at_entry_) {
    abandon();
  } else {
    leave();
  }
}

void Scope::Guard::leave() {
  const auto session = std::move(session_);
  if (!session) return;
  if (auto refusal = session->leave()) throw std::move(*refusal);
}

void Scope::Guard::abandon() noexcept {
  if (const auto session = std::move(session_)) session->abandon();
}

at::Tensor keep(const at::Tensor& tensor) {
  detail::Step* const step = detail::ScopeDispatcher::current_step();
  if (step != nullptr && tensor.defined() && detail::is_plain(tensor)) step->keep(tensor);
  return tensor;
}

Paused::Paused() {
  detail::ScopeDispatcher::pause(true);
}

Paused::~Paused() {
  detail::ScopeDispatcher::pause(false);
}

}  // namespace slimgrad
