#include "torch/saved_tensor_hook.h"

#include <gtest/gtest.h>
#include <torch/types.h>

namespace slimgrad::detail {
namespace {

struct DoublingHook final : SavedTensorHook {
  struct Doubled final : SavedTensor {
    at::Tensor data;
    at::Tensor unpack() override { return data * 2; }
  };

  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) override {
    auto saved = std::make_shared<Doubled>();
    saved->data = tensor.tensor_data();
    return saved;
  }
};

TEST(SavedTensorHook, FiresOnlyWhileItsGuardLives) {
  const auto x = torch::randn({4}, torch::requires_grad());
  at::Tensor hooked;
  {
    const SavedTensorHookGuard guard(std::make_shared<DoublingHook>());
    EXPECT_TRUE(has_saved_tensor_hook());
    hooked = x.exp();
  }
  EXPECT_FALSE(has_saved_tensor_hook());
  (hooked + x.exp()).sum().backward();
  EXPECT_TRUE(torch::equal(x.grad(), x.exp() * 2 + x.exp()));
}

TEST(VersionCheck, SeesAWriteThroughAView) {
  const auto x = torch::zeros({4});
  const VersionCheck check(x);
  EXPECT_NO_THROW(check.enforce());
  x.narrow(0, 0, 1).add_(1);
  EXPECT_THROW(check.enforce(), c10::Error);
}

}  // namespace
}  // namespace slimgrad::detail
