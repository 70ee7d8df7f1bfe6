#include <gtest/gtest.h>
#include <slimgrad/checkpointed_layer.h>
#include <torch/nn.h>

#include <memory>
#include <vector>

#include "checkpoint/as_plain.h"
#include "toolkit/error_text.h"

namespace slimgrad::checkpoint_testing {
namespace {

std::vector<int64_t> selected_of_six(const CheckpointConfig& config) {
  CheckpointedSequential chain(std::vector(6, &eight_sines), config);
  const Tensor y = chain(leaf({10}));
  std::vector<int64_t> selected;
  for (const CheckpointedLayer& layer : chain->layers()) {
    if (layer->get_stats().num_checkpoints == 1) selected.push_back(layer->layer_idx);
  }
  const int64_t count = std::ssize(selected);
  y.sum().backward();
  EXPECT_EQ(chain->get_stats(), (CheckpointStats{0, count, count * 7 * 40}));
  return selected;
}

TEST(CheckpointConfig, SelectsLayers) {
  using Indices = std::vector<int64_t>;
  EXPECT_EQ(selected_of_six({}), (Indices{0, 2, 4}));
  EXPECT_EQ(selected_of_six(CheckpointConfig::every_n(3)), (Indices{0, 3}));
  EXPECT_EQ(selected_of_six(CheckpointConfig::selective({1, 4})), (Indices{1, 4}));
  EXPECT_EQ(selected_of_six({.strategy = CheckpointStrategy::All, .cpu_offload = true}).size(), 6);
  EXPECT_EQ(selected_of_six(CheckpointConfig::none()), Indices{});
  EXPECT_TRUE(error_mentions([] { CheckpointConfig::every_n(0); }, "every_n: n is 0"));
  EXPECT_TRUE(error_mentions([] { CheckpointedLayer(eight_sines, -1, {}); }, "layer_idx is -1"));
}

TEST(CheckpointedLayer, IsAsPlainInAutogradAndByHand) {
  for (const auto& config : {CheckpointConfig::all(), CheckpointConfig::none()}) {
    for (const bool by_hand : {false, true}) {
      expect_as_plain(false, [&](Trial& trial) {
        auto block = trial.add(mlp());
        auto norm = trial.add(torch::nn::BatchNorm1d(8));
        const auto noise = [](const Tensor& h) { return torch::dropout(h, 0.3, true); };
        const Tensor x = leaf({4, 8});
        const Tensor grad_output = torch::randn({4, 8});
        CheckpointedSequential chain({block, norm, noise}, config);
        if (trial.reentrant && by_hand) return Tensors{chain(x.detach()), chain->backward(grad_output)};
        const Tensor y = trial.reentrant ? chain(x) : noise(norm(block->forward(x)));
        y.backward(grad_output);
        return Tensors{y, x.grad()};
      });
    }
  }
}

TEST(CheckpointedLayer, BackwardUsesUpTheLastForward) {
  for (const int64_t index : {0, 1}) {
    CheckpointedLayer layer([](const Tensor& x) { return x * x; }, index, CheckpointConfig::every_n(2));
    EXPECT_TRUE(error_mentions([&] { layer->backward(torch::ones({2})); }, "no forward"));
    layer(torch::zeros({5}));
    layer(torch::tensor({1.0F, 2.0F}));
    EXPECT_EQ(layer->get_stats(), (CheckpointStats{1 - index, 0, 0}));
    EXPECT_TRUE(error_mentions([&] { layer->backward(torch::ones({1})); }, "grad_output has shape [1]"));
    expect_same({layer->backward(torch::ones({2}))}, {torch::tensor({2.0F, 4.0F})});
    EXPECT_EQ(layer->get_stats(), (CheckpointStats{0, 1 - index, 0}));
    EXPECT_TRUE(error_mentions([&] { layer->backward(torch::ones({2})); }, "no forward"));
  }
}

TEST(CheckpointedLayer, MeasuresWhatItSaves) {
  auto block = mlp();
  CheckpointedLayer layer(block, 0);
  const Tensor x = leaf({100, 8});
  Tensors kept;
  const int64_t plain = StepBytes::of([&] { kept.push_back(block->forward(x * 1)); })->live;
  const int64_t checkpointed = StepBytes::of([&] { kept.push_back(layer(x * 1)); })->live;
  EXPECT_EQ(plain - checkpointed, 100 * 16 * 4);
  EXPECT_EQ(layer->get_stats().memory_saved_bytes, plain - checkpointed);
}

TEST(CheckpointedLayer, IsAModuleLikeAnyOther) {
  using torch::nn::Linear;
  torch::nn::Sequential model(CheckpointedLayer(Linear(8, 8), 0), CheckpointedSequential({mlp(), Linear(8, 2)}, {}));
  EXPECT_EQ(model->named_parameters().keys().front(), "0.forward_fn.weight");
  const auto twin = std::dynamic_pointer_cast<torch::nn::SequentialImpl>(model->clone());
  twin->to(torch::kDouble);
  twin->forward(torch::randn({3, 8}, torch::kDouble)).sum().backward();
  ASSERT_EQ(twin->parameters().size(), 8);
  for (const Tensor& weight : twin->parameters()) EXPECT_TRUE(weight.grad().defined());
  for (const Tensor& weight : model->parameters()) EXPECT_FALSE(weight.grad().defined());
}

}  // namespace
}  // namespace slimgrad::checkpoint_testing
