#include "rules/cost.h"

#include <ATen/Context.h>

#include <algorithm>

#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kPassesOfUnknownWork = 4;

/// Of two cores of a server, and of an H100. Other machines differ from these more in scale than in proportions.
struct Speeds {
  double call_seconds;
  double bytes_per_second;
  double random_bytes_per_second;
};
constexpr Speeds kCpuSpeeds{2e-6, 40e9, 2e9};
constexpr Speeds kAcceleratorSpeeds{10e-6, 3e12, 1e12};

const Speeds& speeds_of(c10::Device device) {
  return device.is_cpu() ? kCpuSpeeds : kAcceleratorSpeeds;
}

// In the time that moving one byte takes.
double multiply_adds_per_byte(c10::Device device, int64_t element_bytes, at::Float32Op op) {
  if (device.is_cpu()) return element_bytes > 4 ? 0.94 : 1.875;
  if (element_bytes < 4) return 240 / static_cast<double>(element_bytes);
  const bool is_tf32 = element_bytes == 4 &&
                       at::globalContext().float32Precision(at::Float32Backend::CUDA, op) == at::Float32Precision::TF32;
  return is_tf32 ? 60 : 10;
}

// A CPU does one thing after the other. An accelerator moves bytes and multiplies while the host launches the next
// kernel.
double seconds_of(c10::Device device, double traffic_seconds, double arithmetic_seconds) {
  const double call_seconds = speeds_of(device).call_seconds;
  return device.is_cpu() ? call_seconds + traffic_seconds + arithmetic_seconds
                         : std::max({call_seconds, traffic_seconds, arithmetic_seconds});
}

Cost arithmetic_cost(int64_t bytes, double multiply_adds, int64_t element_bytes, at::Float32Op op, c10::Device device) {
  const double bytes_per_second = speeds_of(device).bytes_per_second;
  return {seconds_of(device, static_cast<double>(bytes) / bytes_per_second,
                     multiply_adds / multiply_adds_per_byte(device, element_bytes, op) / bytes_per_second),
          true};
}

double multiply_adds(const OpRule& rule, Arguments arguments, const at::Tensor& result) {
  const Work work = rule.work;
  const auto count = [](const at::Tensor& tensor) { return static_cast<double>(tensor.numel()); };
  const auto extent = [](const at::Tensor& tensor, int64_t dim) { return static_cast<double>(tensor.size(dim)); };
  if (work == Work::kProduct) return count(result) * extent(arguments[*rule.weight - 1].toTensor(), -1);
  if (work == Work::kAttention) return 2 * count(result) * extent(arguments[1].toTensor(), -2);
  if (work == Work::kRecurrent) {  // its weights are the next two arguments, or a list
    double weights = 0;
    for_each_tensor(arguments.slice(1, 2), [&](const at::Tensor& weight) { weights += count(weight); });
    return count(result) / extent(result, -1) * weights;
  }
  const at::Tensor& weight = arguments[1].toTensor();
  const bool transposed = arguments[6].toBool();
  return count(transposed ? arguments[0].toTensor() : result) * count(weight) / std::max(extent(weight, 0), 1.0);
}

}  // namespace

Cost traffic_cost(int64_t bytes, c10::Device device) {
  return {seconds_of(device, static_cast<double>(bytes) / speeds_of(device).bytes_per_second, 0)};
}

Cost product_cost(int64_t rows, int64_t inner, int64_t columns, int64_t element_bytes, c10::Device device) {
  const double multiply_adds = static_cast<double>(rows) * static_cast<double>(inner) * static_cast<double>(columns);
  const int64_t elements = rows * inner + inner * columns + rows * columns;
  return arithmetic_cost(elements * element_bytes, multiply_adds, element_bytes, at::Float32Op::MATMUL, device);
}

Cost cost_of(const OpRule& rule, Arguments arguments, c10::ArrayRef<c10::IValue> results, c10::Device device) {
  int64_t read = 0;
  int64_t written = 0;
  for_each_tensor(arguments, [&](const at::Tensor& tensor) {
    if (is_plain(tensor)) read += std::min(bytes_of(tensor), bytes_of(tensor.storage()));
  });
  for_each_tensor(results, [&](const at::Tensor& tensor) { written += is_plain(tensor) ? bytes_of(tensor) : 0; });

  switch (rule.work) {
    case Work::kAllocation:
      return traffic_cost(0, device);
    case Work::kTraffic:
      return traffic_cost(read + written, device);
    case Work::kTranscendental:  // an accelerator has arithmetic to spare
      return traffic_cost(read + (device.is_cpu() ? 2 : 1) * written, device);
    case Work::kNormalization:
      return traffic_cost(2 * read + written, device);
    case Work::kWindow:
      return traffic_cost(2 * (read + written), device);
    case Work::kSorting:
    case Work::kUnknown:  // which may hide any amount of arithmetic, so it is never replayed without a budget
      return {traffic_cost(kPassesOfUnknownWork * (read + written), device).seconds, true};
    case Work::kRandom: {
      const bool packed = results[0].toTensor().scalar_type() == at::kByte;  // a bit for each number drawn
      const double bytes = static_cast<double>(written) * (packed ? 32 : 1);
      return {seconds_of(device, 0, bytes / speeds_of(device).random_bytes_per_second), true};
    }
    default: {
      const at::Tensor& factor = arguments[rule.weight.value_or(0)].toTensor();
      const auto op = rule.work == Work::kConvolution ? at::Float32Op::CONV : at::Float32Op::MATMUL;
      return arithmetic_cost(read + written, multiply_adds(rule, arguments, results[0].toTensor()),
                             factor.element_size(), op, device);
    }
  }
}

}  // namespace slimgrad::detail
