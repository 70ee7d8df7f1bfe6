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

/// On such a device, it counts nothing and throws that error from `call_above`.
std::unique_ptr<Meter> start_accelerator_meter(c10::Device device);

}  // namespace slimgrad::detail
