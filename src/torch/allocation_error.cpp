#include "torch/allocation_error.h"

#include <c10/util/Exception.h>

namespace slimgrad::detail {
namespace {

constexpr const char* kMessage = "slimgrad: out of memory under the budget or the limit.";

}  // namespace

class AllocationError::Rethrower final : public c10::WarningHandler {
 public:
  Rethrower() { c10::WarningUtils::set_warning_handler(this); }

  // Unwinding past a call from Python has put back an older handler already.
  ~Rethrower() override {
    if (c10::WarningUtils::get_warning_handler() == this) c10::WarningUtils::set_warning_handler(outer_);
  }

  void process(const c10::Warning& warning) override {
    const std::exception_ptr caught = std::current_exception();
    if (caught && warning.msg().ends_with(kMessage)) std::rethrow_exception(caught);
    outer_->process(warning);
  }

 private:
  c10::WarningHandler* const outer_ = c10::WarningUtils::get_warning_handler();
};

AllocationError::AllocationError() : rethrower_(std::make_shared<Rethrower>()) {}

const char* AllocationError::what() const noexcept {
  return kMessage;
}

}  // namespace slimgrad::detail
