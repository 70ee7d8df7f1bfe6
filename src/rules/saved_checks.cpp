#include "rules/saved_checks.h"

#include "replay/checksum.h"
#include "torch/graph.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

void check_version_before_backward(const at::Tensor& input, const at::Tensor& result) {
  before_node(*result.grad_fn(), [version = VersionCheck(input)] { version.enforce(); });
}

void check_contents_before_backward(const at::Tensor& input, const char* role, const at::Tensor& result) {
  check_version_before_backward(input, result);
  before_node(*result.grad_fn(), [input, role, checksum = Checksum(input)] {
    TORCH_CHECK(Checksum(input) == checksum, "slimgrad: ", role, ", of sizes ", input.sizes(),
                ", changed between forward and backward, through .data, NumPy or a pointer. Change it after backward, "
                "or pass a clone.");
  });
}

}  // namespace slimgrad::detail
