#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <slimgrad/checkpoint.h>
#include <slimgrad/precision.h>
#include <slimgrad/scope.h>
#include <torch/autograd.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/nn.h>

#include <map>
#include <memory>
#include <optional>
#include <stdexcept>
#include <string>
#include <thread>
#include <tuple>
#include <vector>

#include "checkpoint/as_plain.h"
#include "toolkit/error_text.h"

namespace slimgrad::checkpoint_testing {
namespace {

using torch::autograd::grad;

constexpr int64_t kActivationElements = 65536;
constexpr int64_t kActivationBytes = 4 * kActivationElements;

class CheckpointMode : public testing::TestWithParam<bool> {};
INSTANTIATE_TEST_SUITE_P(Reentrant, CheckpointMode, testing::Bool());

TEST_P(CheckpointMode, SumsGradientsInPlainOrder) {
  for (const int64_t rows : {0, 3, 10000}) {  // the largest stops its second run early
    expect_as_plain(GetParam(), [&](Trial& wrap) {
      auto block = wrap.add(mlp());
      const Tensor x = leaf({rows, 8});
      const Tensor y = wrap([&](const Tensor& h) { return block->forward(h * h.sin() + h); })(x) + x.cos();
      y.square().sum().backward();
      return Tensors{y, x.grad()};
    });
  }
}

TEST_P(CheckpointMode, MovesBuffersOnce) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    auto norm = wrap.add(torch::nn::BatchNorm1d(torch::nn::BatchNorm1dOptions(4).affine(false)));
    const Tensor count = torch::ones({});
    const Tensor x = leaf({3, 4});
    auto f = wrap([&](const Tensor& h) { return (norm(h) * count.add_(1).clone()).sin(); });
    const Tensor y = norm(f(f(x)));
    y.square().sum().backward({}, /*retain_graph=*/true);
    y.exp().sum().backward();
    return Tensors{y, x.grad(), count};
  });
}

TEST_P(CheckpointMode, AppendsToAListArgumentOnce) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    auto attend = wrap([](const Tensor& x, Tensors& cache) {
      cache.push_back(x.sin());
      return torch::cat(cache).softmax(0).square();
    });
    const Tensor x = leaf({3});
    Tensors cache;
    const Tensor first = attend(x, cache);
    (first.sum() + attend(x * 2, cache).sum()).backward();
    return Tensors{x.grad(), torch::cat(cache)};
  });
}

TEST_P(CheckpointMode, RefusesASelectorThatFlips) {
  const Tensors weights{leaf({4, 4}), leaf({4, 4})};
  size_t selected = 0;
  const Tensor y = checkpoint([&](const Tensor& x) { return x.mm(weights[selected]); }, GetParam())(leaf({3, 4}));
  selected = 1;
  EXPECT_TRUE(error_mentions([&] { y.sum().backward(); }, "slimgrad.checkpoint: mismatch between the two runs"));
}

TEST_P(CheckpointMode, RepeatsRandomNumbers) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    const auto generator = at::detail::createCPUGenerator(1);
    const Tensor x = leaf({kActivationElements});
    auto f = wrap([&](const Tensor& h) {
      return torch::rrelu(torch::dropout(h, 0.1, true) * at::randn(h.sizes(), generator), 0.1, 0.3, /*training=*/true);
    });
    const Tensor y = f(f(x));
    const Tensor between = torch::rand({3}) + at::rand({3}, generator);
    y.sum().backward();
    return Tensors{y, between, x.grad(), generator.get_state()};
  });
}

TEST_P(CheckpointMode, RepeatsAutocastAndRouting) {
  for (const bool warm : {false, true}) {
    expect_as_plain(GetParam(), [&](Trial& wrap) {
      auto block = wrap.add(mlp());
      const Tensor x = leaf({16, 8});
      Tensor y;
      {
        const AutocastGuard autocast(at::kCPU, at::kBFloat16);
        if (warm) {
          const torch::NoGradGuard no_grad;
          block->forward(x);
        }
        auto f = wrap([&](const Tensor& h) {
          const auto [scores, choices] = (block->forward(h) * 1e-3 + 1).topk(2);
          return h * (h.gather(1, choices) * scores).sum(1, true);
        });
        y = f(f(x));
      }
      y.sum().backward();
      return Tensors{y, x.grad()};
    });
  }
}

TEST(Checkpoint, TrainsAModuleOnAnInputThatNeedsNoGradient) {
  expect_as_plain(false, [](Trial& wrap) {
    wrap(wrap.add(torch::nn::Linear(8, 8)))(torch::randn({3, 8})).square().sum().backward();
    return Tensors{};
  });
  const auto block = mlp();
  checkpoint(block.ptr())(torch::ones({8})).sum().backward();
  EXPECT_TRUE(block->parameters()[0].grad().defined());
  EXPECT_FALSE(checkpoint(block, /*reentrant=*/true)(torch::ones({8})).requires_grad());
}

