#include "slimgrad/skip_init.h"

#include <ATen/core/stack.h>
#include <c10/util/ScopeExit.h>

#include "rules/op_rule.h"
#include "torch/intercept.h"

namespace slimgrad {
namespace {

bool is_trainable_leaf(const at::TensorBase& tensor) {
  return tensor.requires_grad() && tensor.is_leaf();
}

bool fills_a_weight(const detail::OperatorCall& call) {
  const detail::OpRule& rule = detail::rule_of(call.op);
  if (!rule.fills || rule.copies) return false;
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
