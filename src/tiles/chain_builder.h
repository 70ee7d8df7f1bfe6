// Turns one call of an operator into expressions, by its `Tiles` rule.
#pragma once

#include "rules/op_rule.h"
#include "tiles/deferred.h"

namespace slimgrad::detail::tiles {

/// Each tensor among the arguments must be plain, or deferred with an expression.
class ChainBuilder {
 public:
  ChainBuilder(const OperatorCall& call, const OpRule& rule, Room room, c10::Device device);

  /// The operator's results. Empty if it has to run on whole tensors, as do calls that PyTorch would refuse.
  std::vector<at::Tensor> build();

 private:
  using Results = std::vector<at::Tensor>;

  [[nodiscard]] const at::Tensor& tensor_at(size_t position) const { return arguments_[position].toTensor(); }
  [[nodiscard]] const c10::IValue* argument_named(std::string_view name) const;
  [[nodiscard]] std::vector<at::Tensor> tensor_arguments() const;
  [[nodiscard]] std::vector<at::ScalarType> result_types(const TileCall& call, int64_t length = 1) const;

  ExpressionPtr input(const at::Tensor& tensor, bool is_weight = false);
  ExpressionPtr express(TileCall call, at::IntArrayRef sizes, at::ScalarType dtype,
                        Expression::Kind kind = Expression::Kind::kOperator);
  [[nodiscard]] BoundChain bind(ExpressionPtr root, Reduction reduction = {}) const;
  /// A deferred tensor if it is wide, and otherwise the tensor itself.
  Results finish(ExpressionPtr result);
  /// The total, in float32 or better. Undefined if tiles aren't needed.
  at::Tensor total_of(ExpressionPtr terms);

  ExpressionPtr broadcast(TileCall call);
  ExpressionPtr selection(const at::Tensor& from, int64_t dim, const at::Tensor& index);
  ExpressionPtr gathering(ExpressionPtr from, int64_t dim, const at::Tensor& index);

  Results pointwise();
  Results pointwise_in_memory_order();
  Results along_dims();
  Results sum_or_mean();
  Results product();
  Results reshape();
  Results concatenation();
  Results select();
  Results index();
  Results gather();
  Results scatter_add();
  Results element_loss();
  Results class_loss();
  Results dropout();

  const c10::OperatorHandle& op_;
  const OpRule& rule_;
  const torch::jit::Stack arguments_;
  const Room room_;
  const c10::Device device_;
  HeldInputs inputs_;
  int64_t widest_argument_bytes_ = 0;  // among the deferred ones that aren't narrow
  bool has_narrow_argument_ = false;
};

}  // namespace slimgrad::detail::tiles
