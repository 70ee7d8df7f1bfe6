#include "rules/cost.h"

#include <algorithm>

#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr double kCallSeconds = 2e-6;
constexpr double kBytesPerSecond = 40e9;
constexpr double kMultiplyAddsPerSecond = 75e9;
constexpr double kRandomBytesPerSecond = 2e9;
constexpr int64_t kPassesOfUnknownWork = 4;

double multiply_adds(const OpRule& rule, Arguments arguments, const at::Tensor& result) {
  const Work work = rule.work;
  const auto count = [](const at::Tensor& tensor) { return static_cast<double>(tensor.numel()); };
  const auto extent = [](const at::Tensor& tensor, int64_t dim) { return static_cast<double>(tensor.size(dim)); };
  if (work == Work::kProduct) return count(result) * extent(arguments[*rule.weight - 1].toTensor(), -1);
  if (work == Work::kAttention) return 2 * count(result) * extent(arguments[1].toTensor(), -2);
  const at::Tensor& weight = arguments[1].toTensor();
  if (work == Work::kRecurrent) {
    return count(result) / extent(result, -1) * (count(weight) + count(arguments[2].toTensor()));
  }
  const bool transposed = arguments[6].toBool();
  return count(transposed ? arguments[0].toTensor() : result) * count(weight) / std::max(extent(weight, 0), 1.0);
}

}  // namespace

Cost traffic_cost(int64_t bytes) {
  return {kCallSeconds + static_cast<double>(bytes) / kBytesPerSecond};
}

Cost product_cost(int64_t rows, int64_t inner, int64_t columns, int64_t element_bytes) {
  const double multiply_adds = static_cast<double>(rows) * static_cast<double>(inner) * static_cast<double>(columns);
  const int64_t elements = rows * inner + inner * columns + rows * columns;
  return {traffic_cost(elements * element_bytes).seconds + multiply_adds / kMultiplyAddsPerSecond, true};
}

Cost cost_of(const OpRule& rule, Arguments arguments, c10::ArrayRef<c10::IValue> results) {
  int64_t read = 0;
  int64_t written = 0;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (is_plain(tensor)) read += std::min(bytes_of(tensor), bytes_of(tensor.storage()));
  });
  for_each_tensor(results, [&](const at::Tensor& tensor) { written += is_plain(tensor) ? bytes_of(tensor) : 0; });

  switch (rule.work) {
    case Work::kAllocation:
      return traffic_cost(0);
    case Work::kTraffic:
      return traffic_cost(read + written);
    case Work::kTranscendental:
      return traffic_cost(read + 2 * written);
    case Work::kNormalization:
      return traffic_cost(2 * read + written);
    case Work::kWindow:
      return traffic_cost(2 * (read + written));
    case Work::kSorting:
    case Work::kUnknown:  // which may hide any amount of arithmetic, so it is never replayed without a budget
      return {traffic_cost(kPassesOfUnknownWork * (read + written)).seconds, true};
    case Work::kRandom: {
      const bool packed = results[0].toTensor().scalar_type() == at::kByte;  // a bit for each number drawn
      return {kCallSeconds + static_cast<double>(written) * (packed ? 32 : 1) / kRandomBytesPerSecond, true};
    }
    default:
      return {traffic_cost(read + written).seconds +
                  multiply_adds(rule, arguments, results[0].toTensor()) / kMultiplyAddsPerSecond,
              true};
  }
}

}  // namespace slimgrad::detail
