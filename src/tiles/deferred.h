// The contents of deferred tensors, and the ways in which they end. See Note [Deferred tensors].
#pragma once

#include "tiles/tiled_backward.h"
#include "torch/deferred_tensor.h"

namespace slimgrad::detail::tiles {

class Deferred final : public DeferredContents {
 public:
  /// Null for any other tensor.
  static std::shared_ptr<Deferred> of(const at::Tensor& tensor) {
    return std::static_pointer_cast<Deferred>(deferred_contents(tensor));
  }

  /// A contiguous tensor that is no view. One that `is_narrow` is deferred only while it may yet join another chain.
  static at::Tensor make(const BoundChain& bound, bool is_narrow);

  /// Calls a view operator on a deferred tensor. False if that can't be done without its memory.
  static bool try_view(const OperatorCall& call);

  /// Whether `write` may be called for `tensor`, whose contents these are.
  [[nodiscard]] bool may_write(const at::Tensor& tensor) const;
  /// The tensor has been changed in place, and is now the chain's root.
  void write(const at::Tensor& tensor, ExpressionPtr expression, const HeldInputs& inputs);

  /// Null if `tensor` must be made whole before it is used, as when the program has given it another history.
  ExpressionPtr expression(const at::Tensor& tensor);
  /// What `expression` has last returned.
  [[nodiscard]] const ExpressionPtr& last_expression() const { return expression_; }
  [[nodiscard]] const HeldInputs& inputs() const { return base().inputs_; }
  [[nodiscard]] const Room& room() const { return base().room_; }
  [[nodiscard]] bool is_narrow() const { return base().is_narrow_; }
  [[nodiscard]] int64_t base_bytes() const { return base().expression_->bytes(); }

  void make_whole(const at::Tensor& tensor) override;

  /// Whether the thread is computing deferred tensors whole, and so must not defer them again.
  static bool is_making_whole();

  /// Makes the tensors of a chain whole, and returns its root's.
  static at::Tensor compute_whole(const BoundChain& bound);

 private:
  [[nodiscard]] const Deferred& base() const { return base_.defined() ? *of(base_) : *this; }
  void take_memory(const at::Tensor& tensor, const at::Tensor& whole);
  [[nodiscard]] bool has_wide_ancestor() const;

  ExpressionPtr expression_;

  // Of a view.
  at::Tensor base_;
  ExpressionPtr base_expression_;  // when `expression_` was made
  bool is_detached_ = false;

  // Of a base.
  HeldInputs inputs_;
  Room room_;
  bool is_narrow_ = false;
  std::vector<WeakTensor> views_;
};

/// The reduction's result, or an undefined tensor if tiles aren't needed or wouldn't help. See Note [Choosing tiles].
at::Tensor try_in_tiles(const BoundChain& bound);

/// Gives `tensor` its memory if it is deferred.
void make_whole(const at::Tensor& tensor);

}  // namespace slimgrad::detail::tiles
