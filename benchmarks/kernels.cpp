// Forward plus backward of each memory-saving operation beside PyTorch's, and bit packing beside memcpy.
#include <ATen/Parallel.h>
#include <benchmark/benchmark.h>
#include <slimgrad/functional.h>
#include <torch/autograd.h>
#include <torch/nn/functional.h>

#include <cstring>
#include <functional>
#include <string>
#include <utility>

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "kernels/bits.h"
#include "torch/parallel.h"

namespace {

namespace plain = torch::nn::functional;
namespace slim = slimgrad::nn::functional;

constexpr int kWarmUpSteps = 5;  // the heap takes a few to stop growing

using Operation = std::function<at::Tensor(const at::Tensor&)>;

// The rate that is reported is that of `input`'s bytes.
void add_benchmark(const std::string& name, const at::Tensor& input, std::function<void()> step) {
  const auto bytes = static_cast<int64_t>(input.nbytes());
  const auto run = [bytes, step = std::move(step)](benchmark::State& state) {
    at::set_num_threads(static_cast<int>(state.range(0)));
    for (int i = 0; i < kWarmUpSteps; ++i) step();
    for ([[maybe_unused]] auto _ : state) step();
    state.SetBytesProcessed(state.iterations() * bytes);
  };
  benchmark::RegisterBenchmark(name.c_str(), run)
      ->ArgName("threads")
      ->Arg(1)
      ->Arg(2)
      ->UseRealTime()
      ->Unit(benchmark::kMillisecond);
}

void compare(const std::string& name, const at::Tensor& values, const Operation& torchs, const Operation& ours) {
  const at::Tensor input = values.detach().requires_grad_();
  const at::Tensor grad = torch::randn_like(torchs(values));
  for (const auto& [suffix, operation] : {std::pair{"/torch", torchs}, std::pair{"/slimgrad", ours}}) {
    add_benchmark(name + suffix, input, [input, grad, operation = operation] {
      benchmark::DoNotOptimize(torch::autograd::grad({operation(input)}, {input}, {grad}));
    });
  }
}

// The same call in both namespaces, on an input `x`.
#define COMPARE(name, input, call) \
  compare(                         \
      name, input, [=](const at::Tensor& x) { return plain::call; }, [=](const at::Tensor& x) { return slim::call; })

void compare_packing(const std::string& name, const at::Tensor& input) {
  add_benchmark(name + "/memcpy", input, [input, copy = torch::zeros_like(input)] {
    const auto* from = static_cast<const char*>(input.const_data_ptr());
    auto* to = static_cast<char*>(copy.mutable_data_ptr());
    slimgrad::detail::parallel_for(
        static_cast<int64_t>(input.nbytes()), int64_t{128} * 1024,
        [&](int64_t begin, int64_t end) { std::memcpy(to + begin, from + begin, end - begin); });
  });
  add_benchmark(name + "/slimgrad", input,
                [input] { benchmark::DoNotOptimize(slimgrad::detail::pack_positive(input)); });
}

void add_all() {
  const auto stem_pool = plain::MaxPool2dFuncOptions(3).stride(2).padding(1);
  for (const auto& [type, dtype] : {std::pair{"/float32", at::kFloat}, std::pair{"/bfloat16", at::kBFloat16}}) {
    const std::string suffix = type;
    const at::Tensor stem = torch::randn({8, 64, 112, 112}, dtype);  // of a ResNet
    const at::Tensor small = torch::randn({8, 128, 14, 14}, dtype);
    for (const auto& [size, input] : {std::pair{"/large", stem}, std::pair{"/small", small}}) {
      compare_packing("pack" + suffix + size, input);
      COMPARE("relu" + suffix + size, input, relu(x));
      COMPARE("dropout" + suffix + size, input, dropout(x, plain::DropoutFuncOptions().p(0.1)));
      COMPARE("max_pool_3x3" + suffix + size, input, max_pool2d(x, stem_pool));
      COMPARE("max_pool_2x2" + suffix + size, input, max_pool2d(x, plain::MaxPool2dFuncOptions(2)));
    }
    COMPARE("max_pool_3x3" + suffix + "/channels_last", stem.contiguous(at::MemoryFormat::ChannelsLast),
            max_pool2d(x, stem_pool));
  }
  constexpr int64_t kTokens = 1024;
  constexpr int64_t kVocabulary = 50257;  // GPT-2's
  const at::Tensor target = torch::randint(kVocabulary, {kTokens}, at::kLong);
  const at::Tensor logits = torch::randn({kTokens, kVocabulary});
  COMPARE("cross_entropy/float32/held_logits", logits, cross_entropy(x, target));
  COMPARE("cross_entropy/float32/copied_logits", logits, cross_entropy(x.clone(), target));  // which can be overwritten
}

}  // namespace

int main(int argc, char** argv) {
#ifdef __GLIBC__
  // Freed memory stays in the heap, so that the times are the kernels' and not those of page faults.
  mallopt(M_MMAP_MAX, 0);
  mallopt(M_TRIM_THRESHOLD, -1);
#endif
  benchmark::Initialize(&argc, argv);
  if (benchmark::ReportUnrecognizedArguments(argc, argv)) return 1;
  add_all();
  benchmark::RunSpecifiedBenchmarks();
  benchmark::Shutdown();
}
