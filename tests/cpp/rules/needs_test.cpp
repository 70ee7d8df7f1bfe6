// Runs PyTorch's own backward on the worst stand-in that each rule allows.
#include <gtest/gtest.h>
#include <torch/autograd.h>

#include <cmath>
#include <functional>
#include <optional>
#include <tuple>
#include <vector>

#include "kernels/bits.h"
#include "kernels/same_bits.h"
#include "rules/op_rule.h"
#include "torch/intercept.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {
namespace {

using Tensors = std::vector<at::Tensor>;
using TensorFunction = std::function<at::Tensor(const Tensors&)>;

class StandInHook final : public SavedTensorHook {
 public:
  StandInHook(const OperatorCall& call, int& replaced)
      : op_(call.op), arguments_(call.arguments().vec()), replaced_(replaced) {}

  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) override {
    const Need need = rule_of(op_).need_of(arguments_, tensor);
    auto saved = std::make_shared<Held>();
    saved->data = tensor.tensor_data();
    if (need == Need::kShape) saved->data = Geometry::of(tensor).empty().fill_(std::nan(""));
    if (need == Need::kSign) saved->data = unpack_bits(pack_positive(saved->data), Geometry::dense(tensor));
    replaced_ += static_cast<int>(need != Need::kValues);
    return saved;
  }

 private:
  struct Held final : SavedTensor {
    at::Tensor data;
    at::Tensor unpack() override { return data; }
  };

  c10::OperatorHandle op_;
  std::vector<c10::IValue> arguments_;
  int& replaced_;
};

struct StandInInterceptor final : Interceptor {
  void intercept(const OperatorCall& call) override {
    if (call.op.hasKernelForDispatchKey(c10::DispatchKey::CompositeImplicitAutograd)) return call.proceed();
    const SavedTensorHookGuard guard(std::make_shared<StandInHook>(call, replaced));
    call.proceed_unseen();
  }

  int replaced = 0;
};

// The gradients of `inputs` whose bit is set in `trained`, then those of a penalty on them.
Tensors two_derivatives(const TensorFunction& function, Tensors inputs, unsigned trained, Interceptor* interceptor) {
  Tensors sources;
  for (size_t i = 0; i < inputs.size(); ++i) {
    inputs[i] = inputs[i].detach().requires_grad_((trained >> i & 1U) != 0);
    if (inputs[i].requires_grad()) sources.push_back(inputs[i]);
  }
  std::optional<InterceptGuard> guard;
  if (interceptor != nullptr) guard.emplace(*interceptor);
  const at::Tensor output = function(inputs);
  guard.reset();

  const at::Tensor loss = output.sin().sum();
  Tensors results = torch::autograd::grad({loss}, sources, {}, /*retain_graph=*/true);
  at::Tensor penalty = loss;
  for (const at::Tensor& grad : torch::autograd::grad({loss}, sources, {}, true, /*create_graph=*/true)) {
    penalty = penalty + grad.square().sum();
  }
  for (const at::Tensor& grad : torch::autograd::grad({penalty}, sources)) results.push_back(grad);
  return results;
}

// Checks the derivatives in each type and layout, and that `replaced` saved tensors had a stand-in.
void check_needs(const char* name, const std::vector<std::vector<int64_t>>& shapes, unsigned trained, int replaced,
                 const TensorFunction& function) {
  torch::manual_seed(0);
  for (const auto dtype : {at::kFloat, at::kDouble, at::kBFloat16}) {
    for (const bool channels_last : {false, true}) {
      SCOPED_TRACE(c10::str(name, ", trained ", trained, ", ", dtype, channels_last ? ", channels-last" : ""));
      Tensors inputs;
      for (const auto& shape : shapes) {
        const at::Tensor x = torch::randn(shape, dtype);
        inputs.push_back(channels_last && x.dim() > 2 ? x.movedim(1, -1).contiguous().movedim(-1, 1) : x);
      }
      StandInInterceptor interceptor;
      const Tensors expected = two_derivatives(function, inputs, trained, nullptr);
      const Tensors actual = two_derivatives(function, inputs, trained, &interceptor);
      EXPECT_EQ(interceptor.replaced, replaced);
      for (size_t i = 0; i < expected.size(); ++i) EXPECT_TRUE(kernel_testing::same_bits(actual[i], expected[i])) << i;
    }
  }
}

