// Stopping one of PyTorch's kernels from inside an allocation.
#pragma once

#include <exception>
#include <memory>

namespace slimgrad::detail {

/// The base of what we throw from an allocation.
///
/// ATen's `bmm` catches any error from oneDNN, quotes it in a warning, turns oneDNN off for the whole process and goes
/// on with another kernel, which rounds differently. So while one of these exists, a warning on its thread that quotes
/// it throws it again.
class AllocationError : public std::exception {
 public:
  AllocationError();

  [[nodiscard]] const char* what() const noexcept final;

 private:
  class Rethrower;
  std::shared_ptr<Rethrower> rethrower_;
};

}  // namespace slimgrad::detail
