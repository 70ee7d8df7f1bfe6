// Operations with the values and gradients of torch::nn::functional's, bit for bit, that keep less for backward.
//
// They take LibTorch's option structs. Where nothing can be saved exactly (complex or sparse tensors, forward-mode AD),
// they are LibTorch's own operations.
#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/options/activation.h>
#include <torch/nn/options/batchnorm.h>
#include <torch/nn/options/conv.h>
#include <torch/nn/options/dropout.h>
#include <torch/nn/options/loss.h>
#include <torch/nn/options/pooling.h>

#include <tuple>

namespace slimgrad::nn::functional {

// NOLINTBEGIN(misc-unused-using-decls)
using torch::nn::functional::BatchNormFuncOptions;
using torch::nn::functional::Conv1dFuncOptions;
using torch::nn::functional::Conv2dFuncOptions;
using torch::nn::functional::Conv3dFuncOptions;
using torch::nn::functional::ConvTranspose1dFuncOptions;
using torch::nn::functional::ConvTranspose2dFuncOptions;
using torch::nn::functional::ConvTranspose3dFuncOptions;
using torch::nn::functional::CrossEntropyFuncOptions;
using torch::nn::functional::DropoutFuncOptions;
using torch::nn::functional::MaxPool1dFuncOptions;
using torch::nn::functional::MaxPool2dFuncOptions;
using torch::nn::functional::MaxPool3dFuncOptions;
using torch::nn::functional::ReLUFuncOptions;
// NOLINTEND(misc-unused-using-decls)

/// Convolutions keep the input only if the weight needs a gradient, and the weight only if the input does.
at::Tensor conv1d(const at::Tensor& input, const at::Tensor& weight, const Conv1dFuncOptions& options = {});
at::Tensor conv2d(const at::Tensor& input, const at::Tensor& weight, const Conv2dFuncOptions& options = {});
at::Tensor conv3d(const at::Tensor& input, const at::Tensor& weight, const Conv3dFuncOptions& options = {});
at::Tensor conv_transpose1d(const at::Tensor& input, const at::Tensor& weight,
                            const ConvTranspose1dFuncOptions& options = {});
at::Tensor conv_transpose2d(const at::Tensor& input, const at::Tensor& weight,
                            const ConvTranspose2dFuncOptions& options = {});
at::Tensor conv_transpose3d(const at::Tensor& input, const at::Tensor& weight,
                            const ConvTranspose3dFuncOptions& options = {});

/// In evaluation mode, keeps the input only if the weight needs a gradient.
at::Tensor batch_norm(const at::Tensor& input, const at::Tensor& running_mean, const at::Tensor& running_var,
                      const BatchNormFuncOptions& options = {});

/// Keeps one bit an element.
at::Tensor relu(const at::Tensor& input, const ReLUFuncOptions& options = {});

/// Keeps one bit an element. It draws LibTorch's mask, and leaves the generator where LibTorch does.
at::Tensor dropout(const at::Tensor& input, const DropoutFuncOptions& options = {});

/// Max-pools keep no input, only each maximum's position in its window: one byte an output for windows of up to 256.
at::Tensor max_pool1d(const at::Tensor& input, const MaxPool1dFuncOptions& options);
at::Tensor max_pool2d(const at::Tensor& input, const MaxPool2dFuncOptions& options);
at::Tensor max_pool3d(const at::Tensor& input, const MaxPool3dFuncOptions& options);
std::tuple<at::Tensor, at::Tensor> max_pool1d_with_indices(const at::Tensor& input,
                                                           const MaxPool1dFuncOptions& options);
std::tuple<at::Tensor, at::Tensor> max_pool2d_with_indices(const at::Tensor& input,
                                                           const MaxPool2dFuncOptions& options);
std::tuple<at::Tensor, at::Tensor> max_pool3d_with_indices(const at::Tensor& input,
                                                           const MaxPool3dFuncOptions& options);

/// For class indices, keeps the logits and makes no second tensor of their size in forward. If nobody else holds the
/// logits, backward writes their gradient over them.
at::Tensor cross_entropy(const at::Tensor& input, const at::Tensor& target,
                         const CrossEntropyFuncOptions& options = {});

// The names and argument orders of memsave_torch.

/// Any of the six convolutions, for a 3-, 4- or 5-D input. `bias` may be undefined.
at::Tensor convMemSave(const at::Tensor& input, const at::Tensor& weight, const at::Tensor& bias,
                       at::IntArrayRef stride, at::IntArrayRef padding, at::IntArrayRef dilation, int64_t groups,
                       bool transposed, at::IntArrayRef output_padding);
at::Tensor batch_normMemSave(const at::Tensor& input, const at::Tensor& running_mean, const at::Tensor& running_var,
                             const at::Tensor& weight = {}, const at::Tensor& bias = {}, bool training = false,
                             double momentum = 0.1, double eps = 1e-5);
at::Tensor reluMemSave(const at::Tensor& input, bool inplace = false);
at::Tensor dropoutMemSave(const at::Tensor& input, double p = 0.5, bool training = true, bool inplace = false);
/// An empty `stride` is the kernel's size. For the indices, call `max_pool2d_with_indices`.
at::Tensor maxpool2dMemSave(const at::Tensor& input, at::IntArrayRef kernel_size, at::IntArrayRef stride = {},
                            at::IntArrayRef padding = 0, at::IntArrayRef dilation = 1, bool ceil_mode = false);

}  // namespace slimgrad::nn::functional
