// Which devices have CUDA kernels.
#pragma once

#include "kernels/cuda/checked_kernels.h"

namespace slimgrad::detail::cuda {

/// The kernels that serve `dtype` on `device`. Null on other devices, in a build without them, and once they have
/// stepped aside.
CheckedKernels* kernels_for(c10::Device device, at::ScalarType dtype);

/// For tests: while it lives, `kernels` are those of their device, whatever its type.
class StandInKernels {
 public:
  explicit StandInKernels(CheckedKernels& kernels);
  ~StandInKernels();
  StandInKernels(const StandInKernels&) = delete;
  StandInKernels& operator=(const StandInKernels&) = delete;
};

}  // namespace slimgrad::detail::cuda
