#include "paging/scope_paging.h"

#include <algorithm>

#include "paging/device_pager.h"
#include "paging/host_pager.h"
#include "torch/placement.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

// A trained weight brings a gradient, and usually two tensors of state.
constexpr int64_t kTensorsPerTrainedWeight = 4;

bool has_large_on(const at::Tensor& tensor, c10::Device device) {
  return is_large(tensor) && tensor.device() == device;
}

}  // namespace

ScopePaging::ScopePaging(const ScopeOptions& options, Limit& limit)
    : limit_(limit), place_(std::make_shared<Place>(options.offload, options.spill_folder)) {}

void ScopePaging::add_source(const void* key, TensorSource source) {
  auto shared = std::make_shared<TensorSource>(std::move(source));
  const std::scoped_lock lock(mutex_);
  sources_[key].swap(shared);
}

bool ScopePaging::has_place_for(c10::Device device) const {
  return place_->folder() != nullptr || (place_->has_host() && !device.is_cpu());
}

std::vector<at::Tensor> ScopePaging::list_tensors() {
  std::unique_lock lock(mutex_);
  const auto sources = sources_;
  lock.unlock();
  std::vector<at::Tensor> tensors;
  for (const auto& [key, source] : sources) {
    for (at::Tensor& tensor : (*source)()) tensors.push_back(std::move(tensor));
  }
  return tensors;
}

// Returns the weights that need a gradient.
std::vector<at::Tensor> ScopePaging::manage(c10::ArrayRef<at::Tensor> tensors, c10::Device device) {
  std::vector<at::Tensor> trained;
  std::unordered_set<const c10::TensorImpl*> seen;
  bool has_managed = false;
  for (const at::Tensor& tensor : tensors) {
    if (!has_large_on(tensor, device) || !seen.insert(identity_of(tensor)).second) continue;
    Pager& pager = Pager::of(device);
    if (!pager.manage(tensor, place_)) continue;
    has_managed = true;
    if (!tensor.requires_grad() || !tensor.is_leaf() || !has_place_for(device)) continue;
    if (has_large_on(tensor.grad(), device)) pager.manage_gradient(tensor);
    trained.push_back(tensor);
  }
  const std::scoped_lock lock(mutex_);
  if (has_managed && std::ranges::find(devices_, device) == devices_.end()) devices_.push_back(device);
  if (!trained.empty() && !gradients_) gradients_ = watch_gradients();
  return trained;
}

// Their address changes, so it can't wait until the room is needed in the middle of a step.
void ScopePaging::copy_checkpoints(c10::ArrayRef<at::Tensor> tensors) {
  if (place_->folder() == nullptr) return;
  std::vector<const at::Tensor*> foreign;
  int64_t bytes = 0;
  for (const at::Tensor& tensor : tensors) {
    if (!has_large_on(tensor, at::kCPU) || HostPager::instance().manage(tensor, place_)) continue;
    foreign.push_back(&tensor);
    bytes += bytes_of(tensor) * (tensor.requires_grad() ? kTensorsPerTrainedWeight : 1);
  }
  if (foreign.empty() || (!HostPager::instance().is_short() && 2 * bytes <= limit_.room(at::kCPU))) return;
  for (const at::Tensor* tensor : foreign) HostPager::instance().copy_checkpoint(*tensor, place_);
}

// Returns what is free beside all that is in memory now and all that is coming.
int64_t ScopePaging::prepare(c10::Device device, int64_t coming_bytes) {
  Pager& pager = Pager::of(device);
  pager.expect(limit_.room(device), coming_bytes, place_);
  const int64_t bytes = pager.homeless_bytes(*place_) + coming_bytes;
  const int64_t spare_bytes = limit_.room(device) - bytes;
  place_->check_room(spare_bytes < 0 && has_place_for(device) ? bytes : 0, device.is_cpu());
  // A model that was built in memory may be over the limit, and that is nobody's fault.
  if (device.is_cpu()) limit_.hold_from_now_on();
  return spare_bytes;
}