TEST_P(CheckpointMode, SeesChangesInPlace) {
  for (const size_t changed : {0, 1, 2}) {
    const Tensor weight = leaf({4, 4});
    const Tensor x = leaf({3, 4}) * 1;
    const Tensor y = checkpoint([&](const Tensor& h) { return h.mm(weight).exp(); }, GetParam())(x);
    Tensors{weight, x, y}[changed].detach().add_(1);
    EXPECT_TRUE(error_mentions([&] { y.sum().backward(); }, "modified by an inplace operation"));
  }
}

TEST_P(CheckpointMode, AllowsOperatorsInPlace) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    auto layer = wrap.add(torch::nn::Linear(4, 4));
    const Tensor x = leaf({3, 4});
    const Tensor y = wrap([&](const Tensor& input) {
      const Tensor h = layer(input.mul_(3).relu_());
      h.narrow(1, 1, 2).sin_();
      return h.relu_();
    })(x + 1);
    y.square().sum().backward();
    return Tensors{y, x.grad()};
  });
}

TEST_P(CheckpointMode, TakesAndReturnsNestedValues) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    const Tensors x{leaf({2, 2}), leaf({2, 2}), leaf({2, 2}), leaf({2, 2})};
    const auto f = [](at::TensorList list, const std::tuple<Tensor, int>& tuple, std::optional<Tensor> some,
                      const std::optional<Tensor>& none, const std::map<std::string, Tensor>& map,
                      at::IntArrayRef sizes, const Tensor& undefined, const char* name,
                      const std::unique_ptr<double>& scale) {
      const Tensor y = (list[0] * std::get<0>(tuple) * *some * map.at("a") * std::get<1>(tuple) * *scale).sin();
      return std::tuple(Tensors{y.reshape(sizes).cos(), undefined}, std::string(name), none, y.argmax());
    };
    const auto scale = std::make_unique<double>(0.5);
    const auto [ys, name, none, index] =
        wrap(f)(at::TensorList({x[0] * 2}), std::tuple(x[1], 3), std::optional(x[2]), std::nullopt,
                std::map<std::string, Tensor>{{"a", x[3]}}, at::IntArrayRef({4, 1}), Tensor(), "name", scale);
    EXPECT_EQ(name, "name");
    EXPECT_FALSE(none);
    ys[0].sum().backward();
    return Tensors{ys[1], index, x[0].grad(), x[1].grad(), x[2].grad(), x[3].grad()};
  });
}

TEST_P(CheckpointMode, TakesAFunctionThatReturnsNothing) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    const Tensor x = leaf({3});
    const Tensor y = x * 2;
    wrap([](const Tensor& h) { h.sin_().exp_(); })(y);
    y.sum().backward();
    return Tensors{y, x.grad()};
  });
}

TEST_P(CheckpointMode, AnswersEveryWayToAskForAGradient) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    auto block = wrap.add(mlp());
    const Tensor x = leaf({3, 8});
    auto inner = wrap([&](const Tensor& h) { return block->forward(h); });
    const auto slope = [&](const Tensor& h) { return grad({inner(h).square().sum()}, {h}, {}, true, true)[0]; };
    const Tensor y = wrap(slope)(x).square().sum() + slope(x).square().sum();
    const Tensor first = grad({y}, {x}, {}, /*retain_graph=*/true)[0];
    y.backward({}, /*retain_graph=*/true, /*create_graph=*/false, /*inputs=*/x);
    y.backward();
    return Tensors{y, first, x.grad()};
  });
}

struct SquareReadTwice : torch::autograd::Function<SquareReadTwice> {
  static Tensor forward(torch::autograd::AutogradContext* context, const Tensor& x) {
    context->save_for_backward({x});
    return x * x;
  }
  static Tensors backward(torch::autograd::AutogradContext* context, const Tensors& gradients) {
    return {gradients[0] * (context->get_saved_variables()[0] + context->get_saved_variables()[0])};
  }
};

TEST_P(CheckpointMode, RunsTwiceForACustomFunctionThatReadsTwice) {
  std::vector<bool> runs;
  const auto f = [&](const Tensor& x) {
    runs.push_back(is_recomputing());
    return SquareReadTwice::apply(x.sin());
  };
  const Tensor x = leaf({5});
  checkpoint(f, GetParam())(x).sum().backward();
  EXPECT_EQ(runs, std::vector({false, true}));
  expect_same({x.grad()}, grad({f(x).sum()}, {x}));
}

TEST_P(CheckpointMode, CarriesTangentsAndTheirGradients) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    auto block = wrap.add(mlp());
    const Tensor x = leaf({3, 8});
    const Tensor direction = leaf({3, 8});
    const auto level = static_cast<int64_t>(torch::autograd::forward_ad::enter_dual_level());
    const Tensor dual = wrap([&](const Tensor& h) { return block->forward(h); })(at::_make_dual(x, direction, level));
    const auto [y, tangent] = at::_unpack_dual(dual, level);
    torch::autograd::forward_ad::exit_dual_level(level);
    (y.sum() + tangent.square().sum()).backward();
    return Tensors{y, tangent, x.grad(), direction.grad()};
  });
}

