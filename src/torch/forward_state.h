// The surroundings in which user code ran, so that it can run in them again.
#pragma once

#include <ATen/PythonTorchFunctionTLS.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>

#include "torch/kernel_state.h"

namespace slimgrad::detail {

/// Whether a `torch.func` transform is at work on this thread.
bool is_transformed();

/// Whether a compiler is tracing this thread, whose operators then compute nothing.
bool is_traced();

/// Whether forward-mode differentiation is under way, so that any tensor may be dual.
bool has_dual_level();

/// Whether autocast, if it is the one that casts `tensor` now, keeps the result until its block ends.
bool autocast_caches_cast_of(const at::Tensor& tensor);

/// A KernelState, and what decides which kernels user code reaches: autocast on every device, the choice of attention
/// kernels, and Python's function modes, such as `with torch.device(...)`.
class ForwardState {
 public:
  explicit ForwardState(c10::DeviceType device) : kernels_(KernelState::current(device)) {}

  /// Puts the thread in a state, in grad mode and outside any `vmap`, and back again. Dispatch modes stay as they are.
  class Guard;

 private:
  struct Choices {
    Choices();
    void install() const;

    std::array<at::ScalarType, c10::COMPILE_TIME_MAX_DEVICE_TYPES> autocast_dtypes{};
    bool autocast_cache;
    std::array<bool, 4> attention_kernels{};
    at::impl::PythonTorchFunctionTLS function_modes;
  };

  KernelState kernels_;
  Choices choices_;
};

class ForwardState::Guard {
 public:
  explicit Guard(const ForwardState& state);
  ~Guard();
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;

 private:
  Choices choices_before_;
  c10::DispatchKeySet included_before_;
  KernelState::Guard kernels_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace slimgrad::detail
