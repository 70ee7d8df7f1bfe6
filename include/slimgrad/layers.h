// LibTorch's layers, with the same options, parameters, values and gradients, that keep less for backward.
//
// Each derives from its counterpart in torch::nn, so either loads what the other saved. `forward` isn't virtual in
// LibTorch: called through a pointer to the counterpart, a layer is still right but saves nothing.
#pragma once

#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/container/sequential.h>
#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/dropout.h>
#include <torch/nn/modules/pooling.h>

#include <functional>
#include <memory>
#include <optional>
#include <ostream>
#include <tuple>

namespace slimgrad::detail {

/// Prints what `print_plain` does, with this library's namespace in place of LibTorch's.
void print_layer(std::ostream& stream, const std::function<void(std::ostream&)>& print_plain);

/// The part of a layer that isn't its `forward`.
template <typename Derived, typename PlainImpl>
class LayerImpl : public PlainImpl {
 public:
  using Plain = PlainImpl;
  using PlainImpl::PlainImpl;

  // NOLINTBEGIN(bugprone-crtp-constructor-accessibility): the layers inherit these constructors
  LayerImpl() = default;

  /// Takes `layer`'s options and mode, and shares its parameters and buffers.
  explicit LayerImpl(const Plain& layer) : Plain(layer) {}
  // NOLINTEND(bugprone-crtp-constructor-accessibility)

  std::shared_ptr<torch::nn::Module> clone(const std::optional<at::Device>& device = std::nullopt) const override {
    return std::make_shared<Derived>(static_cast<const Plain&>(*Plain::clone(device)));
  }

  void pretty_print(std::ostream& stream) const override {
    print_layer(stream, [this](std::ostream& text) { this->Plain::pretty_print(text); });
  }
};

}  // namespace slimgrad::detail

namespace slimgrad::nn {

// NOLINTBEGIN(misc-unused-using-decls)
using torch::nn::BatchNorm1dOptions;
using torch::nn::BatchNorm2dOptions;
using torch::nn::BatchNorm3dOptions;
using torch::nn::Conv1dOptions;
using torch::nn::Conv2dOptions;
using torch::nn::Conv3dOptions;
using torch::nn::ConvTranspose1dOptions;
using torch::nn::ConvTranspose2dOptions;
using torch::nn::ConvTranspose3dOptions;
using torch::nn::DropoutOptions;
using torch::nn::MaxPool1dOptions;
using torch::nn::MaxPool2dOptions;
using torch::nn::MaxPool3dOptions;
using torch::nn::ReLUOptions;
// NOLINTEND(misc-unused-using-decls)

// NOLINTBEGIN(bugprone-derived-method-shadowing-base-method): LibTorch's `forward` can't be overridden

/// Convolutions keep the input only if the weight needs a gradient, and the weight only if the input does.
class Conv1dImpl : public detail::LayerImpl<Conv1dImpl, torch::nn::Conv1dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(Conv1d);

class Conv2dImpl : public detail::LayerImpl<Conv2dImpl, torch::nn::Conv2dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(Conv2d);

class Conv3dImpl : public detail::LayerImpl<Conv3dImpl, torch::nn::Conv3dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(Conv3d);

class ConvTranspose1dImpl : public detail::LayerImpl<ConvTranspose1dImpl, torch::nn::ConvTranspose1dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input, const std::optional<at::IntArrayRef>& output_size = std::nullopt);
};
TORCH_MODULE(ConvTranspose1d);

class ConvTranspose2dImpl : public detail::LayerImpl<ConvTranspose2dImpl, torch::nn::ConvTranspose2dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input, const std::optional<at::IntArrayRef>& output_size = std::nullopt);
};
TORCH_MODULE(ConvTranspose2d);

class ConvTranspose3dImpl : public detail::LayerImpl<ConvTranspose3dImpl, torch::nn::ConvTranspose3dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input, const std::optional<at::IntArrayRef>& output_size = std::nullopt);
};
TORCH_MODULE(ConvTranspose3d);

