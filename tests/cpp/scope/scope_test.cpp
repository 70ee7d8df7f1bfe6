#include <gtest/gtest.h>
#include <slimgrad/scope.h>
#include <torch/autograd.h>
#include <torch/nn.h>

#include <future>

#include "memory/meter.h"
#include "scope/state.h"

namespace slimgrad {
namespace {

using Tensors = std::vector<at::Tensor>;

/// Has something for each treatment: a frozen convolution, ReLU, dropout, pooling, batch norm, in-place writes.
struct ScopedNet {
  ScopedNet() {
    torch::manual_seed(0);
    layers->push_back(torch::nn::Conv2d(torch::nn::Conv2dOptions(4, 4, 3).padding(1)));
    for (int block = 0; block < 8; ++block) {
      layers->push_back(torch::nn::Conv2d(torch::nn::Conv2dOptions(4, 4, 3).padding(1)));
      if (block == 0) layers[1]->named_parameters()["weight"].requires_grad_(false);
      layers->push_back(torch::nn::BatchNorm2d(4));
      layers->push_back(torch::nn::ReLU(torch::nn::ReLUOptions(/*inplace=*/true)));
      layers->push_back(torch::nn::Dropout(0.1));
      layers->push_back(torch::nn::Functional([](at::Tensor x) { return torch::silu_(x); }));
    }
    layers->push_back(torch::nn::MaxPool2d(2));
  }

  at::Tensor loss() { return layers->forward(input).square().mean(); }

  [[nodiscard]] Tensors state() const {
    Tensors tensors = layers->buffers();
    for (const auto& parameter : layers->parameters()) {
      if (parameter.grad().defined()) tensors.push_back(parameter.grad());
    }
    return tensors;
  }

  torch::nn::Sequential layers;
  at::Tensor input = torch::linspace(-2, 2, int64_t{8} * 4 * 32 * 32).sin().view({8, 4, 32, 32});
};

void expect_same_tensors(const Tensors& expected, const Tensors& actual) {
  ASSERT_EQ(expected.size(), actual.size());
  for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(torch::equal(expected[i], actual[i])) << "tensor " << i;
}

struct Trained {
  Tensors state;
  int64_t peak_bytes = 0;
};

Trained train_three_steps(const Scope* scope) {
  ScopedNet net;
  Trained result;
  for (int step = 0; step < 3; ++step) {
    const auto meter = detail::Meter::start(at::kCPU);
    (scope != nullptr ? scope->run([&] { return net.loss(); }) : net.loss()).backward();
    result.peak_bytes = std::max(result.peak_bytes, meter->take_peak_bytes());
  }
  result.state = net.state();
  return result;
}

Scope evicting_everything() {
  Scope scope({.verify = true});
  detail::ScopeState::of(scope).evict_everything();
  return scope;
}

at::Tensor sines(at::Tensor x) {
  for (int depth = 0; depth < 6; ++depth) x = (x.sin() * 1.25).relu_().add(0.5);
  return x.sum();
}

TEST(Scope, IsExactAndWithinEachBudget) {
  const Trained plain = train_three_steps(nullptr);
  for (const auto budget : {std::optional<int64_t>(), {plain.peak_bytes / 2}, {plain.peak_bytes / 4}, {kMinBudget}}) {
    const Scope scope({.budget_bytes = budget, .verify = true});
    const Trained slim = train_three_steps(&scope);
    expect_same_tensors(plain.state, slim.state);
    EXPECT_LE(slim.peak_bytes, budget == kMinBudget ? plain.peak_bytes / 3 : budget.value_or(plain.peak_bytes));
    EXPECT_EQ(scope.stats(/*worst=*/true).peak_bytes, slim.peak_bytes);
    EXPECT_GT(scope.stats().packed_bytes, 0);
  }
  const Scope scope = evicting_everything();
  expect_same_tensors(plain.state, train_three_steps(&scope).state);
}

struct CountedSine : torch::autograd::Function<CountedSine> {
  static inline int calls = 0;

  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& x) {
    ++calls;
    context->save_for_backward({x});
    return x.sin();
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    return {gradients[0] * context->get_saved_variables()[0].cos()};
  }
};

TEST(Scope, RecomputesWhatACustomFunctionSavesWithoutCallingItAgain) {
  constexpr int kLinks = 32;
  const at::Tensor x = torch::linspace(-2, 2, 65536).requires_grad_();
  const auto chain = [&] {
    at::Tensor h = x.cos();
    for (int link = 0; link < kLinks; ++link) h = CountedSine::apply(h + 1);
    return h.sum();
  };
  const Tensors expected = torch::autograd::grad({chain()}, {x});

  const auto budget = static_cast<int64_t>(kLinks / 2 * x.nbytes());
  const Scope scope({.budget_bytes = budget});
  const auto meter = detail::Meter::start(at::kCPU);
  CountedSine::calls = 0;
  expect_same_tensors(expected, torch::autograd::grad({scope.run(chain)}, {x}));
  EXPECT_LE(meter->take_peak_bytes(), budget);
  EXPECT_EQ(CountedSine::calls, kLinks);
}

/// A loss, whose backward takes its own gradient to be 1.
struct DotProduct : torch::autograd::Function<DotProduct> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& left,
                            const at::Tensor& right) {
    context->save_for_backward({right, left});
    return left.dot(right);
  }

  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& /*gradients*/) {
    return context->get_saved_variables();
  }
};

