// The C++ interface and the substitutes. The sweeps over shapes and options are in the Python tests.
#include <ATen/CPUGeneratorImpl.h>
#include <gtest/gtest.h>
#include <slimgrad/functional.h>
#include <torch/autograd.h>
#include <torch/nn/functional.h>

#include <functional>
#include <string>
#include <vector>

#include "kernels/same_bits.h"
#include "rules/op_rule.h"
#include "rules/substitution.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {
namespace {

using kernel_testing::same_bits;
using UnaryOperation = std::function<at::Tensor(const at::Tensor&)>;

struct ByteCountingHook final : SavedTensorHook {
  struct Counted final : SavedTensor {
    at::Tensor data;
    at::Tensor unpack() override { return data; }
  };

  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) override {
    bytes += static_cast<int64_t>(tensor.nbytes());
    auto saved = std::make_shared<Counted>();
    saved->data = tensor.tensor_data();
    return saved;
  }

  int64_t bytes = 0;
};

// Checks results, gradients and the generator against `plain`, and returns the bytes that `ours` saved.
int64_t bytes_kept_by(const UnaryOperation& ours, const UnaryOperation& plain, at::IntArrayRef sizes) {
  const at::Tensor x = torch::randn(sizes, torch::requires_grad());
  const auto hook = std::make_shared<ByteCountingHook>();
  torch::manual_seed(1);
  const at::Tensor expected = plain(x.clone());
  const at::Tensor next_draw = torch::rand({1});
  torch::manual_seed(1);
  at::Tensor actual;
  {
    const SavedTensorHookGuard guard(hook);
    actual = ours(x.clone());
  }
  EXPECT_TRUE(same_bits(torch::rand({1}), next_draw));
  EXPECT_TRUE(same_bits(actual, expected));
  const at::Tensor grad = torch::randn_like(expected);
  for (const bool create_graph : {false, true}) {
    EXPECT_TRUE(same_bits(torch::autograd::grad({actual}, {x}, {grad}, true, create_graph)[0],
                          torch::autograd::grad({expected}, {x}, {grad}, true, create_graph)[0]));
  }
  return hook->bytes;
}

// The same call in both namespaces, on an input `x`.
#define BYTES_KEPT_BY(call, ...)                                                     \
  bytes_kept_by([&](const at::Tensor& x) { return slimgrad::nn::functional::call; }, \
                [&](const at::Tensor& x) { return torch::nn::functional::call; }, {__VA_ARGS__})

TEST(Functional, KeepsLessWithTheSameResults) {
  namespace F = slimgrad::nn::functional;
  EXPECT_EQ(BYTES_KEPT_BY(relu(x), 5, 16), 10);
  EXPECT_EQ(BYTES_KEPT_BY(relu(x, F::ReLUFuncOptions(true)), 5, 16), 10);
  EXPECT_EQ(BYTES_KEPT_BY(dropout(x), 5, 16), 10);
  EXPECT_EQ(BYTES_KEPT_BY(dropout(x, F::DropoutFuncOptions().p(0.13).inplace(true)), 5, 16), 10);
  EXPECT_EQ(BYTES_KEPT_BY(max_pool1d(x, F::MaxPool1dFuncOptions(2)), 2, 3, 8), 24);
  EXPECT_EQ(BYTES_KEPT_BY(max_pool2d(x, F::MaxPool2dFuncOptions(3).stride(2).padding(1)), 2, 3, 8, 8), 96);
  EXPECT_EQ(BYTES_KEPT_BY(max_pool3d(x, F::MaxPool3dFuncOptions(2).ceil_mode(true)), 3, 3, 3, 3), 24);

  const at::Tensor w1 = torch::randn({2, 2, 3});
  const at::Tensor w2 = torch::randn({2, 2, 3, 3});
  const at::Tensor w3 = torch::randn({2, 2, 3, 3, 3});
  EXPECT_EQ(BYTES_KEPT_BY(conv1d(x, w1, F::Conv1dFuncOptions().padding(torch::kSame)), 2, 9), w1.nbytes());
  EXPECT_EQ(BYTES_KEPT_BY(conv2d(x, w2, F::Conv2dFuncOptions().stride(2)), 3, 2, 9, 9), w2.nbytes());
  EXPECT_EQ(BYTES_KEPT_BY(conv3d(x, w3), 1, 2, 5, 5, 5), w3.nbytes());
  EXPECT_EQ(BYTES_KEPT_BY(conv_transpose1d(x, w1), 3, 2, 9), w1.nbytes());
  EXPECT_EQ(BYTES_KEPT_BY(conv_transpose2d(w2, x), 2, 3, 2, 2), w2.nbytes());
  EXPECT_EQ(BYTES_KEPT_BY(conv_transpose3d(x, w3), 1, 2, 5, 5, 5), w3.nbytes());

  const at::Tensor statistics = torch::rand({3});
  EXPECT_EQ(BYTES_KEPT_BY(batch_norm(x, statistics, statistics), 2, 3, 9), 2 * statistics.nbytes());
  const at::Tensor target = torch::randint(500, {16}, at::kLong);
  EXPECT_LT(BYTES_KEPT_BY(cross_entropy(x, target), 16, 500), 16 * (500 * 4 + 32));
}

