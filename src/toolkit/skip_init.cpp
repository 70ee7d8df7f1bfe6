#include "slimgrad/skip_init.h"

#include <ATen/core/stack.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <array>
#include <string_view>

#include "torch/intercept.h"

namespace slimgrad {
namespace {

bool is_fill_operator(const c10::OperatorHandle& op) {
  static constexpr auto kFills = std::to_array<std::string_view>(
      {"aten::bernoulli_", "aten::cauchy_", "aten::exponential_", "aten::fill_", "aten::geometric_",
       "aten::log_normal_", "aten::normal_", "aten::random_", "aten::uniform_", "aten::zero_"});
  return std::find(kFills.begin(), kFills.end(), op.schema().name()) != kFills.end();
}

bool is_trainable_leaf(const at::TensorBase& tensor) {
  return tensor.requires_grad() && tensor.is_leaf();
}

bool fills_a_weight(const detail::OperatorCall& call) {
  if (!is_fill_operator(call.op)) return false;
  const at::Tensor& target = call.arguments().front().toTensor();
  return (target.is_view() && is_trainable_leaf(target._base())) || is_trainable_leaf(target);
}

}  // namespace

class SkipInit::FillSkipper final : public detail::Interceptor {
 public:
  void intercept(const detail::OperatorCall& call) override {
    if (inside_operator_) {
      // A kernel that clears its output before adding to it isn't initialising a weight.
      call.proceed();
    } else if (fills_a_weight(call)) {
      torch::jit::drop(call.stack, call.arguments().size() - 1);  // the first argument is the result
    } else {
      inside_operator_ = true;
      const auto leave = c10::make_scope_exit([this] { inside_operator_ = false; });
      call.proceed();
    }
  }

 private:
  bool inside_operator_ = false;
  detail::InterceptGuard guard_{*this};
};

SkipInit::SkipInit() : skipper_(std::make_unique<FillSkipper>()) {}

SkipInit::~SkipInit() = default;

}  // namespace slimgrad
