// Where an operator runs: on which device, and on which of its streams.
#pragma once

#include <ATen/core/ivalue.h>
#include <c10/core/Stream.h>

#include <optional>

namespace slimgrad::detail {

/// The accelerator that a factory or a cast is asked for, with its index.
std::optional<c10::Device> requested_accelerator(c10::ArrayRef<c10::IValue> arguments);

/// How many devices of a type there are: none if its backend isn't linked.
int device_count(c10::DeviceType type);
int count_accelerators();
bool is_linked(c10::DeviceType type);
c10::Device current_device(c10::DeviceType type);

/// The CPU has just one.
c10::Stream current_stream(c10::Device device);

/// A stream from the accelerator's pool, for work that runs beside the current stream's.
c10::Stream side_stream(c10::Device device);

/// Keeps the allocator from reusing the memory of `storage` until `stream` is done with it.
void record_use_on(const c10::Storage& storage, c10::Stream stream);

/// What is queued on `later` from now on waits for what has been queued on `earlier`.
void order_after(c10::Stream earlier, c10::Stream later);

/// Whether kernels are being recorded into a graph, and not run.
bool is_capturing(c10::Device device);

/// Keeps the allocator from reusing the memory of `arguments` until the current stream of `device` is done with it.
void record_current_stream(c10::ArrayRef<c10::IValue> arguments, c10::Device device);

/// What of an address a device's kernels may choose their path by, and so their rounding or their random numbers.
inline int64_t telling_alignment(c10::Device device) {
  return device.is_cpu() ? 64 : 256;
}

}  // namespace slimgrad::detail
