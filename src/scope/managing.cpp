// How a C++ program tells a scope of its modules and optimisers.
#include <slimgrad/scope.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include "scope/state.h"
#include "torch/view.h"

namespace slimgrad {
namespace {

// LibTorch's optimisers don't say what their state is. Adam with `amsgrad` has the most.
constexpr int64_t kMostStatePerWeight = 3;
constexpr int64_t kMostTemporaries = 3;

}  // namespace

void Scope::manage(const std::shared_ptr<torch::nn::Module>& module) const {
  TORCH_CHECK_VALUE(module, "slimgrad::Scope::manage: the module is null.");
  detail::ScopePaging* const paging = state_->paging();
  if (paging == nullptr) return;
  paging->add_source(module.get(), [weak = std::weak_ptr(module)] {
    const auto alive = weak.lock();
    std::vector<at::Tensor> tensors = alive ? alive->parameters() : std::vector<at::Tensor>();
    if (alive) std::ranges::copy(alive->buffers(), std::back_inserter(tensors));
    return tensors;
  });
  paging->manage_now();
}

void Scope::step(torch::optim::Optimizer& optimizer) const {
  std::vector<at::Tensor> weights;
  std::unordered_map<c10::Device, int64_t> bytes;
  std::unordered_map<c10::Device, int64_t> largest_bytes;
  for (const auto& group : optimizer.param_groups()) {
    for (const at::Tensor& weight : group.params()) {
      if (!weight.grad().defined() || !detail::is_plain(weight)) continue;
      weights.push_back(weight);
      const bool has_state = optimizer.state().count(detail::identity_of(weight)) > 0;
      bytes[weight.device()] += has_state ? 0 : kMostStatePerWeight * detail::bytes_of(weight);
      largest_bytes[weight.device()] = std::max(largest_bytes[weight.device()], detail::bytes_of(weight));
    }
  }
  detail::ComingBytes coming(bytes.begin(), bytes.end());
  for (auto& [device, coming_bytes] : coming) coming_bytes += kMostTemporaries * largest_bytes[device];
  detail::ScopePaging* const paging = state_->paging();
  // It is always watched, since nothing else would tell the pager of its state.
  const auto watch = paging != nullptr ? paging->begin_optimizer(weights, coming, /*is_state_listed=*/false) : nullptr;
  optimizer.step();
}

}  // namespace slimgrad
