// Keeps MKL's vector functions (tanh, exp, sqrt and the like) from being inexact on their first call.
//
// The first of them to run detects the CPU, and stores the answer in one global in two steps. A thread that reads it in
// between picks a less accurate kernel, so a replay would differ from its forward. One call on one thread settles it
// for all of them. See https://github.com/pytorch/pytorch/issues/188792.
#include <cstdint>

// Null where PyTorch has no MKL. The count is wide enough for both of MKL's interfaces.
// NOLINTNEXTLINE(readability-identifier-naming): MKL's name
extern "C" [[gnu::weak]] void vsTanh(int64_t count, const float* in, float* out);

namespace slimgrad::detail {
namespace {

// On loading, so that a plain run beside a scope's is covered too. Going through ATen would also fix its thread count
// and SIMD level before the program has set them.
[[gnu::constructor]] void settle_mkl() {
  float value = 0;
  if (vsTanh != nullptr) vsTanh(1, &value, &value);
}

}  // namespace
}  // namespace slimgrad::detail
