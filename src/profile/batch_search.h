// The largest batch that fits, from trials that double in size for as long as that is safe and of use.
#pragma once

#include <slimgrad/profile.h>

namespace slimgrad::detail {

using MakeStep = std::function<std::function<void()>(int64_t)>;

/// Whether an error on a single sample is a reason not to try two.
using IsFatal = bool (*)(const std::exception&);
bool is_out_of_memory(const std::exception& error);

/// As `largest_batch`. `leaves` keep their gradients even if the step clears them before it reads the leaves.
LargestBatch search_batch(const MakeStep& make_step, int64_t limit_bytes, std::optional<c10::Device> device,
                          c10::ArrayRef<at::Tensor> leaves, IsFatal is_fatal);

}  // namespace slimgrad::detail
