// An accelerator's fused dropout, with a mask of one bit an element. See Note [Our operators].
//
// PyTorch's kernel takes no generator, so it can never run again. To a tape it is therefore two operators:
// `fused_dropout_mask` runs the kernel and packs its mask, and `apply_fused_mask` multiplies by that. In forward the
// second only hands on the result that the kernel has made. A replay computes it, provided that the first call with
// that type and probability has shown the two to agree.
#include <ATen/TensorOperators.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/native_dropout.h>
#include <ATen/ops/native_dropout_backward.h>
#include <c10/util/ScopeExit.h>
#include <torch/library.h>

#include <map>
#include <mutex>

#include "kernels/bits.h"
#include "ops/operations.h"
#include "ops/operator.h"
#include "torch/placement.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kMostComparedElements = 16384;
constexpr int64_t kLeastTellingElements = 256;
constexpr size_t kMostVerdicts = 1024;

struct DrawnDropout {
  at::Tensor bits;
  at::Tensor result;
};
thread_local DrawnDropout* drawn_dropout = nullptr;

/// Whether `multiply_as_fused` gives the bits of a device's kernel.
class DropoutVerdicts {
 public:
  static DropoutVerdicts& instance() {
    static auto* const verdicts = new DropoutVerdicts;  // never destroyed: threads may outlive static objects
    return *verdicts;
  }

  std::optional<bool> find(const at::Tensor& self, double p) {
    const std::scoped_lock lock(mutex_);
    const auto found = verdicts_.find({self.device().type(), self.scalar_type(), p});
    return found == verdicts_.end() ? std::nullopt : std::optional(found->second);
  }

  void add(const at::Tensor& self, double p, bool agrees) {
    const std::scoped_lock lock(mutex_);
    if (verdicts_.size() >= kMostVerdicts) verdicts_.clear();
    verdicts_[{self.device().type(), self.scalar_type(), p}] = agrees;
  }

 private:
  std::mutex mutex_;
  std::map<std::tuple<c10::DeviceType, at::ScalarType, double>, bool> verdicts_;
};

Geometry mask_geometry(const at::Tensor& self, at::IntArrayRef strides) {
  return {at::DimVector(self.sizes()), at::DimVector(strides), self.options().dtype(at::kBool)};
}

at::Tensor scale_by_bits(const at::Tensor& x, const at::Tensor& bits, const Geometry& mask, double scale) {
  at::Tensor result = dropout_backward_cuda(x, bits, mask, scale);
  return result.defined() ? result : at::native_dropout_backward(x, unpack_bits(bits, mask), scale);
}

// CUDA's forward rounds the probability to keep to float before it divides, which its backward doesn't.
at::Tensor multiply_as_fused(const at::Tensor& self, const at::Tensor& bits, const Geometry& mask, double p) {
  const double keep = self.scalar_type() == at::kDouble ? 1 - p : static_cast<float>(1 - p);
  const at::Tensor result = scale_by_bits(self, bits, mask, 1 / keep);
  return result.strides() == at::IntArrayRef(mask.strides) ? result : at::empty_like(self).copy_(result);
}

void compare_with_kernel(const at::Tensor& self, const DrawnDropout& drawn, double p) {
  const int64_t count = std::min(self.numel(), kMostComparedElements) / 8 * 8;
  if (count < 2 * kLeastTellingElements || self.is_cpu() || DropoutVerdicts::instance().find(self, p)) return;
  if (!self.is_non_overlapping_and_dense() || self.strides() != drawn.result.strides()) return;
  if (is_capturing(self.device())) return;
  const at::Tensor x = self.as_strided({count}, {1});
  const at::Tensor expected = drawn.result.as_strided({count}, {1}).cpu();
  if (expected.count_nonzero().item<int64_t>() < kLeastTellingElements || expected.isnan().any().item<bool>()) return;
  const at::Tensor found = multiply_as_fused(x, drawn.bits.narrow(0, 0, count / 8), mask_geometry(x, {1}), p).cpu();
  DropoutVerdicts::instance().add(self, p, found.view(at::kByte).equal(expected.view(at::kByte)));
}

