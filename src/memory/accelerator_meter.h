// Counting and bounding an accelerator's bytes without replacing its allocator.
//
// Note [Room before each operator]
// The allocator won't call us before it allocates, but the dispatcher does before each operator: on every thread, in
// backward and outside the scope too, and for those that other operators call. There we read the allocator's
// statistics, and ask for room for what the same call took last time, or else for a guess.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include "memory/meter.h"

namespace slimgrad::detail {

/// Left free on an accelerator, since evicting a tensor takes its checksum first, and that allocates.
inline constexpr int64_t kEvictionBytes = int64_t{32} * 1024;

/// Throws a clear error for a device whose allocator keeps no statistics.
c10::DeviceAllocator& counting_allocator(c10::Device device);

/// Bytes on an accelerator that paging can give back before any operator. Limits and meters count them as free.
class DeviceReclaimer {
 public:
  virtual ~DeviceReclaimer() = default;
  virtual int64_t reclaimable_bytes() = 0;
};
/// `reclaimer` lives as long as the process.
void leave_out_of_meters(c10::Device device, DeviceReclaimer& reclaimer);
int64_t reclaimable_bytes_on(c10::Device device);

/// Has the listeners of the device's meters make room, as they do before an operator that allocates `bytes`.
void ask_meters_for_room(c10::Device device, int64_t bytes);

/// On such a device, it counts nothing and throws that error from `call_above`.
std::unique_ptr<Meter> start_accelerator_meter(c10::Device device);

}  // namespace slimgrad::detail