TEST(Needs, OfConvolution) {
  for (unsigned trained = 1; trained < 8; ++trained) {
    const int frozen_factors = static_cast<int>((trained & 1U) == 0) + static_cast<int>((trained & 2U) == 0);
    for (const size_t dims : {1, 2, 3}) {
      // Each of these reaches kernels of its own.
      for (const auto& [transposed, dilation, groups] :
           {std::tuple{false, 1, 1}, {false, 2, 1}, {false, 1, 4}, {true, 1, 2}}) {
        std::vector<int64_t> input = {2, 4};
        std::vector<int64_t> weight = {4, 4 / groups};
        input.resize(2 + dims, 5);
        weight.resize(2 + dims, 3);
        const std::vector<int64_t> ones(dims, 1);
        const std::vector<int64_t> zeros(dims, 0);
        const std::vector<int64_t> dilations(dims, dilation);
        check_needs("convolution", {input, weight, {4}}, trained, frozen_factors,
                    [&, transposed = transposed, groups = groups](const Tensors& x) {
                      return at::convolution(x[0], x[1], x[2], ones, ones, dilations, transposed, zeros, groups);
                    });
      }
    }
    check_needs("_convolution", {{2, 4, 5}, {4, 4, 3}, {4}}, trained, frozen_factors, [](const Tensors& x) {
      return at::_convolution(x[0], x[1], x[2], 1, 0, 1, false, 0, 1, false, false, true, true);
    });
  }
  check_needs("of a tensor with itself", {{2, 2, 3}}, 1, 0, [](const Tensors& x) { return at::conv1d(x[0], x[0]); });
}

TEST(Needs, OfBatchNorm) {
  for (unsigned trained = 1; trained < 8; ++trained) {
    for (const bool training : {false, true}) {
      const int replaced = !training && (trained & 2U) == 0 ? 1 : 0;
      check_needs("batch_norm", {{2, 3, 5, 7}, {3}, {3}}, trained, replaced, [&](const Tensors& x) {
        return at::batch_norm(x[0], x[1], x[2], x[1].detach().sin(), x[1].detach().exp(), training, 0.1, 1e-5, true);
      });
    }
  }
}

TEST(Needs, OfOperatorsOnOneTensor) {
  using T = const at::Tensor&;
  const auto check = [](const char* name, const std::vector<int64_t>& shape, int replaced, at::Tensor (*function)(T)) {
    check_needs(name, {shape}, 1, replaced, [&](const Tensors& x) { return function(x[0]); });
  };
  const std::vector<int64_t> line = {2, 3, 7};
  const std::vector<int64_t> image = {2, 3, 7, 7};
  const std::vector<int64_t> volume = {2, 3, 5, 5, 5};
  check("relu", image, 1, [](T x) { return x.relu(); });
  check("relu_", image, 1, [](T x) { return x.clone().relu_(); });
  check("tanh", image, 0, [](T x) { return x.tanh(); });
  check("avg_pool2d", image, 1, [](T x) { return at::avg_pool2d(x, 2); });
  check("avg_pool3d", volume, 1, [](T x) { return at::avg_pool3d(x.to(at::kFloat), 2); });
  check("adaptive_avg_pool2d", image, 1, [](T x) { return at::adaptive_avg_pool2d(x, {3, 3}); });
  check("adaptive_avg_pool3d", volume, 1, [](T x) { return at::adaptive_avg_pool3d(x, {3, 3, 3}); });
  check("max_pool2d", image, 1, [](T x) { return at::max_pool2d(x, 2); });
  check("max_pool3d", volume, 1, [](T x) { return at::max_pool3d(x, 2); });
  check("adaptive_max_pool2d", image, 1, [](T x) { return std::get<0>(at::adaptive_max_pool2d(x, {3, 3})); });
  check("adaptive_max_pool3d", volume, 1, [](T x) { return std::get<0>(at::adaptive_max_pool3d(x, {3, 3, 3})); });
  check("fractional_max_pool2d", image, 1,
        [](T x) { return std::get<0>(at::fractional_max_pool2d(x, {2, 2}, {3, 3}, x.new_full({2, 3, 2}, 0.5))); });
  check("fractional_max_pool3d", volume, 1, [](T x) {
    return std::get<0>(at::fractional_max_pool3d(x, {2, 2, 2}, {3, 3, 3}, x.new_full({2, 3, 3}, 0.5)));
  });
  check("reflection_pad1d", line, 1, [](T x) { return at::reflection_pad1d(x, {1, 2}); });
  check("reflection_pad2d", image, 1, [](T x) { return at::reflection_pad2d(x, {1, 2, 1, 2}); });
  check("reflection_pad3d", volume, 1, [](T x) { return at::reflection_pad3d(x, {1, 2, 1, 2, 1, 2}); });
  check("replication_pad1d", line, 1, [](T x) { return at::replication_pad1d(x, {1, 2}); });
  check("replication_pad2d", image, 1, [](T x) { return at::replication_pad2d(x, {1, 2, 1, 2}); });
  check("replication_pad3d", volume, 1, [](T x) { return at::replication_pad3d(x, {1, 2, 1, 2, 1, 2}); });
  check("gather", line, 1, [](T x) { return x.gather(1, x.detach().argmax(1, true)); });
  check("take", line, 1, [](T x) { return x.take(torch::tensor({1, 5, 1})); });
  check("masked_select", line, 1, [](T x) { return x.masked_select(x > 0); });
  check("nll_loss", {2, 3}, 1, [](T x) { return at::nll_loss(x, torch::tensor({2, 0}), x.detach()[0].exp()); });
  check("nll_loss2d", image, 1, [](T x) { return at::nll_loss2d(x.contiguous(), x.detach().argmax(1)); });
}

}  // namespace
}  // namespace slimgrad::detail
