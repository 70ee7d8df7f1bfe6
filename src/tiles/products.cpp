#include "tiles/products.h"

#include <ATen/Context.h>
#include <ATen/ExpandUtils.h>
#include <ATen/ops/bmm.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/mm.h>

#include "ops/operator.h"
#include "tiles/chain.h"

namespace slimgrad::detail::tiles {
namespace {

constexpr int64_t kFewRows = 192;
constexpr int64_t kLeastLargeWeight = 1'000'000;  // elements
constexpr int64_t kCachedElements = 131'072;
constexpr int64_t kPiecesInFloat = 8;  // so that the copies in float32 stay small

// oneDNN copies only its second factor, so the two change places.
at::Tensor multiply_by_linear_weight(const at::Tensor& left, const at::Tensor& right,
                                     const c10::OperatorHandle& linear) {
  const at::Tensor rows = left.contiguous();
  at::Tensor result = at::empty({left.size(0), right.size(1)}, left.options());
  const int64_t step = std::min(kCachedElements / left.size(0), right.size(1) / kPiecesInFloat + 1);
  for (int64_t first = 0; first < right.size(1); first += step) {
    const at::Tensor weight = right.slice(1, first, first + step).t();
    const auto part =
        call_operator(linear, weight, rows, std::nullopt, "none", c10::List<std::optional<c10::Scalar>>(), "");
    result.slice(1, first, first + step).copy_(part[0].toTensor().t());
  }
  return result;
}

}  // namespace

at::Tensor product_of(const at::Tensor& left, const at::Tensor& right) {
  static const auto linear = c10::Dispatcher::singleton().findSchema({"mkldnn::_linear_pointwise", ""});
  if (left.dim() != 2) return at::bmm(left, right);
  if (!left.is_cpu() || left.scalar_type() != at::kFloat || left.size(0) > kFewRows ||
      right.numel() < kLeastLargeWeight) {
    return at::mm(left, right);
  }
  if (right.is_contiguous() && right.size(0) > right.size(1)) return at::mm(right.t(), left.t()).t();
  const bool is_linear = linear && at::globalContext().userEnabledMkldnn() && right.t().is_contiguous();
  return is_linear ? multiply_by_linear_weight(left, right, *linear) : at::mm(left, right);
}

void add_product(const at::Tensor& sum, const at::Tensor& left, const at::Tensor& right) {
  if (sum.dtype() == left.dtype()) {
    sum.dim() == 2 ? sum.addmm_(left, right) : sum.baddbmm_(left, right);
    return;
  }
  const std::vector<at::Tensor> sums = sum.chunk(kPiecesInFloat, -1);
  const std::vector<at::Tensor> rights = right.chunk(kPiecesInFloat, -1);
  const at::Tensor wide_left = left.is_cuda() ? left : left.to(sum.dtype());
  for (size_t i = 0; i < sums.size(); ++i) {
    if (left.is_cuda()) {
      sums[i].add_(sum.dim() == 2 ? at::mm(left, rights[i], at::kFloat) : at::bmm(left, rights[i], at::kFloat));
    } else {
      add_product(sums[i], wide_left, rights[i].to(sum.dtype()));
    }
  }
}

void add_bias_gradient(const at::Tensor& sum, const at::Tensor& gradient) {
  const at::ScalarType wide_type = sum_type(gradient.scalar_type());
  const int64_t pieces = wide_type == gradient.scalar_type() ? 1 : kPiecesInFloat;
  const std::vector<at::Tensor> gradients = gradient.chunk(pieces, -1);
  const bool has_columns = sum.dim() > 0 && sum.size(-1) > 1;
  const std::vector<at::Tensor> sums = has_columns ? sum.chunk(pieces, -1) : std::vector(gradients.size(), sum);
  for (size_t i = 0; i < sums.size(); ++i) sums[i].add_(at::sum_to(gradients[i].to(wide_type), sums[i].sizes()));
}

}  // namespace slimgrad::detail::tiles
