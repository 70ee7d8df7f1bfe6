// Dropout that keeps one bit an element. See Note [Our operators].
//
// PyTorch's dropout multiplies by a tensor of noise. Ours is two operators, so that a tape can keep the bits and replay
// only the cheap one: `dropout_mask` draws, and `apply_mask` multiplies. On accelerators PyTorch draws other numbers,
// in a fused kernel: see fused_dropout.cpp.
#include <ATen/TensorOperators.h>
#include <ATen/ops/ones.h>
#include <torch/library.h>

#include "kernels/bits.h"
#include "kernels/draws.h"
#include "ops/operations.h"
#include "ops/operator.h"

namespace slimgrad::detail {
namespace {

at::Tensor dropout_mask(at::IntArrayRef size, at::IntArrayRef stride, double p, at::ScalarType dtype, at::Device device,
                        const std::optional<at::Generator>& generator) {
  const KernelGuard guard;
  return draw_bits({at::DimVector(size), at::DimVector(stride), at::device(device).dtype(dtype)}, 1 - p, generator);
}

// What PyTorch's noise holds for an element that stays, rounded as it is there.
double dropout_factor(double p, at::ScalarType dtype) {
  const KernelGuard guard;
  return at::ones({1}, at::dtype(dtype)).div_(1 - p).item<double>();
}

at::Tensor dropout_noise(const at::Tensor& mask, const Geometry& geometry, double p) {
  const KernelGuard guard;
  return unpack_bits(mask, geometry).div_(1 - p);
}

at::Tensor multiply_by_mask(const at::Tensor& self, const at::Tensor& mask, double p, bool in_place) {
  const KernelGuard guard;
  const Geometry noise = Geometry::dense(self);
  if (lines_up(self, noise)) return multiply_by_bits(self, mask, dropout_factor(p, noise.dtype()), in_place);
  return in_place ? self.mul_(dropout_noise(mask, noise, p)) : self.mul(dropout_noise(mask, noise, p));
}

at::Tensor apply_mask(const at::Tensor& self, const at::Tensor& mask, double p) {
  return multiply_by_mask(self, mask, p, /*in_place=*/false);
}

at::Tensor& apply_mask_in_place(at::Tensor& self, const at::Tensor& mask, double p) {
  multiply_by_mask(self, mask, p, /*in_place=*/true);
  return self;
}

class DropoutBackward final : public BackwardNode {
 public:
  DropoutBackward(const at::Tensor& self, double p) : noise_(Geometry::dense(self)), p_(p) {}
  std::string name() const override { return "SlimDropoutBackward"; }

 private:
  variable_list backward(const variable_list& grads) override {
    const at::Tensor& grad = grads[0];
    if (allows_fast_backward(grad) && lines_up(grad, noise_)) return {apply_mask(grad, saved(0), p_)};
    at::Tensor noise = dropout_noise(saved(0), noise_, p_);
    // The gradient of a sum has no layout of its own, so the product has the noise's and can take its place.
    const bool is_uniform = std::ranges::all_of(grad.strides(), [](int64_t stride) { return stride == 0; });
    const bool in_place =
        is_uniform && allows_fast_backward(grad) && grad.dtype() == noise.dtype() && noise.is_contiguous();
    return {in_place ? noise.mul_(grad) : grad * noise};
  }

  Geometry noise_;
  double p_;
};

at::Tensor apply_mask_autograd(const at::Tensor& self, const at::Tensor& mask, double p) {
  const auto node = make_backward<DropoutBackward>({self}, self, p);
  if (node) node->save(mask);
  at::Tensor result = apply_mask(self, mask, p);
  set_backward(result, node);
  return result;
}

at::Tensor& apply_mask_in_place_autograd(at::Tensor& self, const at::Tensor& mask, double p) {
  check_writable(self);
  const auto node = make_backward<DropoutBackward>({self}, self, p);
  if (node) node->save(mask);
  set_backward_in_place(apply_mask_in_place(self, mask, p), node);
  return self;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(slimgrad, library) {
  library.def(
      "dropout_mask(int[] size, int[] stride, float p, ScalarType dtype, Device device, Generator? generator) -> "
      "Tensor",
      {at::Tag::nondeterministic_seeded});
  library.impl("dropout_mask", c10::DispatchKey::CompositeExplicitAutograd, dropout_mask);
  define_operator(library, "apply_mask(Tensor self, Tensor mask, float p) -> Tensor", apply_mask, apply_mask_autograd);
  define_operator(library, "apply_mask_(Tensor(a!) self, Tensor mask, float p) -> Tensor(a!)", apply_mask_in_place,
                  apply_mask_in_place_autograd);
}

// For other probabilities PyTorch draws nothing and keeps next to nothing.
bool draws_a_mask(const at::Tensor& input, double p) {
  return p > 0 && p < 1 && is_ordinary_and_trained(input) && input.numel() > 0;
}

bool substitute_dropout(torch::jit::Stack& stack, bool in_place) {
  const auto arguments = torch::jit::last(stack, 3);
  const at::Tensor& input = arguments[0].toTensor();
  const double p = arguments[1].toDouble();
  const bool is_fused = !in_place && !input.is_cpu();
  if (!arguments[2].toBool() || is_fused || !draws_a_mask(input, p)) return false;

  static const auto draw = operator_named("slimgrad::dropout_mask");
  static const auto apply = operator_named("slimgrad::apply_mask");
  static const auto apply_in_place = operator_named("slimgrad::apply_mask_");
  const Geometry noise = Geometry::dense(input);
  const auto mask = call_operator(draw, at::IntArrayRef(noise.sizes), at::IntArrayRef(noise.strides), p, noise.dtype(),
                                  input.device(), std::nullopt);
  return replace_arguments(stack, 3, call_operator(in_place ? apply_in_place : apply, input, mask[0], p)[0]);
}

}  // namespace slimgrad::detail
