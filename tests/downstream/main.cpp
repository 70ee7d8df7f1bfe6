// Takes one training step plain and one within a budget, and prints how they compare.
#include <ATen/ops/randn.h>
#include <slimgrad/scope.h>

#include <iostream>

int main() {
  using namespace slimgrad::literals;
  const at::Tensor x = at::randn({512, 512}).requires_grad_();  // 1 MiB
  const auto loss = [&] {
    at::Tensor y = x;
    for (int layer = 0; layer < 24; ++layer) y = y.sin();
    return y.sum();
  };
  loss().backward();
  const at::Tensor expected = std::exchange(x.mutable_grad(), {});

  const slimgrad::Scope scope({.budget_bytes = 12_MiB});
  scope.run(loss).backward();
  std::cout << std::boolalpha << "same gradient: " << x.grad().equal(expected)
            << "\nwithin budget: " << (scope.stats().peak_bytes <= 12_MiB)
            << "\nrecomputed: " << (scope.stats().recomputed_ops > 0) << "\n";
}
