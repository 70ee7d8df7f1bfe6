#include "slimgrad/layers.h"

#include <torch/nn/functional/padding.h>

#include <sstream>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "slimgrad/functional.h"

namespace slimgrad {

void detail::print_layer(std::ostream& stream, const std::function<void(std::ostream&)>& print_plain) {
  constexpr std::string_view kPlain = "torch::";
  std::ostringstream plain;
  print_plain(plain);
  const std::string text = plain.str();
  stream << "slimgrad::" << (text.starts_with(kPlain) ? text.substr(kPlain.size()) : text);
}

namespace nn {
namespace {

template <size_t D>
using ConvLayerOptions = torch::nn::detail::ConvNdOptions<D>;

template <size_t D, typename Convolve>
at::Tensor run_conv_layer(Convolve convolve, const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                          const ConvLayerOptions<D>& layer, const std::vector<int64_t>& edge_padding) {
  auto options = torch::nn::functional::ConvFuncOptions<D>()
                     .bias(bias)
                     .stride(layer.stride())
                     .dilation(layer.dilation())
                     .groups(layer.groups());
  const auto& mode = layer.padding_mode();
  if (std::holds_alternative<torch::enumtype::kZeros>(mode)) {
    return convolve(input, weight, options.padding(layer.padding()));
  }
  auto padding = torch::nn::functional::PadFuncOptions(edge_padding).mode(torch::kCircular);
  if (std::holds_alternative<torch::enumtype::kReflect>(mode)) padding.mode(torch::kReflect);
  if (std::holds_alternative<torch::enumtype::kReplicate>(mode)) padding.mode(torch::kReplicate);
  return convolve(torch::nn::functional::pad(input, padding), weight, options);
}

/// The output padding with which a transposed convolution of `input` comes out as `output_size`.
template <size_t D>
torch::ExpandingArray<D> output_padding_for(const at::Tensor& input, at::IntArrayRef output_size,
                                            const ConvLayerOptions<D>& layer) {
  const auto rank = static_cast<size_t>(input.dim());
  TORCH_CHECK_VALUE(rank > D && (output_size.size() == D || output_size.size() == rank), "slimgrad::nn::ConvTranspose",
                    D, "d: output_size ", output_size, " doesn't fit an input of shape ", input.sizes(),
                    ". Give its last ", D, " sizes, or all of them.");
  const auto& padding = std::get<torch::ExpandingArray<D>>(layer.padding());
  torch::ExpandingArray<D> extra(0);
  for (size_t i = 0; i < D; ++i) {
    const int64_t stride = layer.stride()->at(i);
    const int64_t least = (input.sizes()[rank - D + i] - 1) * stride - 2 * padding->at(i) +
                          layer.dilation()->at(i) * (layer.kernel_size()->at(i) - 1) + 1;
    const int64_t wanted = output_size[output_size.size() - D + i];
    TORCH_CHECK_VALUE(least <= wanted && wanted < least + stride, "slimgrad::nn::ConvTranspose", D, "d: output_size ",
                      output_size, " is out of reach from an input of shape ", input.sizes(), ". In place of ", wanted,
                      ", choose from ", least, " to ", least + stride - 1, ".");
    extra->at(i) = wanted - least;
  }
  return extra;
}

template <size_t D>
torch::nn::functional::ConvTransposeFuncOptions<D> transposed_layer_options(
    const at::Tensor& input, const at::Tensor& bias, const ConvLayerOptions<D>& layer,
    const std::optional<at::IntArrayRef>& output_size) {
  TORCH_CHECK_VALUE(std::holds_alternative<torch::enumtype::kZeros>(layer.padding_mode()),
                    "slimgrad::nn::ConvTranspose", D, "d: the padding mode is ",
                    torch::enumtype::get_enum_name(layer.padding_mode()), ". A transposed convolution needs kZeros.");
  return torch::nn::functional::ConvTransposeFuncOptions<D>()
      .bias(bias)
      .stride(layer.stride())
      .padding(std::get<torch::ExpandingArray<D>>(layer.padding()))
      .output_padding(output_size ? output_padding_for(input, *output_size, layer) : layer.output_padding())
      .groups(layer.groups())
      .dilation(layer.dilation());
}

template <size_t D, typename Derived>
at::Tensor run_batch_norm_layer(torch::nn::BatchNormImplBase<D, Derived>& layer, const at::Tensor& input) {
  TORCH_CHECK_VALUE(input.dim() == D + 2 || (D == 1 && input.dim() == 2), "slimgrad::nn::BatchNorm", D,
                    "d: the input has the shape ", input.sizes(), ". Pass one of ", D == 1 ? "2 or " : "", D + 2,
                    " dimensions, the first two being batch and channels.");
  const bool tracks = layer.options.track_running_stats();
  double momentum = layer.options.momentum().value_or(0);
  if (layer.is_training() && tracks && layer.num_batches_tracked.defined()) {
    at::Tensor& batches = layer.num_batches_tracked;
    batches.add_(1);
    if (!layer.options.momentum()) momentum = 1 / batches.item<double>();  // an even average of all batches so far
  }
  return functional::batch_norm(input, layer.running_mean, layer.running_var,
                                functional::BatchNormFuncOptions()
                                    .weight(layer.weight)
                                    .bias(layer.bias)
                                    .training(layer.is_training() || !tracks)
                                    .momentum(momentum)
                                    .eps(layer.options.eps()));
}

}  // namespace

at::Tensor Conv1dImpl::forward(const at::Tensor& input) {
  return run_conv_layer(functional::conv1d, input, weight, bias, options, _reversed_padding_repeated_twice);
}

at::Tensor Conv2dImpl::forward(const at::Tensor& input) {
  return run_conv_layer(functional::conv2d, input, weight, bias, options, _reversed_padding_repeated_twice);
}

at::Tensor Conv3dImpl::forward(const at::Tensor& input) {
  return run_conv_layer(functional::conv3d, input, weight, bias, options, _reversed_padding_repeated_twice);
}

at::Tensor ConvTranspose1dImpl::forward(const at::Tensor& input, const std::optional<at::IntArrayRef>& output_size) {
  return functional::conv_transpose1d(input, weight, transposed_layer_options(input, bias, options, output_size));
}

at::Tensor ConvTranspose2dImpl::forward(const at::Tensor& input, const std::optional<at::IntArrayRef>& output_size) {
  return functional::conv_transpose2d(input, weight, transposed_layer_options(input, bias, options, output_size));
}

at::Tensor ConvTranspose3dImpl::forward(const at::Tensor& input, const std::optional<at::IntArrayRef>& output_size) {
  return functional::conv_transpose3d(input, weight, transposed_layer_options(input, bias, options, output_size));
}

at::Tensor BatchNorm1dImpl::forward(const at::Tensor& input) {
  return run_batch_norm_layer(*this, input);
}

at::Tensor BatchNorm2dImpl::forward(const at::Tensor& input) {
  return run_batch_norm_layer(*this, input);
}

at::Tensor BatchNorm3dImpl::forward(const at::Tensor& input) {
  return run_batch_norm_layer(*this, input);
}

at::Tensor ReLUImpl::forward(const at::Tensor& input) {
  return functional::relu(input, options);
}

at::Tensor DropoutImpl::forward(const at::Tensor& input) {
  return functional::dropout(
      input, functional::DropoutFuncOptions().p(options.p()).training(is_training()).inplace(options.inplace()));
}

at::Tensor MaxPool1dImpl::forward(const at::Tensor& input) {
  return functional::max_pool1d(input, options);
}

std::tuple<at::Tensor, at::Tensor> MaxPool1dImpl::forward_with_indices(const at::Tensor& input) {
  return functional::max_pool1d_with_indices(input, options);
}

at::Tensor MaxPool2dImpl::forward(const at::Tensor& input) {
  return functional::max_pool2d(input, options);
}

std::tuple<at::Tensor, at::Tensor> MaxPool2dImpl::forward_with_indices(const at::Tensor& input) {
  return functional::max_pool2d_with_indices(input, options);
}

at::Tensor MaxPool3dImpl::forward(const at::Tensor& input) {
  return functional::max_pool3d(input, options);
}

std::tuple<at::Tensor, at::Tensor> MaxPool3dImpl::forward_with_indices(const at::Tensor& input) {
  return functional::max_pool3d_with_indices(input, options);
}

}  // namespace nn
}  // namespace slimgrad
