#include "rules/batch_norm_shortcut.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/native_batch_norm.h>
#include <ATen/ops/ones_like.h>

namespace slimgrad::detail {
namespace {

// On dense CPU tensors, training and evaluation share the loop `x * scale + shift`, where `scale` is the weight over
// the deviation. So evaluation with a variance of one and that scale as its weight gives training's bits.
at::Tensor normalize_as_in_evaluation(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                                      const at::Tensor& mean, const at::Tensor& inverse_deviation) {
  const at::Tensor scale = weight.defined() ? inverse_deviation * weight : inverse_deviation;
  return std::get<0>(at::native_batch_norm(input, scale, bias, mean, at::ones_like(mean), /*training=*/false,
                                           /*momentum=*/0, /*eps=*/0));
}

// That is how PyTorch is written, not what it promises.
bool evaluation_matches_training() {
  constexpr int64_t kChannels = 19;
  const at::Tensor numbers = at::arange(1, 18 * kChannels + 1, at::kFloat).sin_();
  const at::Tensor weight = numbers.slice(0, 0, kChannels);
  const at::Tensor bias = numbers.slice(0, kChannels, 2 * kChannels);
  return std::ranges::all_of(
      std::array{at::MemoryFormat::Contiguous, at::MemoryFormat::ChannelsLast}, [&](auto format) {
        const at::Tensor input = numbers.view({2, kChannels, 3, 3}).contiguous(format);
        const auto [output, mean, inverse_deviation] =
            at::native_batch_norm(input, weight, bias, {}, {}, true, 0, 1e-5);
        return output.equal(normalize_as_in_evaluation(input, weight, bias, mean, inverse_deviation));
      });
}

}  // namespace

bool normalize_with_statistics(torch::jit::Stack& stack, at::TensorList statistics) {
  if (statistics.size() != 2) return false;
  const at::Tensor& mean = statistics[0];
  const at::Tensor& inverse_deviation = statistics[1];
  const auto tensor_at = [&](size_t index) { return stack[index].isTensor() ? stack[index].toTensor() : at::Tensor(); };
  const at::Tensor input = tensor_at(0);
  const bool is_dense = input.is_contiguous() || input.is_contiguous(at::MemoryFormat::ChannelsLast);
  const bool is_precise = mean.scalar_type() == at::kFloat || mean.scalar_type() == at::kDouble;
  if (!input.is_cpu() || !is_dense || !is_precise || input.is_neg() || !stack[5].toBool()) return false;
  for (size_t index = 1; index <= 4; ++index) {  // the weight, the bias and the running statistics
    const at::Tensor tensor = tensor_at(index);
    if (tensor.defined() && !(tensor.is_contiguous() && tensor.dtype() == mean.dtype())) return false;
  }
  static const bool is_exact = evaluation_matches_training();
  if (!is_exact) return false;
  stack = {normalize_as_in_evaluation(input, tensor_at(1), tensor_at(2), mean, inverse_deviation), mean,
           inverse_deviation};
  return true;
}

}  // namespace slimgrad::detail