TEST(Scope, CopiesASavedTensorThatACustomFunctionReturnsAsAGradient) {
  const auto train = [](const Scope* scope, bool retains_graph) {
    const at::Tensor weight = torch::linspace(-2, 2, 4096).requires_grad_();
    const at::Tensor other = torch::linspace(1, 3, 4096).requires_grad_();
    for (int step = 0; step < 3; ++step) {
      const auto forward = [&] { return DotProduct::apply(weight, retains_graph ? other.sin() : other); };
      const at::Tensor loss = scope != nullptr ? scope->run(forward) : forward();
      for (int pass = retains_graph ? 3 : 1; pass > 0; --pass) loss.backward({}, /*retain_graph=*/pass > 1);
    }
    return Tensors{weight.detach(), other.detach(), weight.grad(), other.grad()};
  };
  for (const bool retains_graph : {false, true}) {
    const Scope scope({.budget_bytes = 1_MiB});
    expect_same_tensors(train(nullptr, retains_graph), train(&scope, retains_graph));
  }
}

TEST(Scope, RefusesABudgetWithOneThatWorks) {
  ScopedNet net;
  const auto meter = detail::Meter::start(at::kCPU);
  int64_t needed_bytes = 0;
  try {
    at::Tensor loss;
    const auto guard = Scope({.budget_bytes = 1_KiB}).enter();
    const Label outer("net");
    const Label inner("all");
    loss = net.loss();
  } catch (const BudgetError& error) {
    EXPECT_NE(std::string(error.what()).find(" in net.all needs "), std::string::npos) << error.what();
    needed_bytes = error.needed_bytes;
  }
  EXPECT_EQ(meter->live_bytes(), 0);
  const Scope scope({.budget_bytes = needed_bytes});
  EXPECT_LE(train_three_steps(&scope).peak_bytes, needed_bytes);
}

TEST(Scope, RejectsSenselessOptions) {
  EXPECT_THROW(Scope({.budget_bytes = 0}), c10::ValueError);
  EXPECT_THROW(Scope({.budget_bytes = -1}), c10::ValueError);
  EXPECT_THROW(Scope({.limit_bytes = -1}), c10::ValueError);
  EXPECT_THROW(Scope({.budget_bytes = 1_GiB, .limit_bytes = kAutoLimit}), c10::ValueError);
}

TEST(Scope, RunsAStepThatCannotFitIfToldToWarn) {
  ScopedNet plain;
  plain.loss().backward();
  ScopedNet net;
  const Scope scope({.budget_bytes = 1_KiB, .on_overflow = OnOverflow::kWarn});
  scope.run([&] { return net.loss(); }).backward();
  expect_same_tensors(plain.state(), net.state());
  EXPECT_EQ(scope.stats().over_budget_bytes, scope.stats().peak_bytes - 1_KiB);
}

TEST(Scope, StopsAForwardBeforeItPassesTheLimit) {
  const Scope scope({.limit_bytes = detail::resident_bytes() + 100_MiB});
  const auto x = torch::ones({1}, torch::requires_grad());
  EXPECT_THROW(scope.run([&] { return x.expand({256_MiB}).sin(); }), BudgetError);
  EXPECT_LT(scope.stats(/*worst=*/true).peak_bytes, 1_MiB);
}

