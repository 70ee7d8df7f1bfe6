#include <slimgrad/functional.h>
#include <torch/nn/functional.h>

#include <string>

#include "rules/substitution.h"

namespace slimgrad::nn::functional {
namespace {

namespace plain = torch::nn::functional;

template <typename Function, typename... Arguments>
auto keeping_less(const char* name, const Function& function, const Arguments&... arguments) {
  try {
    const slimgrad::detail::SubstitutionGuard guard;
    return function(arguments...);
  } catch (c10::Error& error) {
    error.add_context(std::string("in slimgrad::nn::functional::") + name);
    throw;
  }
}

}  // namespace

at::Tensor conv1d(const at::Tensor& input, const at::Tensor& weight, const Conv1dFuncOptions& options) {
  return keeping_less(__func__, plain::conv1d, input, weight, options);
}

at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight, const Conv2dFuncOptions& options) {
  return keeping_less(__func__, plain::conv2d, input, weight, options);
}

at::Tensor conv3d(const at::Tensor& input, const at::Tensor& weight, const Conv3dFuncOptions& options) {
  return keeping_less(__func__, plain::conv3d, input, weight, options);
}

at::Tensor conv_transpose1d(const at::Tensor& input, const at::Tensor& weight,
                            const ConvTranspose1dFuncOptions& options) {
  return keeping_less(__func__, plain::conv_transpose1d, input, weight, options);
}

at::Tensor conv_transpose2d(const at::Tensor& input, const at::Tensor& weight,
                            const ConvTranspose2dFuncOptions& options) {
  return keeping_less(__func__, plain::conv_transpose2d, input, weight, options);
}

at::Tensor conv_transpose3d(const at::Tensor& input, const at::Tensor& weight,
                            const ConvTranspose3dFuncOptions& options) {
  return keeping_less(__func__, plain::conv_transpose3d, input, weight, options);
}

at::Tensor batch_norm(const at::Tensor& input, const at::Tensor& running_mean, const at::Tensor& running_var,
                      const BatchNormFuncOptions& options) {
  return keeping_less(__func__, plain::batch_norm, input, running_mean, running_var, options);
}

at::Tensor relu(const at::Tensor& input, const ReLUFuncOptions& options) {
  return keeping_less(__func__, plain::relu, input, options);
}

at::Tensor dropout(const at::Tensor& input, const DropoutFuncOptions& options) {
  return keeping_less(__func__, plain::dropout, input, options);
}

at::Tensor max_pool1d(const at::Tensor& input, const MaxPool1dFuncOptions& options) {
  return keeping_less(__func__, plain::max_pool1d, input, options);
}

at::Tensor max_pool2d(const at::Tensor& input, const MaxPool2dFuncOptions& options) {
  return keeping_less(__func__, plain::max_pool2d, input, options);
}

at::Tensor max_pool3d(const at::Tensor& input, const MaxPool3dFuncOptions& options) {
  return keeping_less(__func__, plain::max_pool3d, input, options);
}

std::tuple<at::Tensor, at::Tensor> max_pool1d_with_indices(const at::Tensor& input,
                                                           const MaxPool1dFuncOptions& options) {
  return keeping_less(__func__, plain::max_pool1d_with_indices, input, options);
}

std::tuple<at::Tensor, at::Tensor> max_pool2d_with_indices(const at::Tensor& input,
                                                           const MaxPool2dFuncOptions& options) {
  return keeping_less(__func__, plain::max_pool2d_with_indices, input, options);
}

std::tuple<at::Tensor, at::Tensor> max_pool3d_with_indices(const at::Tensor& input,
                                                           const MaxPool3dFuncOptions& options) {
  return keeping_less(__func__, plain::max_pool3d_with_indices, input, options);
}

at::Tensor cross_entropy(const at::Tensor& input, const at::Tensor& target, const CrossEntropyFuncOptions& options) {
  return keeping_less(__func__, plain::cross_entropy, input, target, options);
}

at::Tensor convMemSave(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                       at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                       bool transposed, at::IntArrayRef output_padding) {
  const int64_t dim = input.dim();
  TORCH_CHECK_VALUE(dim >= 3 && dim <= 5,
                    "slimgrad::nn::functional::convMemSave: the input must be 3-, 4- or 5-D, but its size is ",
                    input.sizes(), ". For an unbatched input, call conv1d, conv2d or conv3d.");
  return keeping_less(__func__, [&] {
    if (transposed) {
      const auto convolve = dim == 3 ? at::conv_transpose1d : dim == 4 ? at::conv_transpose2d : at::conv_transpose3d;
      return convolve(input, weight, bias, stride, padding, output_padding, groups, dilation);
    }
    if (dim == 3) return at::conv1d(input, weight, bias, stride, padding, dilation, groups);
    if (dim == 4) return at::conv2d(input, weight, bias, stride, padding, dilation, groups);
    return at::conv3d(input, weight, bias, stride, padding, dilation, groups);
  });
}

at::Tensor batch_normMemSave(const at::Tensor& input, const at::Tensor& running_mean, const at::Tensor& running_var,
                             const at::Tensor& weight, const at::Tensor& bias, bool training, double momentum,
                             double eps) {
  return functional::batch_norm(
      input, running_mean, running_var,
      BatchNormFuncOptions().weight(weight).bias(bias).training(training).momentum(momentum).eps(eps));
}

at::Tensor reluMemSave(const at::Tensor& input, bool inplace) {
  return functional::relu(input, ReLUFuncOptions(inplace));
}

at::Tensor dropoutMemSave(const at::Tensor& input, double p, bool training, bool inplace) {
  return functional::dropout(input, DropoutFuncOptions().p(p).training(training).inplace(inplace));
}

at::Tensor maxpool2dMemSave(const at::Tensor& input, at::IntArrayRef kernel_size, at::IntArrayRef stride,
                            at::IntArrayRef padding, at::IntArrayRef dilation, bool ceil_mode) {
  return keeping_less(__func__, at::max_pool2d, input, kernel_size, stride, padding, dilation, ceil_mode);
}

}  // namespace slimgrad::nn::functional
