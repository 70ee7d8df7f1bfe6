// What slimgrad's own bookkeeping costs on this machine. On small tensors, that is more than the kernels cost.
#pragma once

namespace slimgrad::detail {

struct Overheads {
  double seconds_per_sample = 0;    ///< What a Sampler adds to the step that it measures.
  double seconds_per_operator = 0;  ///< Recording one in a scope, and handing what it saved to backward.
  double seconds_per_hashed_byte = 0;
};

/// Times a tiny network for a few dozen milliseconds, during which no step may be observed. The speed of a shared
/// machine drifts, so call it right after the step that the result is for.
Overheads measure_overheads();

}  // namespace slimgrad::detail
