// Which devices our operators and the rules of what a backward reads (`OpFacts::need`) may be used on.
#pragma once

#include <c10/core/Device.h>

namespace slimgrad::detail {

/// Whether the device's kernels are built as the CPU's and CUDA's are: pooling goes through flat indices, and a
/// backward doesn't read what its formula doesn't need. Any other accelerator is tried out on first use.
bool has_usual_kernels(c10::Device device);

/// Whether autocast is on, and casts to float32 between a loss's softmax and its end, as CUDA's does.
bool autocast_casts_inside_losses(c10::DeviceType device);

}  // namespace slimgrad::detail
