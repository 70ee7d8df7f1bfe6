// The settings, of the thread and of the process, that decide which bits a kernel computes.
#pragma once

#include <ATen/Context.h>
#include <c10/core/AutogradState.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <array>
#include <optional>

namespace slimgrad::detail {

class KernelState {
 public:
  static KernelState current(c10::DeviceType device);
  bool operator==(const KernelState&) const = default;

  /// Whether the settings that all threads share (the default dtype, and the flags of oneDNN, cuDNN and TF32) are the
  /// same in both.
  [[nodiscard]] bool has_process_settings_of(const KernelState& other) const { return process_ == other.process_; }
  [[nodiscard]] bool has_current_process_settings() const { return process_ == ProcessSettings::current(device_); }

  /// Puts the thread in a state, out of sight of interceptors and dispatch modes, and back again.
  class Guard;

 private:
  struct ThreadSettings {
    int threads;
    bool flush_denormals;
    at::ScalarType autocast_dtype;

    static ThreadSettings current(c10::DeviceType device);
    void replace(const ThreadSettings& old, c10::DeviceType device) const;
    bool operator==(const ThreadSettings&) const = default;
  };

  struct ProcessSettings {
    at::ScalarType default_dtype;
    bool deterministic;
    int depthwise_kernel;  // which of cuDNN's and PyTorch's own, from PyTorch 2.13 on
    std::array<bool, 8> flags;
    std::array<at::Float32Precision, 2> precisions;  // of products and of convolutions, as they take effect
    std::array<at::CuBLASReductionOption, 2> reductions;

    static ProcessSettings current(c10::DeviceType device);
    void replace(const ProcessSettings& old) const;  // all but the precisions
    bool operator==(const ProcessSettings&) const = default;
  };

  c10::DeviceType device_{};
  c10::DispatchKeySet included_;
  c10::DispatchKeySet excluded_;  // autocast is off where its key is excluded
  bool grad_mode_ = false;        // some kernels compute more, or otherwise, in grad mode
  ThreadSettings thread_{};
  ProcessSettings process_{};
};

class KernelState::Guard {
 public:
  /// Without `sets_process`, the settings that other threads would see stay as they are.
  explicit Guard(const KernelState& state, bool sets_process = true);
  ~Guard();
  Guard(const Guard&) = delete;
  Guard& operator=(const Guard&) = delete;

 private:
  /// As the program set them, from the most general to the most specific. Each may defer to the one before.
  using StatedPrecisions = std::array<at::Float32Precision, 4>;

  const KernelState& state_;
  ThreadSettings thread_before_;
  std::optional<ProcessSettings> process_before_;
  std::optional<StatedPrecisions> precisions_before_;
  c10::AutogradState autograd_before_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

/// For the library's own operators on plain tensors: hides them from interceptors, modes, transforms and autocast.
class OwnOperatorsGuard {
 private:
  c10::impl::ForceDispatchKeyGuard keys_{c10::default_included_set, c10::default_excluded_set};
};

}  // namespace slimgrad::detail
