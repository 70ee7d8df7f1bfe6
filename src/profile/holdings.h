// What is there before a step begins: weights, optimiser state, and the process as a whole.
#pragma once

#include <slimgrad/profile.h>

namespace slimgrad::detail {

struct Holdings {
  std::vector<at::Tensor> weights;  ///< Buffers too.
  std::vector<at::Tensor> optimizer_state;
};

Holdings holdings_of(const ProfileOptions& options);

/// What those of `tensors` that are on `device` take. Shared memory counts once.
int64_t bytes_on(c10::Device device, c10::ArrayRef<at::Tensor> tensors);

/// `asked`, or where most of the weights are, or the current accelerator if it is in use, or the CPU.
c10::Device device_to_watch(std::optional<c10::Device> asked, c10::ArrayRef<at::Tensor> weights);

/// Resident memory on the CPU, and what is reserved on an accelerator.
struct Residence {
  int64_t now_bytes = 0;
  int64_t record_bytes = 0;  ///< The most so far.
};
Residence residence_on(c10::Device device);

}  // namespace slimgrad::detail
