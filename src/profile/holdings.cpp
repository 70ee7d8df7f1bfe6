#include "profile/holdings.h"

#include <ATen/DeviceAccelerator.h>
#include <torch/nn/module.h>
#include <torch/optim.h>

#include <fstream>
#include <unordered_map>
#include <unordered_set>

#include "memory/accelerator_meter.h"
#include "torch/placement.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

std::vector<at::Tensor> tensors_in(const torch::optim::OptimizerParamState* state) {
  using namespace torch::optim;
  if (const auto* adam = dynamic_cast<const AdamParamState*>(state)) {
    return {adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq()};
  }
  if (const auto* adam = dynamic_cast<const AdamWParamState*>(state)) {
    return {adam->exp_avg(), adam->exp_avg_sq(), adam->max_exp_avg_sq()};
  }
  if (const auto* rmsprop = dynamic_cast<const RMSpropParamState*>(state)) {
    return {rmsprop->square_avg(), rmsprop->momentum_buffer(), rmsprop->grad_avg()};
  }
  if (const auto* sgd = dynamic_cast<const SGDParamState*>(state)) return {sgd->momentum_buffer()};
  if (const auto* adagrad = dynamic_cast<const AdagradParamState*>(state)) return {adagrad->sum()};
  if (const auto* lbfgs = dynamic_cast<const LBFGSParamState*>(state)) {
    std::vector<at::Tensor> tensors{lbfgs->d(), lbfgs->prev_flat_grad()};
    std::ranges::copy(lbfgs->old_dirs(), std::back_inserter(tensors));
    std::ranges::copy(lbfgs->old_stps(), std::back_inserter(tensors));
    return tensors;
  }
  return {};
}

}  // namespace

Holdings holdings_of(const ProfileOptions& options) {
  Holdings holdings;
  if (options.model != nullptr) {
    holdings.weights = options.model->parameters();
    std::ranges::copy(options.model->buffers(), std::back_inserter(holdings.weights));
  }
  if (options.optimizer != nullptr) {
    for (const auto& group : options.optimizer->param_groups()) {
      std::ranges::copy(group.params(), std::back_inserter(holdings.weights));
    }
    for (const auto& [weight, state] : options.optimizer->state()) {
      std::ranges::copy(tensors_in(state.get()), std::back_inserter(holdings.optimizer_state));
    }
  }
  return holdings;
}

int64_t bytes_on(c10::Device device, c10::ArrayRef<at::Tensor> tensors) {
  std::unordered_set<const c10::StorageImpl*> seen;
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || !is_plain(tensor) || tensor.device() != device) continue;
    if (seen.insert(storage_of(tensor)).second) bytes += bytes_of(tensor.storage());
  }
  return bytes;
}

c10::Device device_to_watch(std::optional<c10::Device> asked, c10::ArrayRef<at::Tensor> weights) {
  const auto accelerator = at::accelerator::getAccelerator();
  if (asked) {
    if (asked->is_cpu()) return at::kCPU;
    TORCH_CHECK_VALUE(asked->type() == accelerator && std::max<int>(asked->index(), 0) < count_accelerators(),
                      "slimgrad: there is no device ", *asked, " to measure.");
    return asked->has_index() ? *asked : c10::Device(asked->type(), at::accelerator::getDeviceIndex());
  }
  std::unordered_map<c10::Device, int64_t> bytes;
  for (const at::Tensor& weight : weights) {
    if (weight.defined() && is_plain(weight)) bytes[weight.device()] += bytes_of(weight);
  }
  if (!bytes.empty()) return std::ranges::max_element(bytes, {}, [](const auto& entry) { return entry.second; })->first;
  if (accelerator && count_accelerators() > 0 && c10::getDeviceAllocator(*accelerator)->initialized()) {
    const c10::Device current(*accelerator, at::accelerator::getDeviceIndex());
    if (residence_on(current).now_bytes > 0) return current;
  }
  return at::kCPU;
}

Residence residence_on(c10::Device device) {
  if (!device.is_cpu()) {
    const auto reserved = counting_allocator(device).getDeviceStats(device.index()).reserved_bytes[0];
    return {reserved.current, reserved.peak};
  }
  Residence residence;
  std::ifstream status("/proc/self/status");
  for (std::string line; residence.now_bytes == 0 && std::getline(status, line);) {
    const auto bytes = [&] { return std::stoll(line.substr(line.find(':') + 1)) * 1_KiB; };
    if (line.starts_with("VmHWM:")) residence.record_bytes = bytes();
    if (line.starts_with("VmRSS:")) residence.now_bytes = bytes();
  }
  return residence;
}

}  // namespace slimgrad::detail
