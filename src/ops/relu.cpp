// ReLU that keeps one bit an element. See Note [Our operators].
#include <ATen/ops/relu.h>
#include <ATen/ops/threshold_backward.h>
#include <torch/library.h>

#include <optional>

#include "kernels/bits.h"
#include "ops/operations.h"
#include "ops/operator.h"

namespace slimgrad::detail {
namespace {

class ReluBackward final : public BackwardNode {
 public:
  std::string name() const override { return "SlimReluBackward"; }

  void save_signs(const at::Tensor& result, const at::Tensor& bits) {
    result_ = Geometry::dense(result);
    if (!result.is_non_overlapping_and_dense()) with_gaps_ = Geometry::of(result);
    save(bits);
  }

 private:
  variable_list backward(const variable_list& grads) override {
    const at::Tensor& grad = grads[0];
    const at::Tensor bits = saved(0);
    if (!with_gaps_ && allows_fast_backward(grad)) {
      if (at::Tensor result = relu_backward_cuda(grad, bits, result_); result.defined()) return {result};
      if (lines_up(grad, result_)) return {select_by_bits(grad, bits)};
    }
    at::Tensor signs = unpack_bits(bits, result_);
    if (with_gaps_) signs = with_gaps_->empty().copy_(signs);
    return {at::threshold_backward(grad, standing_in_for(0, signs), 0)};
  }

  Geometry result_;
  // Of a result that was written in place into a tensor with gaps. They decide some of the gradient's strides.
  std::optional<Geometry> with_gaps_;
};

at::Tensor relu_saving_signs(const at::Tensor& self, bool in_place, ReluBackward* node) {
  const auto [result, bits] = [&] {
    const KernelGuard guard;
    return relu_and_pack(self, in_place);
  }();
  if (node != nullptr) node->save_signs(result, bits);
  return result;
}

at::Tensor relu_autograd(const at::Tensor& self) {
  const auto node = make_backward<ReluBackward>({self});
  at::Tensor result = relu_saving_signs(self, /*in_place=*/false, node.get());
  set_backward(result, node);
  return result;
}

at::Tensor& relu_in_place_autograd(at::Tensor& self) {
  check_writable(self);
  const auto node = make_backward<ReluBackward>({self});
  relu_saving_signs(self, /*in_place=*/true, node.get());
  set_backward_in_place(self, node);
  return self;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(slimgrad, library) {
  define_operator(library, "relu(Tensor self) -> Tensor", at::relu, relu_autograd);
  define_operator(library, "relu_(Tensor(a!) self) -> Tensor(a!)", at::relu_, relu_in_place_autograd);
}

bool substitute_relu(torch::jit::Stack& stack, bool in_place) {
  if (!is_ordinary_and_trained(stack.back().toTensor())) return false;
  static const auto relu = operator_named("slimgrad::relu");
  static const auto relu_in_place = operator_named("slimgrad::relu_");
  (in_place ? relu_in_place : relu).callBoxed(stack);
  return true;
}

}  // namespace slimgrad::detail
