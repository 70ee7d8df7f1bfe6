#include "slimgrad/layers.h"

#include <gtest/gtest.h>
#include <torch/nn.h>
#include <torch/serialize.h>

#include <sstream>
#include <vector>

#include "toolkit/error_text.h"

namespace slimgrad {
namespace {

/// Two steps' results and gradients in each mode, then the layer's buffers.
template <typename Layer>
std::vector<at::Tensor> everything_after(Layer& layer, at::IntArrayRef shape) {
  torch::manual_seed(1);
  std::vector<at::Tensor> seen;
  for (const bool training : {true, true, false}) {
    layer->train(training);
    auto inputs = layer->parameters();
    inputs.push_back(torch::randn(shape, torch::requires_grad()));
    const at::Tensor y = layer->forward(inputs.back() * 1);
    seen.push_back(y);
    for (const at::Tensor& grad : torch::autograd::grad({y}, inputs, {torch::randn_like(y)})) seen.push_back(grad);
  }
  for (const at::Tensor& buffer : layer->buffers()) seen.push_back(buffer);
  return seen;
}

void expect_all_equal(const std::vector<at::Tensor>& ours, const std::vector<at::Tensor>& plain) {
  ASSERT_EQ(ours.size(), plain.size());
  for (size_t i = 0; i < ours.size(); ++i) EXPECT_TRUE(torch::equal(ours[i], plain[i])) << "tensor " << i;
}

template <typename Ours, typename Options>
void expect_like_libtorch(const Options& options, at::IntArrayRef shape) {
  torch::manual_seed(0);
  Ours ours(options);
  torch::manual_seed(0);
  const auto plain = std::make_shared<typename Ours::Impl::Plain>(options);
  SCOPED_TRACE(c10::str(*ours));
  expect_all_equal(everything_after(ours, shape), everything_after(plain, shape));
}

torch::nn::Sequential small_convnet() {
  using namespace torch::nn;
  return {{"conv", Conv2d(3, 8, 3)},  {"norm", BatchNorm2d(8)},         {"relu", ReLU()},   {"pool", MaxPool2d(2)},
          {"dropout", Dropout(0.13)}, {"up", ConvTranspose2d(8, 2, 2)}, {"flat", Flatten()}};
}

TEST(Layers, ConvolutionsEqualLibTorchs) {
  for (const auto& mode : std::vector<nn::Conv2dOptions::padding_mode_t>{torch::kZeros, torch::kReflect,
                                                                         torch::kReplicate, torch::kCircular}) {
    expect_like_libtorch<nn::Conv1d>(nn::Conv1dOptions(4, 6, 3).padding(torch::kSame).padding_mode(mode), {4, 7});
    expect_like_libtorch<nn::Conv2d>(nn::Conv2dOptions(4, 6, 3).padding({1, 2}).stride(2).padding_mode(mode),
                                     {2, 4, 7, 6});
    expect_like_libtorch<nn::Conv3d>(nn::Conv3dOptions(4, 6, 2).groups(2).dilation(2).bias(false).padding_mode(mode),
                                     {2, 4, 7, 6, 5});
  }
  expect_like_libtorch<nn::ConvTranspose1d>(nn::ConvTranspose1dOptions(4, 6, 3).groups(2).dilation(2), {4, 7});
  expect_like_libtorch<nn::ConvTranspose2d>(nn::ConvTranspose2dOptions(4, 6, 3).stride(2).padding(1).output_padding(1),
                                            {2, 4, 7, 6});
  expect_like_libtorch<nn::ConvTranspose3d>(nn::ConvTranspose3dOptions(4, 6, 2).bias(false), {2, 4, 3, 4, 5});
}

TEST(Layers, TheRestEqualLibTorchs) {
  expect_like_libtorch<nn::BatchNorm1d>(nn::BatchNorm1dOptions(4).momentum(std::nullopt), {5, 4});
  expect_like_libtorch<nn::BatchNorm2d>(nn::BatchNorm2dOptions(4).affine(false).eps(0.1), {2, 4, 3, 3});
  expect_like_libtorch<nn::BatchNorm3d>(nn::BatchNorm3dOptions(4).track_running_stats(false), {2, 4, 3, 3, 2});
  expect_like_libtorch<nn::MaxPool1d>(nn::MaxPool1dOptions(3), {4, 11});
  expect_like_libtorch<nn::MaxPool2d>(nn::MaxPool2dOptions(3).stride(2).padding(1).ceil_mode(true), {2, 4, 7, 6});
  expect_like_libtorch<nn::MaxPool3d>(nn::MaxPool3dOptions(2).dilation(2), {2, 4, 7, 6, 5});
  for (const bool inplace : {false, true}) {
    expect_like_libtorch<nn::ReLU>(nn::ReLUOptions(inplace), {3, 37});
    expect_like_libtorch<nn::Dropout>(nn::DropoutOptions(0.13).inplace(inplace), {3, 37});
  }
  const auto x = torch::randn({1, 2, 6, 6}, torch::requires_grad());
  EXPECT_TRUE(torch::equal(std::get<1>(nn::MemSaveMaxPool2d(2)->forward_with_indices(x)),
                           std::get<1>(torch::nn::MaxPool2d(2)->forward_with_indices(x))));
}

TEST(Layers, TakeAnOutputSizeAndNameWrongShapes) {
  nn::ConvTranspose2d up(nn::ConvTranspose2dOptions(2, 2, 3).stride(2).dilation(2));
  const auto x = torch::randn({1, 2, 4, 4});
  const auto plain = torch::conv_transpose2d(x, up->weight, up->bias, 2, 0, {1, 0}, 1, 2);
  EXPECT_TRUE(torch::equal(up->forward(x, plain.sizes()), plain));
  EXPECT_TRUE(torch::equal(up->forward(x, plain.sizes().slice(2)), plain));
  EXPECT_TRUE(error_mentions([&] { up->forward(x, x.sizes()); }, "In place of 4, choose from 11 to 12"));
  EXPECT_TRUE(error_mentions([&] { nn::BatchNorm3d(2)->forward(x); }, "BatchNorm3d: the input has the shape [1, 2, 4"));
}

TEST(Layers, ClonePrintAndLoadLikeLibTorchs) {
  nn::Conv2d ours(1, 2, 3);
  const torch::nn::Conv2d plain(1, 2, 3);
  std::stringstream file;
  torch::save(plain, file);
  torch::load(ours, file);
  const auto copy = torch::nn::Sequential(ours, nn::ReLU(), nn::Dropout())->clone()->children().front();
  ASSERT_NE(copy->as<nn::Conv2d>(), nullptr);
  EXPECT_TRUE(torch::equal(copy->as<torch::nn::Conv2d>()->weight, plain->weight));
  EXPECT_FALSE(copy->parameters()[0].is_alias_of(ours->weight));
  EXPECT_EQ(c10::str(*copy), "slimgrad::nn::Conv2d(1, 2, kernel_size=[3, 3], stride=[1, 1])");
}

TEST(Conversion, SharesParametersAndKeepsNames) {
  auto model = small_convnet();
  model[1]->eval();
  auto converted = convert_to_memory_saving(model, {.relu = false});
  EXPECT_EQ(converted->named_children().keys(), model->named_children().keys());
  EXPECT_TRUE(converted[0]->as<nn::Conv2d>()->weight.is_same(model->parameters()[0]));
  EXPECT_FALSE(converted[1]->as<nn::BatchNorm2d>()->is_training());
  EXPECT_EQ(converted[2]->as<nn::ReLU>(), nullptr);
  EXPECT_EQ(model[0]->as<nn::Conv2d>(), nullptr);
  EXPECT_NE(convert_to_memory_saving(torch::nn::AnyModule(torch::nn::ReLU())).ptr()->as<nn::ReLU>(), nullptr);
}

TEST(Conversion, ClonesOnRequest) {
  auto model = small_convnet();
  auto converted = nn::convert_to_memory_saving(model, {.clone_params = true});
  EXPECT_FALSE(converted->parameters()[0].is_alias_of(model->parameters()[0]));
  expect_all_equal(everything_after(converted, {2, 3, 8, 8}), everything_after(model, {2, 3, 8, 8}));
  model->parameters()[0].set_requires_grad(false);
  EXPECT_FALSE(convert_to_memory_saving(model, {.clone_params = true})->parameters()[0].requires_grad());
}

TEST(Conversion, AFrozenNetworkLetsGoOfItsInput) {
  auto model = small_convnet();
  for (const at::Tensor& parameter : model->parameters()) parameter.set_requires_grad(false);
  const auto holds_input = [](torch::nn::Sequential network) {
    at::Tensor x = torch::randn({2, 3, 8, 8}, torch::requires_grad()) + 1;
    const auto storage = x.storage().getWeakStorageImpl();
    x = network->forward(x);
    return !storage.expired();
  };
  EXPECT_TRUE(holds_input(model));
  EXPECT_FALSE(holds_input(convert_to_memory_saving(model)));
}

}  // namespace
}  // namespace slimgrad
