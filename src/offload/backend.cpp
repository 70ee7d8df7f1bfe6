#include "offload/backend.h"

namespace slimgrad::detail {

std::shared_ptr<OffloadBackend> OffloadBackend::open(const std::string& target) {
  TORCH_CHECK_VALUE(!target.empty(), "slimgrad: offload is empty. Give \"cpu\" or a folder.");
  return target == "cpu" ? open_host_backend() : open_folder_backend(target);
}

void OffloadBackend::note_failure(const std::string& cause, int64_t bytes) {
  const std::scoped_lock lock(failure_mutex_);
  if (failure_.empty()) failure_ = cause;
  failed_bytes_ = bytes;
}

void OffloadBackend::recheck_capacity() {
  constexpr int64_t kUnbounded = std::numeric_limits<int64_t>::max();
  std::unique_lock lock(failure_mutex_);
  if (failed_bytes_ == 0 || capacity_bytes() == kUnbounded || --steps_until_recheck_ > 0) return;
  // Twice the bytes that didn't fit, because a target can waste up to half of its room on rounding.
  const int64_t wanted_bytes = 2 * (capacity_bytes() + failed_bytes_);
  lock.unlock();
  if (!has_room_for(wanted_bytes)) return;
  lock.lock();
  capacity_bytes_ = kUnbounded;
  failed_bytes_ = 0;
  // A quota on a network disk shows only when the bytes are written, so ever fewer steps are risked on finding it.
  steps_until_recheck_ = backoff_steps_ = 2 * backoff_steps_ + 1;
}

void OffloadBackend::warn_if_full() {
  std::unique_lock lock(failure_mutex_);
  if (failure_.empty() || std::exchange(has_warned_, true)) return;
  lock.unlock();
  TORCH_WARN("slimgrad: no more can be offloaded to ", name(), ": ", failure_,
             ". The rest is recomputed or kept, and gradients are right. This warning is given once.");
}

}  // namespace slimgrad::detail
