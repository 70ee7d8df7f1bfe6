// Running a stretch of code in a lower or a higher precision.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <optional>
#include <utility>

#include "slimgrad/detail/map_tensors.h"

namespace slimgrad {

/// While it lives, this thread's operators on `device_type` run in mixed precision, as under Python's `torch.autocast`.
/// Guards nest, each restores what it found, and the outermost clears the cache of cast weights.
class [[nodiscard]] AutocastGuard {
 public:
  /// Without `dtype` or `cache_enabled`, the current setting stays: at first, bfloat16 on the CPU and half on CUDA.
  explicit AutocastGuard(at::DeviceType device_type, std::optional<at::ScalarType> dtype = std::nullopt,
                         bool enabled = true, std::optional<bool> cache_enabled = std::nullopt);
  ~AutocastGuard();
  AutocastGuard(const AutocastGuard&) = delete;
  AutocastGuard& operator=(const AutocastGuard&) = delete;

 private:
  struct State {
    at::ScalarType dtype;
    bool enabled;
    bool cache_enabled;
  };

  void switch_to(const State& state) const;

  at::DeviceType device_type_;
  State outer_{};
};

namespace detail {

/// The casts around one call of a promoted function.
class Promotion {
 public:
  explicit Promotion(at::ScalarType min_dtype);

  /// Casts a floating tensor to at least the minimum type, and notes the type that it had.
  at::Tensor raise(const at::Tensor& argument);

  /// Casts a floating tensor to the common type of those that were raised, if there were any.
  [[nodiscard]] at::Tensor restore(const at::Tensor& result) const;

 private:
  at::ScalarType min_dtype_;
  std::optional<at::ScalarType> common_dtype_;
};

template <typename Function>
class Promoted {
 public:
  Promoted(Function f, at::ScalarType min_dtype) : f_(std::move(f)), blank_(min_dtype) {}

  template <typename... Args>
  auto operator()(Args&&... args) const {
    Promotion promotion = blank_;
    const auto raise = [&](const at::Tensor& tensor) { return promotion.raise(tensor); };
    const auto restore = [&](const at::Tensor& tensor) { return promotion.restore(tensor); };
    const auto call = [&] { return std::invoke(f_, map_tensors(std::forward<Args>(args), raise)...); };
    if constexpr (HoldsTensors<decltype(call())>) {
      return map_tensors(call(), restore);
    } else {
      return call();
    }
  }

 private:
  mutable Function f_;  // as in std::function: a module holder can't be called when const
  Promotion blank_;
};

}  // namespace detail

/// Returns a function that raises its floating tensor arguments to at least `min_dtype`, calls `f`, and casts the
/// floating results back to the arguments' common type. Tensors may be nested in containers; all else passes unchanged.
template <typename Function>
auto promote_dtype(Function f, at::ScalarType min_dtype = at::kFloat) {
  return detail::Promoted<Function>(std::move(f), min_dtype);
}

}  // namespace slimgrad
