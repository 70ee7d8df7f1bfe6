// The test accelerator: one PrivateUse1 device in host memory, which behaves as CUDA does wherever slimgrad can tell.
// Loading the library registers it. These are its controls; Python has them in `torch.ops.testdev`.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace testdev {

inline constexpr auto kType = c10::DeviceType::PrivateUse1;

inline c10::Device device() {
  return {kType, 0};
}

/// How much memory the device has. Returns what it had.
int64_t set_capacity(int64_t bytes);

/// Memory that the device reports as free and yet can't give, as when it is fragmented.
void set_unusable(int64_t bytes);

/// Whether the allocator answers when asked for statistics, as one that the user plugs in doesn't.
void set_statistics(bool kept);

/// How often, since the last call, a stream used memory without waiting for the stream that wrote or allocated it.
int64_t take_races();

}  // namespace testdev
