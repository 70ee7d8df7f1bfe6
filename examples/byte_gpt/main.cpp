// Trains a byte-level GPT twice: plain, and then within half of plain's peak.
//
//     byte_gpt [FILE [STEPS]]
#include <slimgrad/scope.h>
#include <torch/optim/adamw.h>

#include <charconv>
#include <chrono>
#include <cstdio>

#include "gpt.h"
#include "progress_bar.h"
#include "text.h"

namespace {

constexpr GptSize kSize;
constexpr int64_t kBatch = 16;
constexpr int64_t kDefaultSteps = 120;

struct Run {
  int64_t peak_bytes = 0;
  double seconds_per_step = 0;
  double first_loss = 0;
  double last_loss = 0;
  torch::Tensor weights;
};

torch::Tensor sample_batch(const torch::Tensor& text) {
  const auto starts = torch::randint(text.numel() - kSize.context, {kBatch, 1}, torch::kLong);
  return text.index({starts + torch::arange(kSize.context + 1)}).to(torch::kLong);
}

/// Without a budget, the scope is paused: it changes nothing, and only measures the peak.
Run train(const std::string& label, const torch::Tensor& text, int64_t steps, std::optional<int64_t> budget_bytes) {
  torch::manual_seed(0);
  Gpt model(kSize);
  torch::optim::AdamW optimizer(model->parameters(), 3e-3);
  const slimgrad::Scope scope({.budget_bytes = budget_bytes});
  std::optional<slimgrad::Paused> plain;
  if (!budget_bytes) plain.emplace();

  Run run;
  ProgressBar bar(label, steps);
  const auto start = std::chrono::steady_clock::now();
  for (int64_t step = 1; step <= steps; ++step) {
    const auto batch = sample_batch(text);
    optimizer.zero_grad();
    scope.run([&] {
      const auto loss = model(batch);
      loss.backward();
      run.last_loss = loss.item<double>();
    });
    optimizer.step();
    if (step == 1) run.first_loss = run.last_loss;
    bar.update(step, "loss " + std::to_string(run.last_loss).substr(0, 5));
  }
  bar.finish();
  run.seconds_per_step =
      std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count() / static_cast<double>(steps);
  run.peak_bytes = scope.stats(/*worst=*/true).peak_bytes;
  run.weights = torch::nn::utils::parameters_to_vector(model->parameters()).detach();
  return run;
}

torch::Tensor load_text(const char* path) {
  std::string text = path != nullptr ? read_file(path) : read_repository();
  const std::string name = path != nullptr ? path : "the repository";
  if (text.empty()) throw std::runtime_error(name + " is empty");
  if (std::ssize(text) <= kSize.context) {
    throw std::runtime_error(
        c10::str(name, " is too short: it has ", text.size(), " bytes, and one sample takes ", kSize.context + 1));
  }
  std::printf("Training on %s of text from %s\n", slimgrad::format_bytes(std::ssize(text)).c_str(), name.c_str());
  return torch::from_blob(text.data(), {std::ssize(text)}, torch::kByte).clone();
}

int64_t parse_steps(std::string_view text) {
  int64_t steps = 0;
  if (std::from_chars(text.begin(), text.end(), steps).ptr != text.end() || steps < 1) {
    throw std::runtime_error(c10::str("the number of steps must be a positive integer, not \"", text, "\""));
  }
  return steps;
}

void print_row(const char* label, const Run& run, const Run& plain) {
  std::printf("%-9s %10s  %4.2fx  %7.0f ms  %4.2fx   %.3f -> %.3f\n", label,
              slimgrad::format_bytes(run.peak_bytes).c_str(),
              static_cast<double>(run.peak_bytes) / static_cast<double>(plain.peak_bytes), 1000 * run.seconds_per_step,
              run.seconds_per_step / plain.seconds_per_step, run.first_loss, run.last_loss);
}

}  // namespace

int main(int argc, char** argv) {
  try {
    const int64_t steps = argc > 2 ? parse_steps(argv[2]) : kDefaultSteps;
    const auto text = load_text(argc > 1 ? argv[1] : nullptr);
    const Run plain = train("plain   ", text, steps, std::nullopt);
    const Run slim = train("slimgrad", text, steps, plain.peak_bytes / 2);

    std::printf("\n%-9s %17s  %17s   %s\n", "", "peak", "time per step", "loss");
    print_row("plain", plain, plain);
    print_row("slimgrad", slim, plain);
    const bool identical = torch::equal(plain.weights, slim.weights);
    std::printf("final weights identical: %s\n", identical ? "yes" : "NO");
    return identical ? 0 : 1;
  } catch (const c10::Error& error) {
    std::fprintf(stderr, "byte_gpt: %s\n", error.what_without_backtrace());
    return 2;
  } catch (const std::exception& error) {
    std::fprintf(stderr, "byte_gpt: %s\n", error.what());
    return 2;
  }
}