/// In evaluation mode, batch norms keep the input only if the weight needs a gradient.
class BatchNorm1dImpl : public detail::LayerImpl<BatchNorm1dImpl, torch::nn::BatchNorm1dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(BatchNorm1d);

class BatchNorm2dImpl : public detail::LayerImpl<BatchNorm2dImpl, torch::nn::BatchNorm2dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(BatchNorm2d);

class BatchNorm3dImpl : public detail::LayerImpl<BatchNorm3dImpl, torch::nn::BatchNorm3dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(BatchNorm3d);

/// Keeps one bit an element.
class ReLUImpl : public detail::LayerImpl<ReLUImpl, torch::nn::ReLUImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(ReLU);

/// Keeps one bit an element, and draws LibTorch's mask.
class DropoutImpl : public detail::LayerImpl<DropoutImpl, torch::nn::DropoutImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
};
TORCH_MODULE(Dropout);

/// Max-pools keep no input, only each maximum's position in its window.
class MaxPool1dImpl : public detail::LayerImpl<MaxPool1dImpl, torch::nn::MaxPool1dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
  std::tuple<at::Tensor, at::Tensor> forward_with_indices(const at::Tensor& input);
};
TORCH_MODULE(MaxPool1d);

class MaxPool2dImpl : public detail::LayerImpl<MaxPool2dImpl, torch::nn::MaxPool2dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
  std::tuple<at::Tensor, at::Tensor> forward_with_indices(const at::Tensor& input);
};
TORCH_MODULE(MaxPool2d);

class MaxPool3dImpl : public detail::LayerImpl<MaxPool3dImpl, torch::nn::MaxPool3dImpl> {
 public:
  using LayerImpl::LayerImpl;
  at::Tensor forward(const at::Tensor& input);
  std::tuple<at::Tensor, at::Tensor> forward_with_indices(const at::Tensor& input);
};
TORCH_MODULE(MaxPool3d);

// NOLINTEND(bugprone-derived-method-shadowing-base-method)

// The names of memsave_torch.
using MemSaveConv1d = Conv1d;
using MemSaveConv2d = Conv2d;
using MemSaveConv3d = Conv3d;
using MemSaveConvTranspose1d = ConvTranspose1d;
using MemSaveConvTranspose2d = ConvTranspose2d;
using MemSaveConvTranspose3d = ConvTranspose3d;
using MemSaveBatchNorm1d = BatchNorm1d;
using MemSaveBatchNorm2d = BatchNorm2d;
using MemSaveBatchNorm3d = BatchNorm3d;
using MemSaveReLU = ReLU;
using MemSaveDropout = Dropout;
using MemSaveMaxPool1d = MaxPool1d;
using MemSaveMaxPool2d = MaxPool2d;
using MemSaveMaxPool3d = MaxPool3d;

/// Which layers to convert. A convolution's flag covers the transposed one too, and `batchnorm2d` and `maxpool2d` cover
/// every dimension.
struct ConvertOptions {
  bool conv1d = true;
  bool conv2d = true;
  bool conv3d = true;
  bool batchnorm2d = true;
  bool relu = true;
  bool maxpool2d = true;
  bool dropout = true;
  bool verbose = false;       ///< Prints the name of each layer that is replaced.
  bool clone_params = false;  ///< Clones every child, where otherwise parameters and buffers are shared.
};

/// A chain with the same names, in which LibTorch's layers are replaced by these. Any other child stays as it is: a
/// module calls the layers among its members by their static types, which nothing outside it can change.
torch::nn::Sequential convert_to_memory_saving(const torch::nn::Sequential& model, const ConvertOptions& options = {});

/// Likewise for a single layer.
torch::nn::AnyModule convert_to_memory_saving(const torch::nn::AnyModule& layer, const ConvertOptions& options = {});

}  // namespace slimgrad::nn

namespace slimgrad {

using nn::convert_to_memory_saving;  // NOLINT(misc-unused-using-decls)

}  // namespace slimgrad
