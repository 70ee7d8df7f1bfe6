#include "offload/backend.h"

namespace slimgrad::detail {

std::shared_ptr<OffloadBackend> OffloadBackend::open(const std::string& place) {
  TORCH_CHECK_VALUE(!place.empty(), "slimgrad: offload is empty. Give \"cpu\" or a folder.");
  return place == "cpu" ? open_host_store() : open_folder_store(place);
}

void OffloadBackend::note_failure(const std::string& cause) {
  const std::scoped_lock lock(failure_mutex_);
  if (failure_.empty()) failure_ = cause;
}

void OffloadBackend::warn_if_full() {
  std::unique_lock lock(failure_mutex_);
  if (failure_.empty() || std::exchange(has_warned_, true)) return;
  lock.unlock();
  TORCH_WARN("slimgrad: no more can be offloaded to ", name(), ": ", failure_,
             ". The rest is recomputed or kept, and gradients are right. This warning is given once.");
}

}  // namespace slimgrad::detail
