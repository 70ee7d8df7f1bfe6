// A tensor that has its sizes, strides and type, and gets its memory only when something asks for it.
//
// Note [Deferred tensors]
// Operators reach a handler through a dispatch key of the tensor's own, above autocast, autograd and the interceptors,
// so it works outside a scope too. Code that bypasses the dispatcher, as NumPy, DLPack, pickling and Triton do, first
// asks whether the tensor has a storage. That call is virtual, and makes the tensor whole. From then on it is ordinary.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "torch/intercept.h"
#include "torch/node.h"
#include "torch/view.h"

namespace slimgrad::detail {

class DeferredContents {
 public:
  virtual ~DeferredContents() = default;

  /// Must call `give_memory` for `tensor`, whose contents these are, or throw.
  virtual void make_whole(const at::Tensor& tensor) = 0;
};

/// It has the sizes, strides, type and device of `like`, and no history.
at::Tensor make_deferred(const at::Tensor& like, std::shared_ptr<DeferredContents> contents);

/// Null unless `tensor` is deferred.
std::shared_ptr<DeferredContents> deferred_contents(const at::Tensor& tensor);

/// A contiguous tensor without memory. Only view operators may be called on it.
at::Tensor stand_in_without_memory(at::IntArrayRef sizes, at::ScalarType dtype, c10::Device device);

/// Gives `view` the relation to `parent`, and the history, that autograd has given `like` to its own parent.
void copy_view_relation(const at::Tensor& view, const at::Tensor& parent, const at::Tensor& like);

/// `tensor` and its `views` stop being deferred, and share the memory and the version counter of `whole`.
void give_memory(const at::Tensor& tensor, c10::ArrayRef<at::Tensor> views, const at::Tensor& whole);

/// False for the views that autograd refuses to have written, such as those of `split`.
bool may_be_written_in_place(const at::Tensor& tensor);

/// Tells autograd that `tensor`, which is no view, has been written in place by the operator whose node is `edge`.
void note_written(const at::Tensor& tensor, const GraphEdge& edge);

/// Whether `tensor` has the history `node`, or with null none, and the program hasn't given it another.
bool has_history(const at::Tensor& tensor, const GraphNode* node);

/// `handler` sees each call with a deferred argument. It returns false to pass the call on.
void set_deferred_handler(bool (*handler)(const OperatorCall& call));

/// Whether this thread's operators go straight to their kernels, with at most autocast, autograd and interceptors in
/// between: no transform, mode or saved-tensor hook is at work, and no backward.
bool is_ordinary_forward();

/// While it lives, this thread's operators run as in an ordinary forward without autocast, wherever it is.
class OrdinaryForwardGuard {
 public:
  explicit OrdinaryForwardGuard(bool grad_mode);
  ~OrdinaryForwardGuard();
  OrdinaryForwardGuard(const OrdinaryForwardGuard&) = delete;
  OrdinaryForwardGuard& operator=(const OrdinaryForwardGuard&) = delete;

 private:
  c10::AutogradState autograd_before_;
  c10::impl::ForceDispatchKeyGuard keys_;
};

}  // namespace slimgrad::detail