TEST(Scope, HoldsNothingAfterAnException) {
  ScopedNet net;
  const Scope scope({.budget_bytes = 1_KiB});
  const auto meter = detail::Meter::start(at::kCPU);
  EXPECT_THROW(scope.run([&] { return net.loss().clone().add_(torch::ones({2})); }), c10::Error);
  EXPECT_THROW(scope.run([&] { throw std::range_error(net.loss().toString()); }), std::range_error);
  EXPECT_EQ(meter->live_bytes(), 0);
}

TEST(Scope, RaisesForASavedTensorThatWasChanged) {
  const auto x = torch::randn({64, 64}, torch::requires_grad());
  const auto loss = evicting_everything().run([&] {
    const auto h = x.sin() * 2;
    auto result = sines(h);
    h.add_(1);
    return result;
  });
  EXPECT_THROW(loss.backward(), c10::Error);
}

TEST(Scope, SeesWritesThroughPointers) {
  const auto program = [](const Scope* scope) {
    torch::manual_seed(0);
    const auto x = torch::randn({64, 64}, torch::requires_grad());
    const auto bias = torch::randn({64});
    auto* const early_pointer = bias.mutable_data_ptr<float>();
    const auto forward = [&] {
      const auto h = std::get<0>(x.sort()) * 1;
      const auto before = sines(h + bias);
      h.mutable_data_ptr<float>()[0] = 7;
      const auto filled = torch::zeros({64, 64});
      filled.mutable_data_ptr<float>()[1] = 3;
      return before + sines(h + filled);
    };
    const auto loss = scope != nullptr ? scope->run(forward) : forward();
    early_pointer[0] = 5;
    loss.backward();
    return Tensors{x.grad()};
  };
  const Scope scope = evicting_everything();
  expect_same_tensors(program(nullptr), program(&scope));
  EXPECT_GT(scope.stats().recomputed_ops, 0);
}

TEST(Scope, GraphOutlivesItAndGivesSecondDerivatives) {
  const auto x = torch::randn({64, 64}, torch::requires_grad());
  const auto derivatives = [&](const at::Tensor& loss) {
    const auto first = torch::autograd::grad({loss}, {x}, {}, /*retain_graph=*/true, /*create_graph=*/true)[0];
    return Tensors{first, torch::autograd::grad({first.square().sum()}, {x})[0]};
  };
  const auto loss = evicting_everything().run([&] { return sines(x); });
  expect_same_tensors(derivatives(sines(x)), derivatives(loss));
}

TEST(Scope, KeepAndPausedLeaveTensorsAlone) {
  const auto x = torch::randn({64, 64}, torch::requires_grad());
  const Scope scope = evicting_everything();
  const auto recomputed_bytes = [&](const auto& middle) {
    scope.run([&] { return middle(x.sin()).sin().sum(); }).backward();
    return scope.stats().recomputed_bytes;
  };
  EXPECT_EQ(recomputed_bytes([](const at::Tensor& h) { return h * 2; }), 16_KiB);
  EXPECT_NE(scope.explain().find("mul      Float[64, 64]  16 KiB  recomputed"), std::string::npos) << scope.explain();
  EXPECT_EQ(recomputed_bytes([](const at::Tensor& h) { return keep(h * 2); }), 0);
  EXPECT_EQ(recomputed_bytes([](const at::Tensor& h) {
              const auto guard = paused();
              return h * 2;
            }),
            0);
}

