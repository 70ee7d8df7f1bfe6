#pragma once

#include <c10/util/FunctionRef.h>

#include <cstdint>

namespace slimgrad::detail {

/// Runs `body(begin, end)` over `[0, count)` on PyTorch's threads, in pieces of at least `grain`. `body` must not
/// throw.
///
/// `at::parallel_for` is an inline template: silently serial without OpenMP flags, and with them tied to our compiler's
/// OpenMP runtime, which needn't be PyTorch's. This one runs inside LibTorch.
void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body);

}  // namespace slimgrad::detail
