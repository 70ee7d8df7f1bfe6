#include "slimgrad/modules.h"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/autocast_mode.h>
#include <gtest/gtest.h>
#include <torch/nn.h>

#include <map>
#include <string>
#include <thread>

#include "slimgrad/precision.h"
#include "slimgrad/skip_init.h"
#include "toolkit/error_text.h"

namespace slimgrad {
namespace {

at::Tensor cpu_generator_state() {
  return at::detail::getDefaultCPUGenerator().get_state();
}

bool skips_fills_now() {
  const auto weight = torch::ones({2}, torch::requires_grad());
  return torch::nn::init::zeros_(weight).sum().item<float>() == 2;
}

TEST(SkipInit, TorchsLayersDrawNoRandomNumbers) {
  using namespace torch::nn;
  const at::Tensor before = cpu_generator_state();
  const SkipInit guard;
  const ModuleList layers(Linear(3, 4), Bilinear(2, 3, 4), Conv1d(2, 4, 3), Conv2d(2, 4, 3), ConvTranspose3d(2, 4, 3),
                          Embedding(EmbeddingOptions(5, 4).padding_idx(0)), EmbeddingBag(5, 4), RNN(3, 4), LSTM(3, 4),
                          GRUCell(3, 4), MultiheadAttention(MultiheadAttentionOptions(8, 2).add_bias_kv(true)),
                          Transformer(TransformerOptions(8, 2, 2, 2).dim_feedforward(16)));
  EXPECT_TRUE(torch::equal(cpu_generator_state(), before));
}

TEST(SkipInit, LeavesFactoriesBuffersAndCopiesAlone) {
  const SkipInit guard;
  const torch::NoGradGuard no_grad;
  torch::nn::BatchNorm1d norm(4);
  norm->running_var.fill_(5);
  norm->weight.copy_(torch::full({4}, 3.0));
  norm->reset_parameters();
  norm->weight.narrow(0, 0, 2).zero_();
  EXPECT_TRUE(torch::equal(norm->running_var, torch::ones({4})));
  EXPECT_TRUE(torch::equal(norm->weight, torch::full({4}, 3.0)));

  auto product = torch::ones({2, 2}, torch::requires_grad());
  torch::mm_out(product, torch::ones({2, 0}), torch::ones({0, 2}));  // a kernel that clears its output
  EXPECT_TRUE(torch::equal(product, torch::zeros({2, 2})));
}

TEST(SkipInit, NestsAndIsPerThread) {
  {
    const SkipInit outer;
    {
      const SkipInit inner;
    }
    EXPECT_THROW(torch::ones({2}).view({3}), c10::Error);
    EXPECT_TRUE(skips_fills_now());
    std::thread([] { EXPECT_FALSE(skips_fills_now()); }).join();
  }
  EXPECT_FALSE(skips_fills_now());
}

TEST(ModuleHelpers, LookAtParametersThenBuffers) {
  const auto module = std::make_shared<torch::nn::Module>();
  EXPECT_EQ(get_module_device(module), std::nullopt);
  module->register_buffer("steps", torch::empty({1}, torch::dtype(at::kLong).device(at::kMeta)));
  EXPECT_EQ(get_module_device(*module), at::Device(at::kMeta));
  EXPECT_EQ(get_module_dtype(module), std::nullopt);
  module->register_buffer("scale", torch::empty({1}, at::kHalf));
  module->register_parameter("codes", torch::empty({1}, at::kChar), false);
  EXPECT_EQ(get_module_device(module), at::Device(at::kCPU));
  EXPECT_EQ(get_module_dtype(module), at::kHalf);
  module->register_parameter("weight", torch::empty({1}, at::kFloat8_e4m3fn), false);
  EXPECT_EQ(get_module_dtype(module), at::kFloat8_e4m3fn);
  EXPECT_EQ(get_module_dtype(torch::nn::Linear(1, 1)), at::kFloat);
}

TEST(PromoteDtype, RaisesArgumentsAndRestoresResults) {
  const auto f = promote_dtype([](const at::Tensor& x, const std::vector<at::Tensor>& rest, int& calls) {
    EXPECT_EQ(x.scalar_type(), at::kFloat);
    EXPECT_EQ(rest[0].scalar_type(), at::kFloat);
    EXPECT_EQ(rest[1].scalar_type(), at::kLong);
    return std::tuple(x.softmax(0), rest[1], ++calls);
  });
  const auto x = torch::randn({33}, torch::dtype(at::kHalf).requires_grad(true));
  int calls = 0;
  const auto [y, index, count] = f(x, std::vector{torch::empty({1}, at::kFloat8_e5m2), torch::arange(2)}, calls);
  const auto plain = x.to(at::kFloat).softmax(0).to(at::kHalf);
  EXPECT_EQ(y.scalar_type(), at::kHalf);
  EXPECT_EQ(index.scalar_type(), at::kLong);
  EXPECT_EQ(calls, 1);
  EXPECT_TRUE(torch::equal(y, plain));
  EXPECT_TRUE(torch::equal(torch::autograd::grad({y[0]}, {x})[0], torch::autograd::grad({plain[0]}, {x})[0]));

  EXPECT_EQ(promote_dtype(torch::nn::Linear(33, 1))(x).scalar_type(), at::kHalf);
  EXPECT_THROW(promote_dtype([] {}, at::kInt), c10::ValueError);
}

TEST(AutocastGuard, NestsAndRestores) {
  torch::nn::Linear linear(4, 4);
  const auto result_type = [&] { return linear(torch::ones({1, 4})).scalar_type(); };
  {
    const AutocastGuard outer(at::kCPU);
    EXPECT_EQ(result_type(), at::kBFloat16);
    {
      const AutocastGuard other_type(at::kCPU, at::kHalf);
      EXPECT_EQ(result_type(), at::kHalf);
      const AutocastGuard off(at::kCPU, std::nullopt, /*enabled=*/false);
      EXPECT_EQ(result_type(), at::kFloat);
    }
    EXPECT_EQ(result_type(), at::kBFloat16);
  }
  EXPECT_EQ(result_type(), at::kFloat);
  EXPECT_THROW(const AutocastGuard guard(at::kCPU, at::kLong), c10::ValueError);
  EXPECT_THROW(const AutocastGuard guard(at::kMeta), c10::ValueError);
  EXPECT_FALSE(at::autocast::is_autocast_enabled(at::kCPU));
}

TEST(AutocastGuard, SeesWeightsThatChangedSinceTheLastOne) {
  torch::nn::Linear linear(torch::nn::LinearOptions(1, 1).bias(false));
  for (const float value : {1.0F, 2.0F}) {
    torch::nn::init::constant_(linear->weight, value);
    const AutocastGuard guard(at::kCPU);
    EXPECT_EQ(linear(torch::ones({1, 1})).item<float>(), value);
  }
}

struct EchoModule : torch::nn::Module {
  using Named = std::map<std::string, std::optional<at::Tensor>>;
  std::tuple<at::Tensor, Named, std::string> forward(const at::Tensor& x, const Named& named,
                                                     const std::string& text = "default") {
    return {x, named, text};
  }
};

TEST(AutoDeviceModule, MovesNestedTensorsAndPassesTheRestOn) {
  AutoDeviceModule echo(std::make_shared<EchoModule>(), at::kMeta);
  const EchoModule::Named named{{"mask", torch::ones({1})}, {"cache", std::nullopt}};
  const auto [x, moved, text] = echo(torch::ones({1}), named, "text");
  EXPECT_TRUE(x.is_meta());
  EXPECT_TRUE(moved.at("mask")->is_meta());
  EXPECT_TRUE(named.at("mask")->is_cpu());
  EXPECT_EQ(text, "text");
  echo->set_device(at::kCPU);
  EXPECT_TRUE(std::get<0>(echo->forward(torch::ones({1}), named)).is_cpu());
}

TEST(AutoDeviceModule, FollowsItsParentAndClones) {
  AutoDeviceModule child(torch::nn::Identity(), at::kCPU);
  torch::nn::Sequential parent(child);
  parent->to(at::kMeta);
  parent->to(at::kDouble);
  EXPECT_TRUE(child->device.is_meta());
  EXPECT_TRUE(parent->forward(torch::ones({1})).is_meta());

  AutoDeviceModule model(torch::nn::Sequential(torch::nn::Linear(2, 3)), at::kCPU);
  const auto copy = std::dynamic_pointer_cast<decltype(model)::Impl>(model->clone());
  const auto x = torch::randn({2});
  EXPECT_TRUE(torch::equal(copy->forward(x), model(x)));
  EXPECT_EQ(copy->named_parameters().keys(), (std::vector<std::string>{"module.0.weight", "module.0.bias"}));
  EXPECT_FALSE(copy->parameters()[0].is_alias_of(model->parameters()[0]));
  EXPECT_TRUE(copy->parameters()[0].is_same(copy->module->parameters()[0]));
}

TEST(AutoDeviceModule, NamesADeviceThatDoesNotExist) {
  EXPECT_TRUE(error_mentions([] { AutoDeviceModule(torch::nn::ReLU(), at::Device("cuda:99")); },
                             "AutoDeviceModule: the device 'cuda:99' doesn't exist"));
}

}  // namespace
}  // namespace slimgrad