std::tuple<at::Tensor, at::Tensor> fused_dropout_mask(const at::Tensor& self, double p) {
  const KernelGuard guard;
  const auto [result, mask] = at::native_dropout(self, p, /*train=*/true);
  const DrawnDropout drawn{pack_positive(mask), result};
  compare_with_kernel(self, drawn, p);
  if (drawn_dropout != nullptr) *drawn_dropout = drawn;
  return {drawn.bits, mask};
}

at::Tensor apply_fused_mask(const at::Tensor& self, const at::Tensor& bits, at::IntArrayRef mask_strides, double p) {
  if (drawn_dropout != nullptr && drawn_dropout->bits.is_same(bits)) return drawn_dropout->result;
  const KernelGuard guard;
  return multiply_as_fused(self, bits, mask_geometry(self, mask_strides), p);
}

class FusedDropoutBackward final : public BackwardNode {
 public:
  FusedDropoutBackward(Geometry mask, double p) : mask_(std::move(mask)), scale_(1 / (1 - p)) {}
  std::string name() const override { return "SlimNativeDropoutBackward"; }

 private:
  variable_list backward(const variable_list& grads) override {
    const at::Tensor& grad = grads[0];
    if (allows_fast_backward(grad)) return {scale_by_bits(grad, saved(0), mask_, scale_)};
    const at::Tensor mask = unpack_bits(saved(0), mask_);
    if (at::GradMode::is_enabled()) return {grad * (mask.type_as(grad) * scale_)};
    return {at::native_dropout_backward(grad, mask, scale_)};
  }

  Geometry mask_;
  double scale_;
};

at::Tensor apply_fused_mask_autograd(const at::Tensor& self, const at::Tensor& bits, at::IntArrayRef mask_strides,
                                     double p) {
  const auto node = make_backward<FusedDropoutBackward>({self}, mask_geometry(self, mask_strides), p);
  if (node) node->save(bits);
  at::Tensor result = apply_fused_mask(self, bits, mask_strides, p);
  set_backward(result, node);
  return result;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(slimgrad, library) {
  define_operator(library, "fused_dropout_mask(Tensor self, float p) -> (Tensor bits, Tensor mask)", fused_dropout_mask,
                  fused_dropout_mask, {at::Tag::nondeterministic_seeded});
  define_operator(library, "apply_fused_mask(Tensor self, Tensor bits, int[] mask_strides, float p) -> Tensor",
                  apply_fused_mask, apply_fused_mask_autograd);
}

bool can_recompute_fused_dropout(const at::Tensor& self, at::IntArrayRef mask_strides, double p) {
  return DropoutVerdicts::instance().find(self, p).value_or(false) &&
         at::IntArrayRef(Geometry::dense(self).strides) == mask_strides;
}

bool substitute_native_dropout(torch::jit::Stack& stack) {
  const auto arguments = torch::jit::last(stack, 3);
  const at::Tensor& input = arguments[0].toTensor();
  const double p = arguments[1].toDouble();
  if (!arguments[2].isBool() || !arguments[2].toBool() || !draws_a_mask(input, p)) return false;

  static const auto draw = operator_named("slimgrad::fused_dropout_mask");
  static const auto apply = operator_named("slimgrad::apply_fused_mask");
  DrawnDropout drawn;
  const auto restore = c10::make_scope_exit([outer = std::exchange(drawn_dropout, &drawn)] { drawn_dropout = outer; });
  const auto masks = call_operator(draw, input, p);
  return replace_arguments(stack, 3, call_operator(apply, input, masks[0], masks[1].toTensor().strides(), p)[0],
                           masks[1]);
}

}  // namespace slimgrad::detail
