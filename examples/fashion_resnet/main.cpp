// Trains a small ResNet on Fashion-MNIST with slimgrad's layers, checkpointing, device helpers and pipes.
#include <slimgrad/slimgrad.h>
#include <torch/cuda.h>
#include <torch/optim.h>
#include <torch/serialize.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <cstdio>
#include <iostream>
#include <limits>
#include <sstream>
#include <string>
#include <tuple>
#include <vector>

#include "dataset.h"
#include "progress_bar.h"
#include "resnet.h"

namespace {

constexpr int64_t kBatchSize = 128;
constexpr double kPeakLearningRate = 0.005;

struct Options {
  std::string folder = "/usr/share/datasets/fashion-mnist";
  int epochs = 3;
};

using Model = slimgrad::AutoDeviceModule<ResNet>;

/// A batch's mean loss, and how many of its images were classified correctly.
using Scores = std::tuple<torch::Tensor, torch::Tensor>;

/// `Kind` is `slimgrad::steps::Train` or `Eval`.
template <template <typename...> typename Kind>
struct ClassifyStep final : Kind<Model, Batch, Scores> {
  explicit ClassifyStep(torch::Device where) : Kind<Model, Batch, Scores>(torch::nn::CrossEntropyLoss(), where) {}

  Scores forward(Model& model, const Batch& batch) override {
    const torch::Tensor logits = model(batch.data);  // the model fetches its own input
    const torch::Tensor labels = batch.target.to(this->device);
    return {this->criterion(logits, labels), logits.argmax(1).eq(labels).sum()};
  }
};

/// Rises for the first fifth of training, then falls to zero.
double learning_rate_at(double progress) {
  return kPeakLearningRate * std::min(progress / 0.2, (1 - progress) / 0.8);
}

void train(Model& model, const FashionMnist& data, int epochs) {
  using namespace slimgrad;
  torch::optim::AdamW optimizer(model->parameters());
  for (int number = 0; number < epochs; ++number) {
    const std::vector<Batch> batches = data.shuffled_batches(kBatchSize);
    const auto total = static_cast<int64_t>(batches.size());
    ProgressBar bar(c10::str("epoch ", number + 1, "/", epochs), total);

    iterations::Train epoch(ClassifyStep<steps::Train>(model->device), model, batches);
    epoch | Select("loss", 0) | device::CPU() | accumulators::Mean() |
        [&](const c10::IValue& /*mean*/) { bar.finish(); } | callbacks::Logger("mean loss", std::cout);

    int64_t done = 0;
    for (const auto& [loss, correct] : epoch()) {
      const double progress = (number + (static_cast<double>(done) + 0.5) / static_cast<double>(total)) / epochs;
      optimizer.param_groups().front().options().set_lr(learning_rate_at(progress));
      optimizer.zero_grad();
      loss.backward();
      optimizer.step();
      bar.update(++done, c10::str("loss ", loss.item<float>()));
    }
  }
}

double accuracy(Model& model, const FashionMnist& data) {
  using namespace slimgrad;
  iterations::Eval pass(ClassifyStep<steps::Eval>(model->device), model, data.shuffled_batches(kBatchSize));
  accumulators::Sum correct;
  pass | Select("correct", 1) | device::CPU() | correct;
  for ([[maybe_unused]] const Scores& scores : pass()) continue;
  return correct.calculate().toTensor().item<double>() / static_cast<double>(data.size());
}

/// What a program that serves the model does: the weights are about to be loaded, so it doesn't initialise them.
Model load_model(std::istream& weights, torch::Device device) {
  const slimgrad::SkipInit skip_init;
  Model model(ResNet(kClasses), device);
  torch::load(model, weights, device);
  return model;
}

void run(const Options& options) {
  const FashionMnist training_set(options.folder, "train");
  const FashionMnist test_set(options.folder, "t10k");
  const torch::Device device = torch::cuda::is_available() ? torch::kCUDA : torch::kCPU;

  torch::manual_seed(0);
  Model model(ResNet(kClasses), device);
  std::cout << "training on " << training_set.size() << " images, on " << *slimgrad::get_module_device(model) << '\n';
  train(model, training_set, options.epochs);

  std::stringstream weights;
  torch::save(model, weights);
  Model loaded = load_model(weights, device);
  std::printf("test accuracy: %.2f%%\n", 100 * accuracy(loaded, test_set));
}

}  // namespace

int main(int argc, char** argv) {
  try {
    Options options;
    CLI::App app("Trains a small ResNet on Fashion-MNIST.");
    app.option_defaults()->always_capture_default();
    app.add_option("folder", options.folder, "The folder with the four IDX files, gzipped or not");
    app.add_option("--epochs", options.epochs)->check(CLI::Range(1, std::numeric_limits<int>::max()));
    CLI11_PARSE(app, argc, argv);
    run(options);
    return 0;
  } catch (const std::exception& error) {
    std::cerr << "fashion_resnet: " << error.what() << '\n';
    return 1;
  }
}
