// What slimgrad's own bookkeeping costs on this machine. On small tensors, that is more than the kernels cost.
#pragma once

namespace slimgrad::detail {

struct Overheads {
  double seconds_per_sample = 0;    ///< What a Sampler adds to the step that it measures.
  double seconds_per_operator = 0;  ///< Recording one in a scope, and handing what it saved to backward.
  double seconds_per_hashed_byte = 0;
};

/// The first call times a tiny network for a few dozen milliseconds. No step may be observed meanwhile.
const Overheads& measured_overheads();

}  // namespace slimgrad::detail
