#include "memory/meter.h"

#include <ATen/DeviceAccelerator.h>

#include <algorithm>

#include "memory/cpu_allocator.h"

namespace slimgrad::detail {
namespace {

class AcceleratorMeter final : public Meter {
 public:
  explicit AcceleratorMeter(c10::Device device) : device_(device), at_start_(allocated()), seen_(at_start_) {}

  int64_t live_bytes() override {
    const auto now = allocated();
    // The allocator's own peak is the user's to reset, so it only tells us something when it rises.
    peak_ = std::max({peak_, now.current, now.peak > seen_.peak ? now.peak : 0});
    seen_ = now;
    return now.current - at_start_.current;
  }

  int64_t take_peak_bytes() override {
    live_bytes();
    return std::exchange(peak_, seen_.current) - at_start_.current;
  }

  bool call_above(int64_t /*threshold_bytes*/, std::weak_ptr<PressureListener> /*listener*/) override { return false; }

 private:
  [[nodiscard]] c10::CachingAllocator::Stat allocated() const {
    return at::getDeviceAllocator(device_.type())->getDeviceStats(device_.index()).allocated_bytes[0];
  }

  c10::Device device_;
  c10::CachingAllocator::Stat at_start_;
  c10::CachingAllocator::Stat seen_;
  int64_t peak_ = 0;
};

}  // namespace

std::unique_ptr<Meter> Meter::start(c10::Device device) {
  if (device.is_cpu()) return start_cpu_meter();
  return std::make_unique<AcceleratorMeter>(device);
}

}  // namespace slimgrad::detail
