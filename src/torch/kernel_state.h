// The settings, of the thread and of the process, that decide which bits a kernel computes.
#pragma once

#include <ATen/Context.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>

namespace slimgrad::detail {

/// Whether operators on this thread reach their ordinary kernels in order to build a graph: grad mode is on, no
/// backward is running, and no transform, tracer, dispatch mode or saved-tensor hook is at work.
bool is_plain_forward();

class KernelState {
 public:
  static KernelState current(c10::DeviceType device);
  bool operator==(const KernelState&) const = default;

  /// Puts the thread in a state, out of sight of interceptors and dispatch modes, and back again.
  class Guard;

 private:
  struct Settings {
    int threads;
    bool flush_denormals;
    at::ScalarType default_dtype;
    at::ScalarType autocast_dtype;
    bool deterministic;
    std::array<bool, 8> flags;
    std::array<at::Float32Precision, 2> precisions;
    std::array<at::CuBLASReductionOption, 2> reductions;

    static Settings current(c10::DeviceType device);
    void replace(const Settings& old, c10::DeviceType device) const;
    bool operator==(const Settings&) const = default;
  };

  c10::DeviceType device_{};
  c10::DispatchKeySet included_;
  c10::DispatchKeySet excluded_;  // autocast is off where its key is excluded
  Settings settings_{};
};

class KernelState::Guard {
 public:
  explicit Guard(const KernelState& state);
  ~Guard();
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;

 private:
  const KernelState& state_;
  Settings before_;
  c10::AutogradState autograd_before_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

/// For the library's own operators on plain tensors: hides them from interceptors, modes, transforms and autocast.
class OwnOperatorsGuard {
 private:
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
};

}  // namespace slimgrad::detail
