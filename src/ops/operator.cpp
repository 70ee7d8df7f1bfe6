#include "ops/operator.h"

#include <ATen/TensorSubclassLikeUtils.h>
#include <torch/csrc/autograd/VariableTypeUtils.h>
#include <torch/csrc/autograd/functions/utils.h>

#include <algorithm>
#include <mutex>

#include "kernels/geometry.h"
#include "ops/backends.h"

namespace slimgrad::detail {

bool is_ordinary(const at::Tensor& x) {
  if (!x.defined() || !is_kernel_type(x.scalar_type()) || x.layout() != at::kStrided) return false;
  if (x.is_nested() || x.is_neg() || x._is_zerotensor() || at::isTensorSubclassLike(x)) return false;
  // A transform or a tracer must see PyTorch's own operators, even on tensors that it hasn't wrapped.
  constexpr c10::DispatchKeySet kWatchers({c10::DispatchKey::FuncTorchDynamicLayerFrontMode,
                                           c10::DispatchKey::FuncTorchDynamicLayerBackMode, c10::DispatchKey::Tracer});
  if (c10::impl::tls_local_dispatch_key_set().included_.has_any(kWatchers)) return false;
  return !x._fw_grad(0).defined() && has_usual_kernels(x.device());
}

bool is_ordinary_and_trained(const at::Tensor& x) {
  return at::GradMode::is_enabled() && x.requires_grad() && is_ordinary(x) &&
         !c10::impl::tls_is_dispatch_key_excluded(c10::DispatchKey::AutogradFunctionality);
}

bool allows_fast_backward(const at::Tensor& grad) {
  return !at::GradMode::is_enabled() && is_ordinary(grad);
}

at::Tensor tensor_or_undefined(const c10::IValue& argument) {
  return argument.isTensor() ? argument.toTensor() : at::Tensor();
}

c10::OperatorHandle operator_named(const char* name) {
  return c10::Dispatcher::singleton().findSchemaOrThrow(name, "");
}

void BackwardNode::release_variables() {
  const std::lock_guard lock(mutex_);
  for (auto& variable : saved_) variable.reset_data();
  derived_.reset();
}

variable_list BackwardNode::apply(variable_list&& grads) {
  const std::lock_guard lock(mutex_);
  const bool any = std::any_of(grads.begin(), grads.end(), [](const at::Tensor& grad) { return grad.defined(); });
  return any ? backward(grads) : variable_list(num_outputs());
}

at::Tensor BackwardNode::standing_in_for(size_t input, at::Tensor tensor) const {
  if (!at::GradMode::is_enabled() || !next_edge(input).is_valid()) return tensor;
  return torch::autograd::make_variable(tensor, next_edge(input));
}

bool is_recorded(at::TensorList inputs) {
  TORCH_CHECK_NOT_IMPLEMENTED(!torch::autograd::isFwGradDefinedTensorList(inputs),
                              "slimgrad: the operators in torch.ops.slimgrad take no dual tensors. Call "
                              "slimgrad.nn.functional, which does.");
  return torch::autograd::compute_requires_grad(inputs);
}

void set_backward(const at::Tensor& result, const NodePtr<>& node) {
  if (node) torch::autograd::set_history(result, node);
}

void check_writable(const at::Tensor& self) {
  torch::autograd::check_inplace(self, self.requires_grad());
}

void set_backward_in_place(const at::Tensor& self, const NodePtr<>& node) {
  torch::autograd::increment_version(self);
  torch::autograd::rebase_history(self, node);
}

}  // namespace slimgrad::detail
