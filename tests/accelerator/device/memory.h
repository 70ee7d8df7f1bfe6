// The device's memory and pinned host memory. Both hold rubbish when new, and the device's does again once it is freed.
#pragma once

#include <c10/core/CachingDeviceAllocator.h>

#include <memory>

namespace testdev {

inline constexpr int kRubbish = 0xFF;  // a NaN in every floating-point type

/// Rounds and counts as CUDA's does. A block is free for its own stream at once, unless another was recorded on it.
c10::DeviceAllocator& device_allocator();

c10::Allocator& pinned_allocator();
bool is_pinned(const void* address);

/// Keeps the pages around `address` mapped, for a late copy. It doesn't keep them from being freed and spoilt.
std::shared_ptr<void> keep_mapped(const void* address);

/// The current stream is about to use the device's memory at `address`. Returns false, and counts a race, if it hasn't
/// waited for the last write.
bool note_access(const void* address, bool writes);

}  // namespace testdev
