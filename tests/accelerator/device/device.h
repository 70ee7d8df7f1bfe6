// The test accelerator: two PrivateUse1 devices in host memory, which behave as CUDA does wherever slimgrad can tell.
// Loading the library registers them. These are their controls; Python has them in `torch.ops.testdev`.
#pragma once

#include <c10/core/Device.h>

#include <cstdint>

namespace testdev {

inline constexpr auto kType = c10::DeviceType::PrivateUse1;
inline constexpr c10::DeviceIndex kDevices = 2;

/// This thread's current one.
c10::Device device();

/// How much memory each device has. Returns what it had.
int64_t set_capacity(int64_t bytes);

/// Memory that a device reports as free and yet can't give, as when it is fragmented.
void set_unusable(int64_t bytes);

/// Memory that a device has cached in split blocks, reports as such, and can't give.
void set_split(int64_t bytes);

/// Whether the allocator answers when asked for statistics, as one that the user plugs in doesn't.
void set_statistics(bool kept);

/// Whether those have running totals beside the current bytes and the peak, as those of `cudaMallocAsync` haven't.
void set_running_totals(bool kept);

/// Whether each thread that tries out a convolution's algorithms picks another, with other rounding.
void set_tuning_differs(bool differs);

// Each counts since it was last called.

/// How often a stream used memory without waiting for the stream that wrote or allocated it.
int64_t take_races();
int64_t take_statistics_reads();
/// How often the host waited for a stream or an event.
int64_t take_host_waits();
/// Whether the default generator has been set in a way that makes cuDNN's RNN dropout take a new seed.
bool take_rnn_reseed();

}  // namespace testdev
