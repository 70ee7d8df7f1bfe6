// Live and peak tensor bytes on one device.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <memory>

namespace slimgrad::detail {

class PressureListener {
 public:
  virtual ~PressureListener() = default;

  /// Called on any thread before `bytes` are taken: from inside the allocation, or before the operator that makes it.
  virtual void on_pressure(int64_t bytes) = 0;
};

/// Counts from its creation until it is destroyed. One thread at a time may call it.
///
/// On the CPU it sees the work of the thread that started it: see Note [Who pays]. Freeing what was live before it
/// began earns no credit. On an accelerator it sees the whole process, frees included: see
/// Note [Room before each operator].
class Meter {
 public:
  /// What becomes of the CPU tensors of threads that work for no meter, such as a data loader's.
  enum class OtherThreads { kCounted, kIgnored };

  static std::unique_ptr<Meter> start(c10::Device device, OtherThreads other_threads = OtherThreads::kCounted);
  virtual ~Meter() = default;

  [[nodiscard]] virtual int64_t live_bytes() = 0;

  /// The most that was live since the last call.
  virtual int64_t take_peak_bytes() = 0;

  /// Asks to be called before any allocation that would take the live bytes above `threshold_bytes`.
  virtual void call_above(int64_t threshold_bytes, std::weak_ptr<PressureListener> listener) = 0;

  /// While it doesn't observe, an accelerator's meter costs operators nothing. Unless another one observes, it then
  /// calls no listener, and knows only what it reads when it is asked. The CPU's always observes.
  virtual void set_observing(bool /*observes*/) {}
};

}  // namespace slimgrad::detail
