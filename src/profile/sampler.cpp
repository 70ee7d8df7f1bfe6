#include "profile/sampler.h"

#include <ATen/DeviceAccelerator.h>

#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr double kSecondsPerResidenceCheck = 0.002;  // one takes about a hundredth of that

}  // namespace

void Sampler::Gradients::add(const at::Tensor& gradient, c10::Device device) {
  if (!gradient.defined() || !is_plain(gradient) || gradient.device() != device) return;
  storages_.emplace_back(gradient.storage().getWeakStorageImpl(), bytes_of(gradient));
}

int64_t Sampler::Gradients::live_bytes() {
  std::erase_if(storages_, [](const auto& entry) { return entry.first.expired(); });
  int64_t sum = 0;
  for (const auto& [storage, bytes] : storages_) sum += bytes;
  return sum;
}

Sampler::Sampler(c10::Device device, Meter& meter, c10::ArrayRef<at::Tensor> weights)
    : device_(device), meter_(meter), residence_before_(residence_on(device)) {
  for (const at::Tensor& weight : weights) {
    if (weight.defined() && weight.is_leaf()) old_gradients_.add(weight.grad(), device);
  }
  wait_for_device();
  meter_.take_peak_bytes();
  start_ = Clock::now();
  guard_.emplace(static_cast<ProgressListener&>(*this));
}

void Sampler::wait_for_device() {
  if (!device_.is_cpu()) at::accelerator::synchronizeDevice(device_.index());
}

void Sampler::before_work(bool in_backward) {
  using enum Profile::Phase;
  if (in_backward != (next_.phase == kBackward)) {
    const double before = seconds();
    wait_for_device();
    if (in_backward) timeline_.forward_seconds += seconds() - before;
    next_.phase = in_backward ? kBackward : kOptimizer;
    has_seen_backward_ = true;
  }
  next_.start_bytes = meter_.live_bytes();
  work_start_seconds_ = seconds();
}

void Sampler::after_work(bool built_graph) {
  using enum Profile::Phase;
  if (built_graph && next_.phase == kOptimizer) next_.phase = kForward;
  if (next_.phase == kForward) timeline_.forward_seconds += seconds() - work_start_seconds_;
  take_sample();
}

void Sampler::after_gradient(const at::Tensor& leaf, bool is_new) {
  trained_.emplace_back(leaf.getIntrusivePtr());
  if (is_new) new_gradients_.add(leaf.grad(), device_);
}

void Sampler::take_sample() {
  next_.seconds = seconds();
  next_.peak_bytes = meter_.take_peak_bytes();
  next_.old_gradient_bytes = old_gradients_.live_bytes();
  // A gradient that has gone since the last sample is still part of this one's peak.
  const int64_t new_gradient_bytes = new_gradients_.live_bytes();
  next_.new_gradient_bytes = std::max(next_.new_gradient_bytes, new_gradient_bytes);
  timeline_.samples.push_back(next_);
  next_.new_gradient_bytes = new_gradient_bytes;

  if (next_.seconds < residence_due_seconds_) return;
  residence_due_seconds_ = next_.seconds + kSecondsPerResidenceCheck;
  timeline_.resident_bytes = std::max(timeline_.resident_bytes, residence_on(device_).now_bytes);
}

Timeline Sampler::finish() {
  guard_.reset();
  wait_for_device();
  take_sample();
  timeline_.new_gradient_bytes = new_gradients_.live_bytes();
  // The system's own record isn't ours to reset, so it only tells us something when it rises.
  const Residence after = residence_on(device_);
  const int64_t record_bytes = after.record_bytes > residence_before_.record_bytes ? after.record_bytes : 0;
  timeline_.resident_bytes = std::max({timeline_.resident_bytes, after.now_bytes, record_bytes});
  for (const auto& weak : trained_) {
    if (auto leaf = weak.lock()) timeline_.trained.emplace_back(std::move(leaf));
  }
  return std::move(timeline_);
}

}  // namespace slimgrad::detail
