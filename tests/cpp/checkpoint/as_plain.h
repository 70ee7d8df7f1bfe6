// Running a program with and without checkpoints.
#pragma once

#include <ATen/Context.h>
#include <c10/core/Allocator.h>
#include <c10/util/ThreadLocalDebugInfo.h>
#include <gtest/gtest.h>
#include <slimgrad/checkpoint.h>
#include <torch/nn.h>
#include <torch/utils.h>

#include <algorithm>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace slimgrad::checkpoint_testing {

using at::Tensor;
using Tensors = std::vector<Tensor>;

inline Tensor leaf(at::IntArrayRef sizes) {
  return torch::randn(sizes, torch::requires_grad());
}

inline torch::nn::Sequential mlp() {
  using namespace torch::nn;
  return Sequential(Linear(8, 16), Tanh(), Linear(16, 8));
}

inline Tensor eight_sines(Tensor x) {
  for (int i = 0; i < 8; ++i) x = x.sin();
  return x;
}

inline void expect_same(const Tensors& actual, const Tensors& expected) {
  ASSERT_EQ(actual.size(), expected.size());
  for (size_t i = 0; i < actual.size(); ++i) {
    ASSERT_EQ(actual[i].defined(), expected[i].defined()) << "result " << i;
    EXPECT_TRUE(!actual[i].defined() || torch::equal(actual[i], expected[i])) << "result " << i;
  }
}

/// What a program uses to checkpoint a function, or not to, and to name the modules whose state it wants compared.
struct Trial {
  std::optional<bool> reentrant;  // none for plain
  std::vector<std::shared_ptr<torch::nn::Module>> modules = {};

  template <typename F>
  auto operator()(F function) const {
    return [function, reentrant = reentrant](auto&&... args) mutable {
      if (reentrant) return checkpoint(function, *reentrant)(std::forward<decltype(args)>(args)...);
      return function(std::forward<decltype(args)>(args)...);
    };
  }

  template <typename Holder>
  Holder add(Holder module) {
    modules.push_back(module.ptr());
    return module;
  }
};

inline void expect_as_plain(bool reentrant, const std::function<Tensors(Trial&)>& program) {
  const auto outcome = [&](Trial trial) {
    torch::manual_seed(0);
    Tensors results = program(trial);
    for (const auto& module : trial.modules) {
      for (const Tensor& buffer : module->buffers()) results.push_back(buffer);
      for (const Tensor& weight : module->parameters()) {
        results.push_back(reentrant && !trial.reentrant ? Tensor() : weight.grad());
      }
    }
    results.push_back(at::globalContext().defaultGenerator(at::kCPU).get_state());
    return results;
  };
  expect_same(outcome({reentrant}), outcome({}));
}

/// The peak and the final tensor bytes of a step, as the CPU allocator reports them.
struct StepBytes final : c10::MemoryReportingInfoBase {
  static std::shared_ptr<StepBytes> of(const std::function<void()>& step) {
    auto bytes = std::make_shared<StepBytes>();
    const c10::DebugInfoGuard guard(c10::DebugInfoKind::PROFILER_STATE, bytes);
    step();
    return bytes;
  }

  void reportMemoryUsage(void*, int64_t change, size_t, size_t, c10::Device) override {
    peak = std::max(peak, live += change);
  }
  [[nodiscard]] bool memoryProfilingEnabled() const override { return true; }

  int64_t live = 0;
  int64_t peak = 0;
};

}  // namespace slimgrad::checkpoint_testing
