// The library on the test accelerator, without Python. See device/device.h.
#include <gtest/gtest.h>
#include <slimgrad/slimgrad.h>
#include <torch/autograd.h>

#include "device/device.h"
#include "device/memory.h"

namespace {

int64_t allocated_bytes() {
  return testdev::device_allocator().getDeviceStats(0).allocated_bytes[0].current;
}

torch::Tensor deep_loss(torch::Tensor x, const torch::Tensor& weight) {
  for (int layer = 0; layer < 24; ++layer) x = torch::tanh(torch::mm(x, weight));
  return torch::dropout(x, 0.1, /*train=*/true).sum();
}

class Accelerator : public testing::Test {
 protected:
  void SetUp() override { testdev::set_capacity(slimgrad::parse_bytes("1GiB")); }

  template <typename Forward>
  torch::Tensor gradient_of(const Forward& forward) {
    at::Generator(at::globalContext().defaultGenerator(testdev::device())).set_current_seed(1);
    return torch::autograd::grad({forward()}, {weight_})[0].cpu();
  }

  torch::Tensor loss() const { return deep_loss(batch_, weight_); }

  torch::Tensor batch_ = torch::randn({1024, 64}, testdev::device());
  torch::Tensor weight_ = torch::randn({64, 64}, testdev::device()).div(8).requires_grad_();
};

// The plain backward comes first on purpose: it starts the device threads before the library brings its engine.
TEST_F(Accelerator, AStepThatRunsOutOfMemoryFitsWithALimit) {
  const torch::Tensor expected = gradient_of([&] { return loss(); });
  testdev::set_capacity(allocated_bytes() + static_cast<int64_t>(14 * batch_.nbytes()));
  EXPECT_THROW(loss(), c10::OutOfMemoryError);
  const slimgrad::Scope scope({.limit_bytes = slimgrad::kAutoLimit});
  for (int step = 0; step < 3; ++step) {
    EXPECT_TRUE(gradient_of([&] { return scope.run([&] { return loss(); }); }).equal(expected));
    EXPECT_GT(scope.stats().recomputed_bytes, 0);
  }
}

TEST_F(Accelerator, ACheckpointDrawsTheSameMaskOnTheDevicesThread) {
  const torch::Tensor expected = gradient_of([&] { return loss(); });
  EXPECT_TRUE(gradient_of([&] { return slimgrad::checkpoint(deep_loss)(batch_, weight_); }).equal(expected));
}

// LibTorch itself can move parameters only between its built-in devices.
TEST_F(Accelerator, InputsAndResultsAreCast) {
  slimgrad::AutoDeviceModule model(torch::nn::Tanh(), testdev::kType);
  const torch::Tensor result = model->forward(torch::ones({3, 4}));
  EXPECT_EQ(result.device(), testdev::device());
  EXPECT_TRUE(slimgrad::device::CPU()(result).is_cpu());
  EXPECT_EQ(slimgrad::device::Device("testdev")(torch::ones({1})).device(), testdev::device());
}

}  // namespace
