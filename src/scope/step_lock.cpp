#include "scope/step_lock.h"

namespace slimgrad::detail {

void StepLock::lock() {
  mutex_.lock();
  owner_ = std::this_thread::get_id();
}

void StepLock::unlock() {
  owner_ = std::thread::id();
  mutex_.unlock();
}

bool StepLock::try_lock(std::chrono::milliseconds patience) {
  if (is_held_by_this_thread()) return false;
  for (; !mutex_.try_lock(); --patience) {  // ThreadSanitizer doesn't understand a timed mutex
    if (patience.count() == 0) return false;
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  }
  owner_ = std::this_thread::get_id();
  return true;
}

void StepLock::defer(DeferredEvent event) {
  const std::scoped_lock lock(events_mutex_);
  events_.push_back(std::move(event));
  has_events_ = true;
}

std::vector<DeferredEvent> StepLock::take_deferred() {
  const std::scoped_lock lock(events_mutex_);
  has_events_ = false;
  return std::exchange(events_, {});
}

}  // namespace slimgrad::detail
