// All that is asked of the CUDA runtime. It is defined only in builds with SLIMGRAD_WITH_CUDA.
#pragma once

#include "kernels/cuda/job.h"

namespace slimgrad::detail::cuda {

/// Queues a job of at least one element on a `cudaStream_t` of `device`, which it makes current. Returns null, or
/// CUDA's words for what went wrong.
const char* launch(const Job& job, int device, void* stream);

/// Whether the stream's work goes into a CUDA graph, so that nobody may wait for it.
bool is_capturing(void* stream);

}  // namespace slimgrad::detail::cuda
