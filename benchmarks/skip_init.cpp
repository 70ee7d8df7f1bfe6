// How long it takes to build a GPT of 124M parameters, with and without SkipInit.
#include <benchmark/benchmark.h>
#include <slimgrad/skip_init.h>
#include <torch/nn.h>

#include <cstdint>
#include <optional>

namespace {

constexpr int64_t kVocabulary = 50257;
constexpr int64_t kContext = 1024;
constexpr int64_t kWidth = 768;
constexpr int kDepth = 12;

/// The layers of GPT-2 small, whose output layer reuses the token embedding.
torch::nn::ModuleList build_gpt() {
  using namespace torch::nn;
  const auto norm = [] { return LayerNorm(LayerNormOptions({kWidth})); };
  ModuleList gpt(Embedding(kVocabulary, kWidth), Embedding(kContext, kWidth));
  for (int i = 0; i < kDepth; ++i) {
    gpt->push_back(ModuleList(norm(), Linear(kWidth, 3 * kWidth), Linear(kWidth, kWidth), norm(),
                              Linear(kWidth, 4 * kWidth), Linear(4 * kWidth, kWidth)));
  }
  gpt->push_back(norm());
  return gpt;
}

void build(benchmark::State& state, bool skip) {
  std::optional<slimgrad::SkipInit> guard;
  if (skip) guard.emplace();
  for ([[maybe_unused]] const auto iteration : state) {
    torch::nn::ModuleList gpt = build_gpt();
    state.PauseTiming();  // counting and freeing aren't part of building
    int64_t parameters = 0;
    for (const at::Tensor& parameter : gpt->parameters()) parameters += parameter.numel();
    state.counters["parameters"] = static_cast<double>(parameters);
    gpt = nullptr;
    state.ResumeTiming();
  }
}

BENCHMARK_CAPTURE(build, plain, false)->Unit(benchmark::kMillisecond)->Iterations(3);
BENCHMARK_CAPTURE(build, skip_init, true)->Unit(benchmark::kMillisecond)->Iterations(3);

}  // namespace

BENCHMARK_MAIN();
