// Convolution and batch norm that drop what only a frozen tensor's gradient would need. They run PyTorch's kernels in
// both directions; in backward, uninitialised memory stands in for what was dropped. See Note [Our operators].
#include <ATen/ops/batch_norm.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/native_batch_norm_backward.h>
#include <torch/library.h>

#include <array>

#include "kernels/geometry.h"
#include "ops/operations.h"
#include "ops/operator.h"

namespace slimgrad::detail {
namespace {

using OptionalTensor = std::optional<at::Tensor>;

// The backward of an operator on an input, a weight and a bias.
class LayerBackward : public BackwardNode {
 protected:
  [[nodiscard]] std::array<bool, 3> wanted() const {
    return {task_should_compute_output(0), task_should_compute_output(1), task_should_compute_output(2)};
  }

  [[nodiscard]] variable_list only_wanted(const std::tuple<at::Tensor, at::Tensor, at::Tensor>& grads) const {
    const auto& [input, weight, bias] = grads;
    const auto mask = wanted();
    return {mask[0] ? input : at::Tensor(), mask[1] ? weight : at::Tensor(), mask[2] ? bias : at::Tensor()};
  }

  [[nodiscard]] at::Tensor saved_or_stand_in(size_t index, const Geometry& geometry) const {
    at::Tensor tensor = saved(index);
    return tensor.defined() ? tensor : standing_in_for(index, geometry.empty());
  }
};

struct ConvolutionCall {
  Geometry input;
  Geometry weight;
  at::DimVector stride;
  at::DimVector padding;
  at::DimVector dilation;
  bool transposed;
  at::DimVector output_padding;
  int64_t groups;
};

class ConvolutionBackward final : public LayerBackward {
 public:
  explicit ConvolutionBackward(ConvolutionCall call) : call_(std::move(call)) {}
  std::string name() const override { return "SlimConvolutionBackward"; }

 private:
  variable_list backward(const variable_list& grads) override {
    const int64_t channels = grads[0].size(1);
    return only_wanted(at::convolution_backward(
        grads[0], saved_or_stand_in(0, call_.input), saved_or_stand_in(1, call_.weight), at::IntArrayRef(channels),
        call_.stride, call_.padding, call_.dilation, call_.transposed, call_.output_padding, call_.groups, wanted()));
  }

  ConvolutionCall call_;
};

at::Tensor convolution_kernel(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                              at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                              bool transposed, at::IntArrayRef output_padding, int64_t groups) {
  const KernelGuard guard;
  return at::convolution(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups);
}

at::Tensor convolution_autograd(const at::Tensor& input, const at::Tensor& weight, const OptionalTensor& bias,
                                at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation,
                                bool transposed, at::IntArrayRef output_padding, int64_t groups) {
  const auto node = make_backward<ConvolutionBackward>(
      {input, weight, bias.value_or(at::Tensor())},
      ConvolutionCall{Geometry::of(input), Geometry::of(weight), at::DimVector(stride), at::DimVector(padding),
                      at::DimVector(dilation), transposed, at::DimVector(output_padding), groups});
  if (node) {
    node->save(weight.requires_grad() ? input : at::Tensor());
    node->save(input.requires_grad() ? weight : at::Tensor());
  }
  at::Tensor result =
      convolution_kernel(input, weight, bias, stride, padding, dilation, transposed, output_padding, groups);
  set_backward(result, node);
  return result;
}

class EvalBatchNormBackward final : public LayerBackward {
 public:
  EvalBatchNormBackward(const at::Tensor& input, double eps) : input_(Geometry::of(input)), eps_(eps) {}
  std::string name() const override { return "SlimBatchNormBackward"; }

 private:
  variable_list backward(const variable_list& grads) override {
    const at::Tensor running_mean = saved(2);
    const at::Tensor no_batch_statistics = at::empty({0}, running_mean.options());
    return only_wanted(at::native_batch_norm_backward(grads[0], saved_or_stand_in(0, input_), saved(1), running_mean,
                                                      saved(3), no_batch_statistics, no_batch_statistics,
                                                      /*train=*/false, eps_, wanted()));
  }

  Geometry input_;
  double eps_;
};

at::Tensor eval_batch_norm_kernel(const at::Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                                  const at::Tensor& running_mean, const at::Tensor& running_var, double eps,
                                  bool cudnn_enabled) {
  const KernelGuard guard;
  return at::batch_norm(input, weight, bias, running_mean, running_var, /*training=*/false, /*momentum=*/0, eps,
                        cudnn_enabled);
}

at::Tensor eval_batch_norm_autograd(const at::Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                                    const at::Tensor& running_mean, const at::Tensor& running_var, double eps,
                                    bool cudnn_enabled) {
  const at::Tensor scale = weight.value_or(at::Tensor());
  const auto node = make_backward<EvalBatchNormBackward>({input, scale, bias.value_or(at::Tensor())}, input, eps);
  if (node) {
    node->save(scale.requires_grad() ? input : at::Tensor());
    for (const at::Tensor& tensor : {scale, running_mean, running_var}) node->save(tensor);
  }
  at::Tensor result = eval_batch_norm_kernel(input, weight, bias, running_mean, running_var, eps, cudnn_enabled);
  set_backward(result, node);
  return result;
}

// Whether autograd records a call with these tensor arguments, all of them ordinary or absent.
bool trains_ordinary_tensors(c10::ArrayRef<c10::IValue> arguments) {
  bool trains = false;
  for (const c10::IValue& argument : arguments) {
    const at::Tensor tensor = tensor_or_undefined(argument);
    if (tensor.defined() && !is_ordinary(tensor)) return false;
    trains = trains || is_ordinary_and_trained(tensor);
  }
  return trains;
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(slimgrad, library) {
  define_operator(library,
                  "convolution(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
                  "bool transposed, int[] output_padding, int groups) -> Tensor",
                  convolution_kernel, convolution_autograd);
  define_operator(library,
                  "eval_batch_norm(Tensor input, Tensor? weight, Tensor? bias, Tensor running_mean, "
                  "Tensor running_var, float eps, bool cudnn_enabled) -> Tensor",
                  eval_batch_norm_kernel, eval_batch_norm_autograd);
}

bool substitute_convolution(torch::jit::Stack& stack) {
  const auto arguments = torch::jit::last(stack, 9);
  const bool needs_both = arguments[0].toTensor().requires_grad() && arguments[1].toTensor().requires_grad();
  if (needs_both || !trains_ordinary_tensors(arguments.slice(0, 3))) return false;
  static const auto convolution = operator_named("slimgrad::convolution");
  convolution.callBoxed(stack);
  return true;
}

bool substitute_batch_norm(torch::jit::Stack& stack) {
  const auto arguments = torch::jit::last(stack, 9);
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor weight = tensor_or_undefined(arguments[1]);
  const at::Tensor mean = tensor_or_undefined(arguments[3]);
  const at::Tensor variance = tensor_or_undefined(arguments[4]);
  const bool training = arguments[5].toBool();
  if (training || weight.requires_grad() || !trains_ordinary_tensors(arguments.slice(0, 5))) return false;
  if (!mean.defined() || !variance.defined() || mean.requires_grad() || variance.requires_grad()) return false;
  if (input.numel() == 0) return false;  // PyTorch has other formulas for it
  static const auto batch_norm = operator_named("slimgrad::eval_batch_norm");
  return replace_arguments(
      stack, 9,
      call_operator(batch_norm, input, arguments[1], arguments[2], mean, variance, arguments[7], arguments[8])[0]);
}

}  // namespace slimgrad::detail