TEST(Functional, ReturnsPyTorchsIndices) {
  const at::Tensor x = torch::randn({2, 4, 6, 6}, torch::requires_grad());
  const auto indices = [](const auto& results) { return std::get<1>(results); };
  EXPECT_TRUE(same_bits(indices(nn::functional::max_pool1d_with_indices(x[0], {2})),
                        indices(at::max_pool1d_with_indices(x[0], 2))));
  EXPECT_TRUE(
      same_bits(indices(nn::functional::max_pool2d_with_indices(x, {2})), indices(at::max_pool2d_with_indices(x, 2))));
  EXPECT_TRUE(
      same_bits(indices(nn::functional::max_pool3d_with_indices(x, {2})), indices(at::max_pool3d_with_indices(x, 2))));
}

TEST(Functional, AnswersToTheNamesOfMemsaveTorch) {
  namespace F = slimgrad::nn::functional;
  const at::Tensor weight = torch::randn({2, 2, 3, 3});
  const at::Tensor statistics = torch::rand({2});
  for (const bool transposed : {false, true}) {
    const auto ours = [&](const at::Tensor& x) {
      const at::Tensor y = F::convMemSave(x, weight, {}, 2, 1, 1, 1, transposed, transposed ? 1 : 0);
      return F::dropoutMemSave(F::maxpool2dMemSave(F::reluMemSave(F::batch_normMemSave(y, statistics, statistics)), 2));
    };
    const auto plain = [&](const at::Tensor& x) {
      const at::Tensor y = at::convolution(x, weight, {}, 2, 1, 1, transposed, transposed ? 1 : 0, 1);
      return at::dropout(at::max_pool2d(torch::nn::functional::batch_norm(y, statistics, statistics).relu(), 2), 0.5,
                         true);
    };
    EXPECT_LT(bytes_kept_by(ours, plain, {1, 2, 16, 16}), 2 * 16 * 16 * 4);
  }
}

TEST(Functional, ErrorsNameTheCallAndTheValue) {
  try {
    nn::functional::dropout(torch::ones({2}), nn::functional::DropoutFuncOptions().p(1.5));
    FAIL();
  } catch (const c10::Error& error) {
    const std::string text = error.what_without_backtrace();
    EXPECT_NE(text.find("slimgrad::nn::functional::dropout"), std::string::npos) << text;
    EXPECT_NE(text.find("1.5"), std::string::npos) << text;
  }
}

