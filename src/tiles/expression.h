// How any box of a deferred tensor is computed from boxes of other tensors.
#pragma once

#include <ATen/core/dispatch/Dispatcher.h>

#include <memory>
#include <optional>
#include <vector>

#include "tiles/box.h"
#include "torch/node.h"
#include "torch/view.h"

namespace slimgrad::detail::tiles {

class Expression;
struct InputSlot;
using ExpressionPtr = std::shared_ptr<const Expression>;

/// It holds no tensor, so a graph that keeps one keeps no memory.
class Expression {
 public:
  enum class Kind {
    kInput,  ///< An ordinary tensor.
    kView,   ///< It takes no memory of its own.
    kOperator,
    kProduct,  ///< An operator whose last two inputs are matrices, or batches of them. One before those is added.
    kSelect,   ///< An `index_select`.
  };

  /// A box of the input at that position.
  struct Part {
    size_t input;
    Box box;
  };
  using Parts = c10::SmallVector<Part, 3>;

  /// What stands for it in the program and in autograd's graph, if anything does.
  struct Links {
    std::optional<WeakTensor> tensor;
    std::optional<WeakNodePtr> node;
    uint32_t node_input = 0;
    std::weak_ptr<InputSlot> slot;  ///< Of an input: see tiles/tiled_backward.h.
    bool is_counted = false;        ///< It is in `ScopeStats::tiled_bytes`.
    bool was_whole = false;
  };

  Expression(Kind kind, at::IntArrayRef sizes, at::ScalarType dtype, std::vector<ExpressionPtr> inputs);
  virtual ~Expression() = default;

  [[nodiscard]] virtual Parts parts_for(const Box& box) const = 0;
  [[nodiscard]] virtual at::Tensor compute(const Box& box, at::TensorList parts) const = 0;
  /// What `compute` makes on the way to `box`, as a softmax makes whole rows.
  [[nodiscard]] virtual Box computed_for(const Box& box) const { return box; }

  [[nodiscard]] Box whole() const { return Box::whole(sizes); }
  [[nodiscard]] int64_t bytes_of(const Box& box) const { return box.numel() * std::max<int64_t>(element_bytes(), 1); }
  [[nodiscard]] int64_t bytes() const { return c10::multiply_integers(sizes) * element_bytes(); }
  [[nodiscard]] bool is_computed() const { return kind != Kind::kInput && kind != Kind::kView; }
  /// Not valid if it has no node, or no longer has.
  [[nodiscard]] GraphEdge edge() const;
  void set_edge(const GraphEdge& edge) const;

  const Kind kind;
  const at::DimVector sizes;
  const at::ScalarType dtype;
  const std::vector<ExpressionPtr> inputs;
  /// By the grad mode in which it was made.
  bool needs_gradient;
  mutable Links links;

 private:
  [[nodiscard]] int64_t element_bytes() const { return static_cast<int64_t>(c10::elementSize(dtype)); }
};

/// For each dimension of an input: the result's dimension that it goes along, or `kWhole`.
using DimMap = at::DimVector;
inline constexpr int64_t kWhole = -1;

/// A call that gives a box of its result when it is given the matching boxes of its arguments.
struct TileCall {
  c10::OperatorHandle op;
  /// Each tensor in them stands for the next input, unless it is a wrapped number.
  torch::jit::Stack arguments;
  std::vector<DimMap> dim_maps;  ///< By input.
  size_t result = 0;
};

ExpressionPtr input_expression(const at::Tensor& tensor);

/// A dimension of the result that no input goes along is always computed whole.
ExpressionPtr call_expression(Expression::Kind kind, TileCall call, at::IntArrayRef sizes, at::ScalarType dtype,
                              std::vector<ExpressionPtr> inputs);

/// The dimension along which an expression of the kind `kSelect` selects.
int64_t selected_dim(const Expression& select);

// These are in views.cpp.

ExpressionPtr reshaped(const ExpressionPtr& input, at::IntArrayRef sizes);

/// The view that `like` is of a contiguous `base`. Null if it has overlaps or runs over the ends of rows.
ExpressionPtr strided(const ExpressionPtr& base, const at::Tensor& like);

/// Some positions along the first dimension.
ExpressionPtr picked_rows(const ExpressionPtr& input, std::vector<int64_t> rows);

/// Dropout's noise, from one bit an element.
ExpressionPtr dropout_noise(ExpressionPtr bits, at::IntArrayRef sizes, at::ScalarType dtype, double p);

}  // namespace slimgrad::detail::tiles
