#include "tiles/chain.h"

#include "rules/cost.h"

namespace slimgrad::detail::tiles {

Chain::Chain(ExpressionPtr root, Reduction reduction) : root_(std::move(root)), reduction_(std::move(reduction)) {
  if (reduction_.index) add(*reduction_.index);
  add(*root_);
}

void Chain::add(const Expression& expression) {
  if (uses_[&expression]++ > 0) return;
  for (const ExpressionPtr& input : expression.inputs) add(*input);
  expressions_.push_back(&expression);
  if (expression.kind == Expression::Kind::kInput) inputs_.push_back(&expression);
  if (expression.is_computed()) widest_bytes_ = std::max(widest_bytes_, expression.bytes());
}

size_t Chain::position_of(const Expression& input) const {
  return std::ranges::find(inputs_, &input) - inputs_.begin();
}

bool Chain::is_weight(const Expression& input) const {
  return std::ranges::any_of(expressions_, [&](const Expression* user) {
    return is_matrix_product(*user) && user->inputs.back().get() == &input;
  });
}

bool Chain::is_wide(const Expression& expression) const {
  return expression.is_computed() && 2 * expression.bytes() >= widest_bytes_;
}

// An operator holds its input and its result, and its backward a gradient more. Rearranging saves nothing for backward.
int64_t Chain::whole_bytes() const {
  constexpr int64_t kLeastTensors = 2;
  constexpr int64_t kMostTensors = 4;
  int64_t tensors = 0;
  bool has_product = false;
  for (const Expression* expression : expressions_) {
    has_product = has_product || expression->kind == Expression::Kind::kProduct;
    tensors += is_wide(*expression) ? 1 : 0;
  }
  if (root_->needs_gradient && has_product) tensors = std::max(tensors, kLeastTensors) + 1;
  return widest_bytes_ * std::clamp(tensors, kLeastTensors, kMostTensors);
}

double Chain::seconds(c10::Device device) const {
  double seconds = 0;
  for (const Expression* expression : expressions_) {
    if (expression->kind == Expression::Kind::kProduct) {
      const int64_t columns = expression->sizes.back();
      const int64_t inner = expression->inputs.end()[-2]->sizes.back();
      const auto element_bytes = static_cast<int64_t>(c10::elementSize(expression->dtype));
      seconds += product_cost(expression->whole().numel() / columns, inner, columns, element_bytes, device).seconds;
    } else if (expression->is_computed()) {
      seconds += traffic_cost(2 * expression->bytes(), device).seconds;
    }
  }
  return seconds;
}

void Chain::for_each_box(const Box& box, c10::function_ref<void(const Expression&, const Box&)> visit) const {
  using Request = std::pair<const Expression*, Box>;
  std::vector<Request> seen;
  for (std::vector<Request> requests{{root_.get(), box}}; !requests.empty();) {
    const Request request = std::move(requests.back());
    requests.pop_back();
    const auto& [expression, wanted] = request;
    if (is_used_twice(*expression)) {
      if (std::ranges::count(seen, request) > 0) continue;
      seen.push_back(request);
    }
    visit(*expression, wanted);
    for (auto& part : expression->parts_for(wanted)) {
      requests.emplace_back(expression->inputs[part.input].get(), std::move(part.box));
    }
  }
}

}  // namespace slimgrad::detail::tiles
