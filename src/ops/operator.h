// What the `slimgrad::` operators share.
//
// Note [Our operators]
// Each is a pure function of its arguments, so that a tape can replay it. Its Autograd kernel saves through
// SavedVariable, so that saved-tensor hooks see all that it keeps. Its backward has two forms with the same bits: a
// fast one on raw memory, and one that rebuilds what PyTorch would have saved and runs PyTorch's formula. The second
// serves second derivatives, dual and batched gradients, other devices and unusual layouts.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/autograd/saved_variable.h>
#include <torch/library.h>

#include <string>
#include <vector>

#include "torch/intercept.h"
#include "torch/node.h"

namespace slimgrad::detail {

using torch::autograd::variable_list;

/// A strided floating-point tensor with memory of its own and no tangent, which no subclass, mode or transform
/// watches.
bool is_ordinary(const at::Tensor& x);

/// Whether an `is_ordinary` tensor is about to be recorded by autograd.
bool is_ordinary_and_trained(const at::Tensor& x);

/// Whether backward may read `grad` as raw memory and return a result that autograd knows nothing about.
bool allows_fast_backward(const at::Tensor& grad);

/// The tensor in an optional argument, or an undefined one.
at::Tensor tensor_or_undefined(const c10::IValue& argument);

/// Registers an operator with its kernel for every device, and the one that autograd runs in its place.
template <typename Kernel>
void define_operator(torch::Library& library, const std::string& schema, Kernel* kernel, Kernel* autograd_kernel,
                     const std::vector<at::Tag>& tags = {}) {
  const std::string name = schema.substr(0, schema.find('('));
  library.def(schema.c_str(), tags);
  library.impl(name.c_str(), c10::DispatchKey::CompositeExplicitAutograd, kernel);
  library.impl(name.c_str(), c10::DispatchKey::Autograd, autograd_kernel);
}

c10::OperatorHandle operator_named(const char* name);

/// Calls `op` through the dispatcher, where interceptors see it, and returns its results.
template <typename... Arguments>
torch::jit::Stack call_operator(const c10::OperatorHandle& op, const Arguments&... arguments) {
  torch::jit::Stack stack{c10::IValue(arguments)...};
  op.callBoxed(stack);
  return stack;
}

/// How a substitute ends. Always true.
template <typename... Results>
bool replace_arguments(torch::jit::Stack& stack, size_t count, Results... results) {
  torch::jit::drop(stack, count);
  torch::jit::push(stack, std::move(results)...);
  return true;
}

/// The backward of one of our operators. Autograd owns it, and may call it on any thread.
class BackwardNode : public torch::autograd::Node {
 public:
  /// Saves a tensor that isn't a differentiable output. `saved` counts them from 0, undefined ones included.
  void save(const at::Tensor& tensor) { saved_.emplace_back(tensor, /*is_output=*/false); }

  void release_variables() final;

 protected:
  /// Called with at least one defined gradient.
  virtual variable_list backward(const variable_list& grads) = 0;

  [[nodiscard]] at::Tensor saved(size_t index) const { return saved_[index].unpack(); }
  void release(size_t index) { saved_[index].reset_data(); }

  /// Gives `tensor` the place of the operator's `input` in the graph. The second derivatives that PyTorch sends there
  /// are zeros, but they decide whether a `.grad` is zero or missing.
  at::Tensor standing_in_for(size_t input, at::Tensor tensor) const;

  /// What a backward has computed for later ones. It isn't saved, since the hooks of that moment belong to other code.
  at::Tensor derived_;

 private:
  variable_list apply(variable_list&& grads) final;

  std::vector<torch::autograd::SavedVariable> saved_;
};

/// Throws unless each of `inputs` is undefined or has no tangent, then tells whether autograd records the call.
bool is_recorded(at::TensorList inputs);

/// The node for a call whose differentiable inputs are `inputs`, or null if autograd doesn't record it.
template <typename Node, typename... Arguments>
NodePtr<Node> make_backward(const variable_list& inputs, Arguments&&... arguments) {
  if (!is_recorded(inputs)) return {};
  auto node = make_node<Node>(std::forward<Arguments>(arguments)...);
  node->set_next_edges(torch::autograd::collect_next_edges(inputs));
  return node;
}

/// Makes `result` the next output of `node`, unless that is null.
void set_backward(const at::Tensor& result, const NodePtr<>& node);

/// Throws PyTorch's error where autograd forbids writing to `self`.
void check_writable(const at::Tensor& self);

/// `set_backward` for a tensor that has been written in place.
void set_backward_in_place(const at::Tensor& self, const NodePtr<>& node);

}  // namespace slimgrad::detail
