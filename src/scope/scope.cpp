#include <slimgrad/scope.h>

#include "scope/dispatcher.h"
#include "scope/entry.h"
#include "scope/state.h"
#include "tiles/deferred.h"

namespace slimgrad {

Scope::Scope(const ScopeOptions& options) : state_(std::make_shared<detail::ScopeState>(options)) {}

Scope::Guard Scope::enter() const {
  return Guard(std::make_unique<detail::ScopeEntry>(state_));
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

Scope::Guard::Guard(std::unique_ptr<detail::ScopeEntry> entry)
    : entry_(std::move(entry)), exceptions_at_entry_(std::uncaught_exceptions()) {}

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
  const auto entry = std::move(entry_);
  if (!entry) return;
  if (auto error = entry->leave()) throw std::move(*error);
}

void Scope::Guard::abandon() noexcept {
  if (const auto entry = std::move(entry_)) entry->abandon();
}

at::Tensor keep(const at::Tensor& tensor) {
  detail::tiles::make_whole(tensor);
  const auto step = detail::ScopeDispatcher::current_step();
  if (step != nullptr && tensor.defined() && detail::is_plain(tensor)) step->keep(tensor);
  return tensor;
}

Paused::Paused() : pauses_(detail::ScopeDispatcher::pauses_of_this_thread()) {
  ++*pauses_;
}

Paused::~Paused() {
  --*pauses_;
}

}  // namespace slimgrad
