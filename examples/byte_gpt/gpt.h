// A small GPT over bytes, in plain LibTorch. Nothing here knows about slimgrad.
#pragma once

#include <torch/nn.h>

struct GptSize {
  int64_t layers = 6;
  int64_t width = 96;
  int64_t heads = 4;
  int64_t context = 128;
  double dropout = 0.05;
};

struct BlockImpl : torch::nn::Module {
  explicit BlockImpl(const GptSize& size)
      : size(size),
        attention_norm(register_module("attention_norm", torch::nn::LayerNorm(std::vector{size.width}))),
        qkv(register_module("qkv", torch::nn::Linear(size.width, 3 * size.width))),
        mix(register_module("mix", torch::nn::Linear(size.width, size.width))),
        mlp_norm(register_module("mlp_norm", torch::nn::LayerNorm(std::vector{size.width}))),
        up(register_module("up", torch::nn::Linear(size.width, 4 * size.width))),
        down(register_module("down", torch::nn::Linear(4 * size.width, size.width))) {}

  /// `x` is [batch, time, width].
  torch::Tensor forward(torch::Tensor x) {
    x = x + torch::dropout(mix(attend(attention_norm(x))), size.dropout, is_training());
    return x + torch::dropout(down(torch::gelu(up(mlp_norm(x)))), size.dropout, is_training());
  }

  torch::Tensor attend(const torch::Tensor& x) {
    const auto parts = qkv(x).unflatten(2, {3, size.heads, -1}).permute({2, 0, 3, 1, 4}).unbind(0);
    const auto heads = torch::scaled_dot_product_attention(parts[0], parts[1], parts[2], {}, 0.0, /*is_causal=*/true);
    return heads.transpose(1, 2).flatten(2);
  }

  GptSize size;
  torch::nn::LayerNorm attention_norm;
  torch::nn::Linear qkv;
  torch::nn::Linear mix;
  torch::nn::LayerNorm mlp_norm;
  torch::nn::Linear up;
  torch::nn::Linear down;
};
TORCH_MODULE(Block);

struct GptImpl : torch::nn::Module {
  static constexpr int64_t kByteValues = 256;

  explicit GptImpl(const GptSize& size)
      : bytes(register_module("bytes", torch::nn::Embedding(kByteValues, size.width))),
        positions(register_parameter("positions", torch::randn({size.context, size.width}) * 0.1)),
        blocks(register_module("blocks", torch::nn::Sequential())),
        norm(register_module("norm", torch::nn::LayerNorm(std::vector{size.width}))),
        head(register_module("head", torch::nn::Linear(size.width, kByteValues))) {
    for (int64_t layer = 0; layer < size.layers; ++layer) blocks->push_back(Block(size));
  }

  /// The loss of predicting each byte of `text`, [batch, context + 1], from those before it.
  torch::Tensor forward(const torch::Tensor& text) {
    const auto logits = head(norm(blocks->forward(bytes(text.slice(1, 0, -1)) + positions)));
    return torch::nn::functional::cross_entropy(logits.flatten(0, 1), text.slice(1, 1).flatten());
  }

  torch::nn::Embedding bytes;
  torch::Tensor positions;
  torch::nn::Sequential blocks;
  torch::nn::LayerNorm norm;
  torch::nn::Linear head;
};
TORCH_MODULE(Gpt);
