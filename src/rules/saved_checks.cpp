#include "rules/saved_checks.h"

#include "replay/checksum.h"
#include "torch/autograd_state.h"
#include "torch/graph.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

void check_version_before_backward(const at::Tensor& input, const at::Tensor& result) {
  before_node(*result.grad_fn(), [version = VersionCheck(input)] { version.enforce(); });
}

void check_contents_before_backward(const at::Tensor& input, const char* role, const at::Tensor& result) {
  check_version_before_backward(input, result);
  before_node(*result.grad_fn(), [input, role, checksum = Checksum(input)] {
    const auto enforce = [input, role, checksum, found = Checksum(input)] {
      TORCH_CHECK(found == checksum, "slimgrad: ", role, ", of sizes ", input.sizes(),
                  ", changed between forward and backward, through .data, NumPy or a pointer. Change it after "
                  "backward, or pass a clone.");
    };
    // Waiting for an accelerator now would leave it idle while the host queues backward's first kernels.
    input.is_cpu() ? enforce() : at_end_of_backward(enforce);
  });
}

}  // namespace slimgrad::detail
