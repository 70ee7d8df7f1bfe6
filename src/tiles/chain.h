// An expression with all that it is computed from.
#pragma once

#include <c10/util/FunctionRef.h>
#include <c10/util/flat_hash_map.h>

#include "tiles/expression.h"

namespace slimgrad::detail::tiles {

/// What becomes of the tiles.
struct Reduction {
  enum class Kind {
    kCollect,  ///< They are put side by side.
    kSum,      ///< All their elements are added up, in float32 or better.
    kScatterAdd,
  };

  Kind kind = Kind::kCollect;
  // For a scatter. The index is an input of the tiles' shape.
  ExpressionPtr index;
  int64_t dim = 0;
  at::DimVector sizes;
};

class Chain {
 public:
  explicit Chain(ExpressionPtr root, Reduction reduction = {});

  [[nodiscard]] const Expression& root() const { return *root_; }
  [[nodiscard]] const ExpressionPtr& shared_root() const { return root_; }
  [[nodiscard]] const Reduction& reduction() const { return reduction_; }
  /// Each comes after its inputs.
  [[nodiscard]] const std::vector<const Expression*>& expressions() const { return expressions_; }
  /// Those of the kind `kInput`. Their tensors are always passed in this order.
  [[nodiscard]] const std::vector<const Expression*>& inputs() const { return inputs_; }
  [[nodiscard]] size_t position_of(const Expression& input) const;
  [[nodiscard]] bool is_used_twice(const Expression& expression) const { return uses_.at(&expression) > 1; }
  /// Whether it is the right factor of a matrix product.
  [[nodiscard]] bool is_weight(const Expression& input) const;

  /// Of the largest tensor that plain PyTorch would make.
  [[nodiscard]] int64_t widest_bytes() const { return widest_bytes_; }
  /// Whether it is one of the tensors that tiles are there for.
  [[nodiscard]] bool is_wide(const Expression& expression) const;
  /// About the most that the chain holds at once if its tensors are whole, and recomputed where that helps.
  [[nodiscard]] int64_t whole_bytes() const;
  /// Of one forward, by the cost model.
  [[nodiscard]] double seconds(c10::Device device) const;

  /// Visits each expression with each of its boxes that `box` of the root needs.
  void for_each_box(const Box& box, c10::function_ref<void(const Expression&, const Box&)> visit) const;

 private:
  void add(const Expression& expression);

  ExpressionPtr root_;
  Reduction reduction_;
  std::vector<const Expression*> expressions_;
  std::vector<const Expression*> inputs_;
  ska::flat_hash_map<const Expression*, int> uses_;
  int64_t widest_bytes_ = 0;
};

/// Whether it is a product of two matrices, as in a linear layer.
inline bool is_matrix_product(const Expression& expression) {
  return expression.kind == Expression::Kind::kProduct && expression.sizes.size() == 2;
}

/// The type in which a sum of many tiles is taken.
inline at::ScalarType sum_type(at::ScalarType dtype) {
  return c10::isReducedFloatingType(dtype) ? at::kFloat : dtype;
}

}  // namespace slimgrad::detail::tiles
