#include "tiles/expression.h"

#include <ATen/ops/empty.h>

#include "kernels/bits.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail::tiles {
namespace {

class InputExpression final : public Expression {
 public:
  explicit InputExpression(const at::Tensor& tensor)
      : Expression(Kind::kInput, tensor.sizes(), tensor.scalar_type(), {}) {
    needs_gradient = tensor.requires_grad();
  }

  [[nodiscard]] Parts parts_for(const Box& /*box*/) const override { return {}; }
  [[nodiscard]] at::Tensor compute(const Box& box, at::TensorList tensor) const override { return box.of(tensor[0]); }
};

class CallExpression final : public Expression {
 public:
  CallExpression(Kind kind, TileCall call, at::IntArrayRef sizes, at::ScalarType dtype,
                 std::vector<ExpressionPtr> inputs)
      : Expression(kind, sizes, dtype, std::move(inputs)), call_(std::move(call)), is_followed_(sizes.size(), 0) {
    const OwnOperatorsGuard own;
    const at::Tensor placeholder = at::empty({0});
    call_.arguments = replace_tensors(
        call_.arguments, [&](const at::Tensor& tensor) { return is_wrapped_number(tensor) ? tensor : placeholder; });
    for (const DimMap& map : call_.dim_maps) {
      for (const int64_t dim : map) {
        if (dim != kWhole) is_followed_[dim] = 1;
      }
    }
  }

  [[nodiscard]] const TileCall& call() const { return call_; }

  [[nodiscard]] Parts parts_for(const Box& box) const override {
    Parts parts;
    for (size_t input = 0; input < inputs.size(); ++input) {
      Box part = inputs[input]->whole();
      for (size_t dim = 0; dim < part.size.size(); ++dim) {
        const int64_t along = call_.dim_maps[input][dim];
        if (along != kWhole) part = part.narrow(dim, box.begin[along], box.size[along]);
      }
      parts.push_back({input, std::move(part)});
    }
    return parts;
  }

  [[nodiscard]] Box computed_for(const Box& box) const override {
    Box computed = whole();
    for (size_t dim = 0; dim < sizes.size(); ++dim) {
      if (is_followed_[dim] != 0) computed = computed.narrow(dim, box.begin[dim], box.size[dim]);
    }
    return computed;
  }

  [[nodiscard]] at::Tensor compute(const Box& box, at::TensorList parts) const override {
    const at::Tensor* next = parts.begin();
    torch::jit::Stack stack = replace_tensors(
        call_.arguments, [&](const at::Tensor& tensor) { return is_wrapped_number(tensor) ? tensor : *next++; });
    call_.op.callBoxed(stack);
    return box.within(computed_for(box)).of(std::move(stack[call_.result]).toTensor());
  }

 private:
  TileCall call_;
  at::DimVector is_followed_;
};

class FlatNoise final : public Expression {
 public:
  FlatNoise(ExpressionPtr bits, int64_t count, at::ScalarType dtype, double p)
      : Expression(Kind::kOperator, count, dtype, {std::move(bits)}), p_(p) {}

  [[nodiscard]] Parts parts_for(const Box& box) const override {
    return {{0, {{box.begin[0] / 8}, {(box.end(0) + 7) / 8 - box.begin[0] / 8}}}};
  }

  [[nodiscard]] at::Tensor compute(const Box& box, at::TensorList parts) const override {
    const OwnOperatorsGuard own;
    const int64_t skipped = box.begin[0] % 8;
    return unpack_bits(parts[0], skipped + box.size[0], dtype).div_(1 - p_).narrow(0, skipped, box.size[0]);
  }

 private:
  double p_;
};

}  // namespace

Expression::Expression(Kind kind, at::IntArrayRef sizes, at::ScalarType dtype, std::vector<ExpressionPtr> inputs)
    : kind(kind),
      sizes(sizes),
      dtype(dtype),
      inputs(std::move(inputs)),
      needs_gradient(c10::GradMode::is_enabled() && c10::isFloatingType(dtype) &&
                     std::ranges::any_of(this->inputs, [](const auto& input) { return input->needs_gradient; })) {}

GraphEdge Expression::edge() const {
  return links.node ? GraphEdge(links.node->lock(), links.node_input) : GraphEdge();
}

void Expression::set_edge(const GraphEdge& edge) const {
  links.node.emplace(edge.function);
  links.node_input = edge.input_nr;
}

ExpressionPtr input_expression(const at::Tensor& tensor) {
  return std::make_shared<InputExpression>(tensor);
}

ExpressionPtr call_expression(Expression::Kind kind, TileCall call, at::IntArrayRef sizes, at::ScalarType dtype,
                              std::vector<ExpressionPtr> inputs) {
  return std::make_shared<CallExpression>(kind, std::move(call), sizes, dtype, std::move(inputs));
}

int64_t selected_dim(const Expression& select) {
  return static_cast<const CallExpression&>(select).call().dim_maps[1][0];
}

ExpressionPtr dropout_noise(ExpressionPtr bits, at::IntArrayRef sizes, at::ScalarType dtype, double p) {
  return reshaped(std::make_shared<FlatNoise>(std::move(bits), c10::multiply_integers(sizes), dtype, p), sizes);
}

}  // namespace slimgrad::detail::tiles
