#include "torch/parallel.h"

#include <c10/util/Exception.h>
#include <torch/csrc/stable/c/shim.h>

namespace slimgrad::detail {

void parallel_for(int64_t count, int64_t grain, c10::function_ref<void(int64_t, int64_t)> body) {
  const auto call = [](int64_t begin, int64_t end, void* context) {
    (*static_cast<decltype(body)*>(context))(begin, end);
  };
  TORCH_CHECK(torch_parallel_for(0, count, grain, call, &body) == AOTI_TORCH_SUCCESS, "slimgrad: a kernel failed");
}

}  // namespace slimgrad::detail