// Substitutes as a scope does, and replays each of our operators that draws nothing, without gradients.
struct ReplayingSubstituter final : Interceptor {
  void intercept(const OperatorCall& call) override {
    const Substitute substitute = rule_of(call.op).substitute;
    if (substitute != nullptr && substitute(call.stack)) return;
    const std::string& name = call.op.schema().name();
    if (!name.starts_with("slimgrad::")) return call.proceed();

    names += name.substr(name.find("::") + 2) + " ";
    torch::jit::Stack replay = call.arguments().vec();
    call.proceed_unseen();
    if (call.op.hasTag(at::Tag::nondeterministic_seeded) || call.op.schema().is_mutable()) return;
    const c10::impl::ExcludeDispatchKeyGuard unseen(kInterceptKey);
    for (c10::IValue& argument : replay) {
      if (argument.isTensor()) argument = argument.toTensor().detach();
    }
    call.op.callBoxed(replay);
    for (size_t i = 0; i < replay.size(); ++i)
      EXPECT_TRUE(same_bits(replay[i].toTensor(), call.results()[i].toTensor()));
  }

  std::string names;
};

std::string substituted_in(const UnaryOperation& operation, at::IntArrayRef sizes) {
  ReplayingSubstituter substituter;
  const auto substituted = [&](const at::Tensor& x) {
    const InterceptGuard guard(substituter);
    return operation(x);
  };
  bytes_kept_by(substituted, operation, sizes);
  return substituter.names;
}

TEST(Substitutes, GoThroughTheDispatcher) {
  using T = const at::Tensor&;
  const auto loss = [](T x) { return at::cross_entropy_loss(x, torch::arange(x.size(0))); };
  EXPECT_EQ(substituted_in([](T x) { return at::dropout(x, 0.1, true); }, {99}), "dropout_mask apply_mask ");
  EXPECT_EQ(substituted_in([](at::Tensor x) { return at::dropout_(x, 0.1, true); }, {99}), "dropout_mask apply_mask_ ");
  EXPECT_EQ(substituted_in([](T x) { return at::max_pool1d(x, 2); }, {2, 9}), "max_pool ");
  EXPECT_EQ(substituted_in([](T x) { return at::max_pool2d(x, 2); }, {2, 9, 9}), "max_pool ");
  EXPECT_EQ(substituted_in([](T x) { return at::max_pool3d(x, 2); }, {2, 4, 9, 9}), "max_pool ");
  EXPECT_EQ(substituted_in(loss, {16, 100}), "cross_entropy ");

  EXPECT_EQ(substituted_in([](T x) { return at::dropout(x, 0.1, false); }, {99}), "");
  EXPECT_EQ(substituted_in([](T x) { return x + at::dropout(x.detach(), 0.1, true); }, {99}), "");
  EXPECT_EQ(substituted_in(loss, {2, 100}), "");
  EXPECT_EQ(substituted_in([&](T x) { return loss(x.narrow(0, 0, 8)); }, {16, 100}), "");
}

TEST(Substitutes, PackTheMaskOfTheFusedDropoutThatAcceleratorsRun) {
  const auto fused = [](const at::Tensor& x) { return std::get<0>(at::native_dropout(x.t(), 0.13, true)); };
  const auto substituted = [&](const at::Tensor& x) {
    const SubstitutionGuard guard;
    return fused(x);
  };
  EXPECT_EQ(bytes_kept_by(substituted, fused, {8, 25}), 25);
}

TEST(Substitutes, DrawFromTheGeneratorThatTheyAreGiven) {
  const auto draw = c10::Dispatcher::singleton().findSchemaOrThrow("slimgrad::dropout_mask", "");
  const auto mask_from = [&](const std::optional<at::Generator>& generator) {
    torch::jit::Stack stack{
        std::vector<int64_t>{256}, std::vector<int64_t>{1}, 0.5, at::kFloat, at::Device(at::kCPU), generator};
    draw.callBoxed(stack);
    return stack[0].toTensor();
  };
  const at::Generator before = at::detail::getDefaultCPUGenerator().clone();
  const at::Tensor first = mask_from(std::nullopt);
  EXPECT_TRUE(torch::equal(mask_from(before), first));
  EXPECT_FALSE(torch::equal(mask_from(std::nullopt), first));
}

}  // namespace
}  // namespace slimgrad::detail
