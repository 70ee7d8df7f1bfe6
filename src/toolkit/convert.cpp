#include <iostream>
#include <string>
#include <typeinfo>
#include <unordered_map>

#include "slimgrad/layers.h"
#include "slimgrad/skip_init.h"

namespace slimgrad::nn {
namespace {

using torch::nn::AnyModule;

/// Replaces `layer` if it is exactly the counterpart of one of `Impls`: a subclass may have a `forward` of its own.
template <typename... Impls>
bool replace_layer(AnyModule& layer) {
  const std::shared_ptr<torch::nn::Module> plain = layer.ptr();
  const torch::nn::Module& module = *plain;
  const auto replace_with = [&]<typename Impl>() {
    if (typeid(module) != typeid(typename Impl::Plain)) return false;
    layer = AnyModule(std::make_shared<Impl>(static_cast<const typename Impl::Plain&>(module)));
    return true;
  };
  return (replace_with.template operator()<Impls>() || ...);
}

AnyModule clone_layer(const AnyModule& layer) {
  const SkipInit skip_init;  // LibTorch initialises a clone before it overwrites it, and unfreezes its parameters
  AnyModule copy = layer.clone();
  const auto originals = layer.ptr()->parameters();
  const auto copies = copy.ptr()->parameters();
  for (size_t i = 0; i < copies.size(); ++i) copies[i].set_requires_grad(originals[i].requires_grad());
  return copy;
}

AnyModule convert_layer(const AnyModule& original, const std::string& name, const ConvertOptions& options) {
  AnyModule layer = options.clone_params ? clone_layer(original) : original;
  const bool replaced =
      (options.conv1d && replace_layer<Conv1dImpl, ConvTranspose1dImpl>(layer)) ||
      (options.conv2d && replace_layer<Conv2dImpl, ConvTranspose2dImpl>(layer)) ||
      (options.conv3d && replace_layer<Conv3dImpl, ConvTranspose3dImpl>(layer)) ||
      (options.batchnorm2d && replace_layer<BatchNorm1dImpl, BatchNorm2dImpl, BatchNorm3dImpl>(layer)) ||
      (options.maxpool2d && replace_layer<MaxPool1dImpl, MaxPool2dImpl, MaxPool3dImpl>(layer)) ||
      (options.relu && replace_layer<ReLUImpl>(layer)) || (options.dropout && replace_layer<DropoutImpl>(layer));
  if (replaced && options.verbose) std::cout << "replaced " << name << '\n';
  return layer;
}

}  // namespace

torch::nn::Sequential convert_to_memory_saving(const torch::nn::Sequential& model, const ConvertOptions& options) {
  torch::nn::Sequential converted;
  converted->train(model->is_training());  // while it has no children, each of which keeps its own mode
  std::unordered_map<const torch::nn::Module*, AnyModule> done;  // a layer that appears twice stays one layer
  const auto names = model->named_children().keys();
  auto name = names.begin();
  for (const AnyModule& layer : *model) {
    AnyModule& replacement = done[layer.ptr().get()];
    if (replacement.is_empty()) replacement = convert_layer(layer, *name, options);
    converted->push_back(*name++, replacement);
  }
  return converted;
}

AnyModule convert_to_memory_saving(const AnyModule& layer, const ConvertOptions& options) {
  return convert_layer(layer, "the model", options);
}

}  // namespace slimgrad::nn