TEST_P(CheckpointMode, FiresTheHookOfASharedWeightOnce) {
  const torch::nn::Linear layer(4, 4);
  int fired = 0;
  layer->weight.register_hook([&](const Tensor&) { ++fired; });
  const auto f = checkpoint(layer, GetParam());
  f(f(leaf({3, 4}))).sum().backward();
  EXPECT_EQ(fired, GetParam() ? 0 : 1);
}

TEST_P(CheckpointMode, NeverReadsAFreedWeight) {
  const Tensor weight = leaf({4, 4});
  const Tensor x = leaf({3, 4});
  const auto f = [&](const Tensor& h) { return h.mm(weight).sin(); };
  const Tensors expected = grad({f(x).sum()}, {x});
  const Tensor y = checkpoint(f, GetParam())(x).sum();
  at::DataPtr data = weight.storage().set_data_ptr({nullptr, at::kCPU});
  weight.storage().set_nbytes(0);
  EXPECT_TRUE(error_mentions([&] { y.backward({}, /*retain_graph=*/true); }, "whose storage was freed"));
  y.register_hook([&](const Tensor&) {
    weight.storage().set_data_ptr_noswap(std::move(data));
    weight.storage().set_nbytes(weight.nbytes());
  });
  expect_same(grad({y}, {x}), expected);
}

TEST_P(CheckpointMode, GivesEveryByteBack) {
  const auto fails = [](const Tensor& x) -> Tensor { throw std::runtime_error(eight_sines(x).toString()); };
  const auto step = [&] {
    const Tensor x = leaf({kActivationElements});
    checkpoint(eight_sines, GetParam())(x * 2);
    checkpoint(eight_sines, GetParam())(x * 2).sum().backward();
    EXPECT_THROW(checkpoint(fails, GetParam())(x * 2), std::runtime_error);
  };
  EXPECT_EQ(StepBytes::of(step)->live, 0);
}

TEST_P(CheckpointMode, PeaksAtOneBlockAndTheBoundaries) {
  const Tensor x = leaf({kActivationElements});
  Tensor y = x;
  const auto forward = [&] {
    for (int i = 0; i < 8; ++i) y = checkpoint(eight_sines, GetParam())(y);
  };
  EXPECT_EQ(StepBytes::of(forward)->live, 8 * kActivationBytes);
  const int64_t block_and_one_backward = (7 + 3) * kActivationBytes;
  EXPECT_LE(StepBytes::of([&] { y.sum().backward(); })->peak, block_and_one_backward + 100);
}

TEST_P(CheckpointMode, RunsBackwardOnOtherThreads) {
  const Tensor x = leaf({100});
  const Tensor y = checkpoint(eight_sines, GetParam())(x).sum();
  Tensors gradients(2);
  {
    const std::jthread first([&] { gradients[0] = grad({y}, {x}, {}, /*retain_graph=*/true)[0]; });
    const std::jthread second([&] { gradients[1] = grad({y}, {x}, {}, /*retain_graph=*/true)[0]; });
  }
  expect_same(gradients, Tensors(2, grad({eight_sines(x).sum()}, {x})[0]));
}

TEST_P(CheckpointMode, NestsInAScope) {
  expect_as_plain(GetParam(), [](Trial& wrap) {
    auto block = wrap.add(mlp());
    auto f = wrap([&](const Tensor& h) { return torch::dropout(block->forward(h.relu_()), 0.2, true); });
    const Tensor x = leaf({4096, 8});
    const auto loss = [&] { return eight_sines(f(f(x.sin().cos() - 0.7).sin() * 2)).sum(); };
    const Scope scope({.budget_bytes = kMinBudget});
    for (int step = 0; step < 3; ++step) (wrap.reentrant ? scope.run(loss) : loss()).backward();
    return Tensors{x.grad()};
  });
}

TEST(CheckpointSequential, IsAsPlain) {
  for (const int64_t segments : {1, 2, 4}) {
    expect_as_plain(false, [&](Trial& trial) {
      using namespace torch::nn;
      auto chain = trial.add(Sequential(Linear(8, 8), BatchNorm1d(8), ReLU(ReLUOptions(true)), Dropout(0.2)));
      const Tensor x = torch::randn({4, 8});
      const Tensor y = trial.reentrant ? checkpoint_sequential(chain, segments)(x) : chain->forward(x);
      y.square().sum().backward();
      return Tensors{y};
    });
  }
}

TEST(CheckpointSequential, KeepsTheBoundaries) {
  const Tensor x = leaf({kActivationElements});
  const auto chain = checkpoint_sequential(std::vector(6, &eight_sines), 3);
  Tensor y;
  EXPECT_EQ(StepBytes::of([&] { y = chain(x); })->live, 3 * kActivationBytes);
  EXPECT_TRUE(error_mentions([] { checkpoint_sequential({eight_sines, torch::nn::Tanh()}, 3); }, "segments is 3"));
}

}  // namespace
}  // namespace slimgrad::checkpoint_testing
