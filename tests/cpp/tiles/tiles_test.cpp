#include <gtest/gtest.h>
#include <slimgrad/scope.h>
#include <torch/autograd.h>
#include <torch/nn.h>

#include <random>

#include "tiles/run.h"

namespace slimgrad {
namespace {

struct WideHead {
  WideHead() {
    torch::manual_seed(0);
    head->reset_parameters();
  }

  std::pair<at::Tensor, at::Tensor> forward() {
    const at::Tensor logits = head(hidden).div(2).tanh();
    return {logits, torch::nn::functional::cross_entropy(logits, torch::arange(hidden.size(0)))};
  }

  torch::nn::Linear head{8, 1024};
  at::Tensor hidden = torch::linspace(-9, 9, int64_t{256} * 8).sin().view({256, 8});
};

TEST(Tiles, TrainAHeadInHalfOfItsLogits) {
  WideHead plain;
  const auto [expected, expected_loss] = plain.forward();
  expected_loss.backward();

  WideHead tiled;
  const Scope scope({.budget_bytes = 512_KiB, .exact = false});
  const auto [logits, loss] = scope.run([&] { return tiled.forward(); });
  loss.backward();
  EXPECT_LE(scope.stats().peak_bytes, 512_KiB);
  EXPECT_GE(scope.stats().tiled_bytes, 1_MiB);
  EXPECT_TRUE(torch::allclose(tiled.head->weight.grad(), plain.head->weight.grad(), 1e-4, 1e-7));
  EXPECT_FLOAT_EQ(logits[3].const_data_ptr<float>()[5], expected[3][5].item<float>());
}

TEST(Tiles, AWeightThatTheOptimiserHasChangedIsAnError) {
  WideHead tiled;
  const Scope scope({.budget_bytes = 64_KiB, .on_overflow = OnOverflow::kWarn, .exact = false});
  const at::Tensor logits = scope.run([&] { return tiled.forward(); }).first;
  tiled.head->weight.data().add_(1);
  EXPECT_THROW(logits.sum(), c10::Error);
}

TEST(Tiles, EveryBoxOfEveryReshapeHasItsElements) {
  namespace tiles = detail::tiles;
  const std::vector<at::DimVector> shapes{{360}, {1, 360, 1}, {6, 60}, {8, 45}, {2, 3, 60}, {5, 1, 8, 9}, {3, 4, 5, 6}};
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed)
  for (const at::DimVector& from : shapes) {
    const at::Tensor whole = torch::arange(360).view(from);
    for (const at::DimVector& to : shapes) {
      const tiles::ExpressionPtr view = tiles::reshaped(tiles::input_expression(whole), to);
      for (int round = 0; round < 10; ++round) {
        tiles::Box box = view->whole();
        for (size_t dim = 0; dim < to.size(); ++dim) {
          const auto start = static_cast<int64_t>(random() % to[dim]);
          box = box.narrow(dim, start, 1 + static_cast<int64_t>(random() % (to[dim] - start)));
        }
        std::vector<at::Tensor> parts;
        for (const auto& part : view->parts_for(box)) parts.push_back(part.box.of(whole));
        ASSERT_TRUE(torch::equal(view->compute(box, parts), box.of(whole.view(to))));
      }
    }
  }
}

}  // namespace
}  // namespace slimgrad