// A trainer moves its model to the accelerator later, and the limit is then none on host memory.
void ScopePaging::manage_now() {
  if (place_->folder() == nullptr || count_accelerators() > 0) return;
  const std::vector<at::Tensor> tensors = list_tensors();
  if (std::ranges::none_of(tensors, [](const at::Tensor& tensor) { return has_large_on(tensor, at::kCPU); })) return;
  copy_checkpoints(tensors);
  manage(tensors, at::kCPU);
  prepare(at::kCPU, 0);
}

void ScopePaging::begin_step(c10::Device device) {
  const bool has_pager = device.is_cpu() ? Reclaimer::installed() != nullptr : DevicePager::exists(device);
  if (!limit_.applies_on(device) || (!has_pager && !has_place_for(device))) return;
  const std::vector<at::Tensor> tensors = list_tensors();
  // Every step begins on the CPU.
  const auto is_on_accelerator = [](const at::Tensor& tensor) { return is_large(tensor) && !tensor.is_cpu(); };
  if (device.is_cpu() && std::ranges::any_of(tensors, is_on_accelerator)) return;
  if (device.is_cpu() && !has_pager && tensors.empty()) return;
  place_->begin_step();
  if (device.is_cpu()) copy_checkpoints(tensors);
  const std::vector<at::Tensor> trained = manage(tensors, device);
  int64_t gradient_bytes = 0;
  for (const at::Tensor& weight : trained) {
    if (c10::GradMode::is_enabled() && !weight.grad().defined()) gradient_bytes += bytes_of(weight);
  }
  prepare(device, gradient_bytes);
  const std::scoped_lock lock(mutex_);
  trained_.clear();
  if (!Pager::of(device).counts_as_free()) return;
  for (const at::Tensor& weight : trained) trained_.insert(identity_of(weight));
}

void ScopePaging::end_step(c10::Device device) {
  const std::scoped_lock lock(mutex_);
  if (std::ranges::find(devices_, device) == devices_.end()) return;
  Pager::of(device).report();
  place_->end_backward();
}

bool ScopePaging::pages_any(c10::ArrayRef<at::Tensor> weights) {
  if (place_->folder() == nullptr && !place_->has_host()) return false;
  std::unordered_set<const c10::TensorImpl*> listed;
  for (const at::Tensor& tensor : list_tensors()) {
    if (is_large(tensor) && has_place_for(tensor.device())) listed.insert(identity_of(tensor));
  }
  return std::ranges::any_of(weights, [&](const at::Tensor& each) { return listed.contains(identity_of(each)); });
}

std::unique_ptr<ResultsManaged> ScopePaging::begin_optimizer(c10::ArrayRef<at::Tensor> tensors,
                                                             const ComingBytes& coming, bool is_state_listed) {
  bool is_short = false;
  for (const auto& [device, bytes] : coming) {
    if (!has_place_for(device) || !limit_.applies_on(device)) continue;
    manage(tensors, device);
    const int64_t spare_bytes = prepare(device, bytes);
    is_short = is_short || !is_state_listed || spare_bytes < 0 || Pager::of(device).has_homes();
  }
  return is_short ? std::make_unique<ResultsManaged>(place_) : nullptr;
}

std::unique_ptr<ResultsManaged> ScopePaging::manage_results() const {
  return place_->folder() != nullptr || place_->has_host() ? std::make_unique<ResultsManaged>(place_) : nullptr;
}

void ScopePaging::add_statistics(ScopeStats& stats) const {
  stats.paged_bytes = place_->paged_bytes();
  stats.paged_written_bytes = place_->written_bytes();
}

ScopePaging::Weights ScopePaging::weights_with_paged_gradients() {
  const std::scoped_lock lock(mutex_);
  return trained_;
}

}  // namespace slimgrad::detail
