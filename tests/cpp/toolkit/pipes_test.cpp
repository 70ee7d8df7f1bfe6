#include "slimgrad/pipes.h"

#include <gtest/gtest.h>
#include <torch/cuda.h>
#include <torch/data.h>
#include <torch/nn.h>

#include <cmath>
#include <sstream>
#include <string>
#include <vector>

#include "slimgrad/device.h"
#include "slimgrad/steps.h"
#include "toolkit/error_text.h"

namespace slimgrad {
namespace {

struct AppendLetter final : Operation {
  explicit AppendLetter(char value) : letter(value) {}
  c10::IValue forward(const c10::IValue& data) override { return data.toStringRef() + letter; }
  char letter;
};

struct RecordValues final : Operation {
  c10::IValue forward(const c10::IValue& data) override { return seen.emplace_back(data); }
  std::vector<c10::IValue> seen;
};

struct EchoStep final : steps::Train<torch::nn::Identity, c10::IValue> {
  EchoStep() : Train(nullptr) {}
  c10::IValue forward(torch::nn::Identity& /*module*/, const c10::IValue& sample) override { return sample; }
};

template <template <typename...> typename Kind>
struct LossStep final : Kind<torch::nn::Linear, at::Tensor, std::tuple<at::Tensor, at::Tensor>> {
  LossStep() : Kind<torch::nn::Linear, at::Tensor, std::tuple<at::Tensor, at::Tensor>>(torch::nn::MSELoss()) {}
  std::tuple<at::Tensor, at::Tensor> forward(torch::nn::Linear& module, const at::Tensor& sample) override {
    return {this->criterion(module(sample), sample), sample.sum()};
  }
};

TEST(Pipes, ChainsRunLeftToRightHoweverTheyGroup) {
  const AppendLetter a('a');
  const Chain ab = a | AppendLetter('b');
  EXPECT_EQ((ab | a)("").toStringRef(), "aba");
  EXPECT_EQ((a | (a | ab))("").toStringRef(), "aaab");
  EXPECT_EQ((ab | [](const c10::IValue& text) { return text.toStringRef() + "!"; })("").toStringRef(), "ab!");
}

TEST(Pipes, EachStatementAddsOneBranch) {
  EchoStep step;
  RecordValues first;
  RecordValues second;
  step | AppendLetter('a') | first;
  step | (AppendLetter('b') | second);
  torch::nn::Identity module;
  EXPECT_EQ(step(module, "x").toStringRef(), "x");
  EXPECT_EQ(first.seen, std::vector<c10::IValue>{"xa"});
  EXPECT_EQ(second.seen, std::vector<c10::IValue>{"xb"});
}

TEST(Pipes, Select) {
  const c10::IValue data = std::tuple(1, 2, 3);
  EXPECT_EQ(Select(-1)(data).toInt(), 3);
  EXPECT_EQ(Select({{"b", 1}, {"a", 0}})(data), c10::IValue(std::tuple(2, 1)));
  EXPECT_TRUE(error_mentions([&] { Select("accuracy", 3)(data); }, "Select: accuracy=3 is out of range"));
  EXPECT_TRUE(error_mentions([&] { Select(0)(1.5); }, "Select: can't select from a Double"));
}

TEST(Pipes, AnIterationYieldsResultsAndLogsOnceAPass) {
  torch::nn::Linear model(2, 2);
  model->eval();
  std::ostringstream log;
  iterations::Train epoch(LossStep<steps::Train>(), model, std::vector{torch::ones({2}), torch::zeros({2})});
  epoch | Select("total", 1) | device::CPU() | accumulators::List() | callbacks::Logger("Total", log);
  for ([[maybe_unused]] const auto& cut_short : epoch()) break;
  for (const auto& [loss, total] : epoch()) {
    EXPECT_TRUE(loss.requires_grad());
    EXPECT_EQ(log.str(), "");
  }
  EXPECT_EQ(log.str(), "Total: [2, 0]\n");
  EXPECT_TRUE(model->is_training());
  EXPECT_FALSE(model->weight.grad().defined());
}

TEST(Pipes, TrainingResumesInTrainingModeAfterAValidation) {
  torch::nn::Linear model(2, 2);
  const std::vector data{torch::ones({2}), torch::zeros({2})};
  iterations::Train epoch(LossStep<steps::Train>(), model, data);
  iterations::Eval validation(LossStep<steps::Eval>(), model, data);
  for ([[maybe_unused]] const auto& result : epoch()) {
    EXPECT_TRUE(model->is_training());
    for ([[maybe_unused]] const auto& score : validation()) EXPECT_FALSE(model->is_training());
  }
}

TEST(Pipes, EvaluationTurnsGradientsOffOnlyInsideTheStep) {
  torch::nn::Linear model(2, 2);
  LossStep<steps::Eval> step;
  const auto loader = torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(
      torch::data::datasets::TensorDataset(torch::ones({6, 2}))
          .map(torch::data::transforms::Stack<torch::data::TensorExample>()),
      2);
  iterations::Eval epoch([&](auto& module, const auto& batch) { return step(module, batch.data); }, model, *loader);
  accumulators::Sum total;
  epoch | Select(1) | total;
  for (const auto& [loss, sum] : epoch()) {
    EXPECT_FALSE(loss.requires_grad());
    EXPECT_TRUE(torch::GradMode::is_enabled());
  }
  EXPECT_EQ(total.calculate().toTensor().item<float>(), 12);
  EXPECT_FALSE(model->is_training());
}

TEST(Pipes, AccumulatorsKeepNoGraphAndDoNotStall) {
  const auto one = torch::ones({}, torch::dtype(at::kBFloat16).requires_grad(true));
  accumulators::List list;
  accumulators::Sum sum;
  accumulators::Mean mean;
  EXPECT_TRUE(std::isnan(mean.calculate().toDouble()));
  list(std::tuple(one * 1, "name"));
  for (int i = 0; i < 300; ++i) {
    sum(one * 1);
    mean(i);
  }
  EXPECT_FALSE(list.calculate().toListRef()[0].toTupleRef().elements()[0].toTensor().requires_grad());
  EXPECT_FALSE(sum.calculate().toTensor().requires_grad());
  EXPECT_EQ(sum.calculate().toTensor().item<float>(), 300);
  EXPECT_EQ(mean.calculate().toDouble(), 149.5);
  EXPECT_TRUE(error_mentions([&] { sum(std::tuple(1, 2)); }, "Sum: can't add up a Tuple"));
}

TEST(DeviceCasts, KeepTypesAndLeaveTheOriginalAlone) {
  const device::Device to_meta("meta");
  const auto x = torch::ones({2, 3});
  EXPECT_TRUE(to_meta(x).is_meta());
  EXPECT_TRUE(to_meta.forward(std::pair(std::array{x}, 3)).first[0].is_meta());
  EXPECT_TRUE(to_meta(torch::data::Example<>(x, x)).target.is_meta());

  c10::Dict<std::string, c10::List<at::Tensor>> dict;
  dict.insert("x", c10::List<at::Tensor>({x}));
  EXPECT_TRUE(to_meta(dict).at("x").get(0).is_meta());
  EXPECT_TRUE(dict.at("x").get(0).is_cpu());

  const auto packed = to_meta(torch::nn::utils::rnn::pack_sequence({x, x}, /*enforce_sorted=*/false));
  EXPECT_TRUE(packed.data().is_meta() && packed.sorted_indices().is_meta() && packed.batch_sizes().is_cpu());

  struct Box {
    [[nodiscard]] std::string to(at::Device target) const { return "on " + target.str(); }
  };
  EXPECT_EQ(to_meta(Box()), "on meta");
}

TEST(DeviceCasts, ApplyAMemoryFormatWhereItFits) {
  const auto [images, labels] =
      device::CPU(at::MemoryFormat::ChannelsLast)(std::tuple(torch::ones({2, 3, 4, 5}), torch::arange(2)));
  EXPECT_TRUE(images.is_contiguous(at::MemoryFormat::ChannelsLast));
  EXPECT_TRUE(torch::equal(labels, torch::arange(2)));
  EXPECT_TRUE(device::CPU(at::MemoryFormat::Contiguous)(torch::ones({2, 3}).t()).is_contiguous());
}

TEST(DeviceCasts, NameADeviceThatDoesNotExist) {
  EXPECT_TRUE(error_mentions([] { device::Device("gpu"); }, "Device: the device 'gpu' doesn't exist"));
  EXPECT_TRUE(error_mentions([] { device::CUDA(99)(torch::ones({1})); }, "CUDA: the device 'cuda:99' doesn't exist"));
  EXPECT_TRUE(error_mentions([] { device::CUDA(256); }, "CUDA: the device 'cuda:256' doesn't exist"));
  if (!torch::cuda::is_available()) {
    EXPECT_TRUE(error_mentions([] { device::CUDA(-1)(torch::ones({1})); }, "CUDA is not available"));
  }
}

}  // namespace
}  // namespace slimgrad
