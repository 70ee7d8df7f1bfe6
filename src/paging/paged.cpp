#include <slimgrad/paged.h>

#include "paging/births.h"

namespace slimgrad {

Paged::Paged(const std::string& place, const std::optional<std::string>& spill_folder)
    : births_(std::make_unique<detail::Births>(std::make_shared<detail::Place>(place, spill_folder))),
      exceptions_at_entry_(std::uncaught_exceptions()) {}

// NOLINTNEXTLINE(bugprone-unsafe-to-allow-exceptions): nothing can be thrown where a tensor is born
Paged::~Paged() noexcept(false) {
  if (std::uncaught_exceptions() <= exceptions_at_entry_) close();
}

void Paged::close() {
  if (const auto births = std::move(births_)) births->place().throw_if_failed();
}

}  // namespace slimgrad