TEST(Scope, SurvivesAFailedAllocationAtEveryPointOfBackward) {
  struct Saboteur final : detail::PressureListener {
    int countdown = 0;
    void on_pressure(int64_t /*bytes*/) override { TORCH_CHECK_WITH(OutOfMemoryError, --countdown != 0, "on purpose"); }
  };
  const auto x = torch::randn({64, 64}, torch::requires_grad());
  const Tensors expected = torch::autograd::grad({sines(x)}, {x});
  const auto saboteur = std::make_shared<Saboteur>();
  const auto meter = detail::Meter::start(at::kCPU);
  meter->call_above(0, saboteur);
  const Scope scope = evicting_everything();
  int failures = 0;
  for (bool failed = true; failed; ++failures) {
    {
      const auto loss = scope.run([&] { return sines(x); });
      saboteur->countdown = failures + 1;
      try {
        torch::autograd::grad({loss}, {x}, {}, /*retain_graph=*/true);
        failed = false;
      } catch (const c10::OutOfMemoryError&) {
        EXPECT_EQ(saboteur->countdown, 0);
      }
      saboteur->countdown = 0;
      expect_same_tensors(expected, torch::autograd::grad({loss}, {x}));
    }
    ASSERT_EQ(meter->live_bytes(), 0) << "after failure " << failures;
  }
  EXPECT_GT(failures, 30);
}

TEST(ScopeThreads, FilesAreWrittenAndReadBesideTheStep) {
  const Scope scope({.offload = "/var/tmp", .verify = true});
  detail::ScopeState::of(scope).evict_everything();
  expect_same_tensors(train_three_steps(nullptr).state, train_three_steps(&scope).state);
  EXPECT_GT(scope.stats().offloaded_bytes, 0);
  EXPECT_GT(scope.stats().recomputed_bytes, 0);
}

Tensors gradient_on_a_new_thread(const at::Tensor& loss, const at::Tensor& leaf) {
  return std::async(std::launch::async, [&] { return torch::autograd::grad({loss}, {leaf}); }).get();
}

TEST(ScopeThreads, EachHasAScopeAndBackwardRunsElsewhere) {
  const auto weight = torch::randn({64, 64}, torch::requires_grad());
  const auto work = [&](double shift) {
    const auto x = torch::linspace(0, shift, int64_t{128} * 64).view({128, 64});
    const auto forward = [&] { return sines(x.matmul(weight).tanh().matmul(weight)); };
    const Tensors expected = gradient_on_a_new_thread(forward(), weight);
    const Scope scope({.budget_bytes = kMinBudget});
    for (int step = 0; step < 10; ++step) {
      expect_same_tensors(expected, gradient_on_a_new_thread(scope.run(forward), weight));
    }
    EXPECT_GT(scope.stats().recomputed_ops, 0);
  };
  auto other = std::async(std::launch::async, work, 1.0);
  work(2.0);
  other.get();
}

TEST(ScopeThreads, BackwardCountsForTheStepThatRanItsForward) {
  const auto small = torch::randn({64, 64}, torch::requires_grad());
  const auto large = torch::randn({512, 512}, torch::requires_grad());  // 1 MiB
  const Scope ours({.budget_bytes = kMinBudget});
  const Scope theirs({.budget_bytes = kMinBudget});
  const auto their_forward = [&] {
    return std::async(std::launch::async, [&] { return theirs.run([&] { return sines(large); }); }).get();
  };
  for (int step = 0; step < 2; ++step) torch::autograd::grad({their_forward()}, {large});
  const ScopeStats alone = theirs.stats();

  for (const bool on_our_thread : {false, true}) {
    const auto their_loss = their_forward();
    const auto our_loss = ours.run([&] { return sines(small); });
    if (on_our_thread) {
      torch::autograd::grad({their_loss}, {large});
    } else {
      gradient_on_a_new_thread(their_loss, large);
    }
    torch::autograd::grad({our_loss}, {small});
    EXPECT_LT(ours.stats().peak_bytes, 256_KiB) << on_our_thread;
    EXPECT_NEAR(theirs.stats().peak_bytes, alone.peak_bytes, 1_KiB) << on_our_thread;
  }
}

TEST(ScopeThreads, ANewThreadDoesNotCarryOnTheStepOfOneThatEnded) {
  const auto x = torch::randn({512, 512}, torch::requires_grad());  // 1 MiB
  const Scope scope;
  const auto forward_on_a_new_thread = [&] {
    return std::async(std::launch::async, [&] { return scope.run([&] { return x.sin().sin().sum(); }); }).get();
  };
  const auto first = forward_on_a_new_thread();
  const ScopeStats alone = scope.stats();
  const auto second = forward_on_a_new_thread();
  EXPECT_EQ(scope.stats().peak_bytes, alone.peak_bytes);
}

}  // namespace
}  // namespace slimgrad
