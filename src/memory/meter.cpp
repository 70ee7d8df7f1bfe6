#include "memory/meter.h"

#include "memory/accelerator_meter.h"
#include "memory/cpu_allocator.h"

namespace slimgrad::detail {

std::unique_ptr<Meter> Meter::start(c10::Device device, OtherThreads other_threads) {
  return device.is_cpu() ? start_cpu_meter(other_threads) : start_accelerator_meter(device);
}

}  // namespace slimgrad::detail
