// A ResNet of three blocks, built from slimgrad's layers. Each block is run again in backward instead of being kept.
#pragma once

#include <slimgrad/slimgrad.h>
#include <torch/nn.h>

#include <vector>

inline torch::nn::Sequential conv_and_norm(int64_t in, int64_t out, int64_t kernel, int64_t stride) {
  namespace nn = slimgrad::nn;
  return torch::nn::Sequential(
      nn::Conv2d(nn::Conv2dOptions(in, out, kernel).stride(stride).padding(kernel / 2).bias(false)),
      nn::BatchNorm2d(out));
}

class ResidualBlockImpl : public torch::nn::Module {
 public:
  ResidualBlockImpl(int64_t in, int64_t out, int64_t stride)
      : first_(register_module("first", conv_and_norm(in, out, 3, stride))),
        second_(register_module("second", conv_and_norm(out, out, 3, 1))) {
    if (in != out || stride != 1) shortcut_ = register_module("shortcut", conv_and_norm(in, out, 1, stride));
  }

  torch::Tensor forward(const torch::Tensor& x) {
    namespace F = slimgrad::nn::functional;
    return F::relu(second_->forward(F::relu(first_->forward(x))) + (shortcut_ ? shortcut_->forward(x) : x));
  }

 private:
  torch::nn::Sequential first_;
  torch::nn::Sequential second_;
  torch::nn::Sequential shortcut_ = nullptr;
};
TORCH_MODULE(ResidualBlock);

class ResNetImpl : public torch::nn::Module {
 public:
  explicit ResNetImpl(int64_t classes)
      : stem_(register_module("stem", conv_and_norm(1, 16, 3, 1))),
        blocks_{register_module("block1", ResidualBlock(16, 16, 1)),
                register_module("block2", ResidualBlock(16, 32, 2)),
                register_module("block3", ResidualBlock(32, 64, 2))},
        head_(register_module("head",
                              torch::nn::Sequential(slimgrad::nn::Dropout(0.1), torch::nn::Linear(64, classes)))) {
    stem_->push_back(slimgrad::nn::MaxPool2d(2));
    stem_->push_back(slimgrad::nn::ReLU());
  }

  /// From bytes of shape (batch, 1, height, width) to logits of shape (batch, classes).
  torch::Tensor forward(const torch::Tensor& images) {
    torch::Tensor x = stem_->forward(images / 255.0);
    for (const ResidualBlock& block : blocks_) x = slimgrad::checkpoint(block)(x);
    return head_->forward(x.mean({2, 3}));
  }

 private:
  torch::nn::Sequential stem_;
  std::vector<ResidualBlock> blocks_;
  torch::nn::Sequential head_;
};
TORCH_MODULE(ResNet);
