// One thread's turn at a step's tape.
#pragma once

#include <chrono>

#include "scope/step.h"

namespace slimgrad::detail {

/// See Note [Taking turns].
class Step::Lock {
 public:
  explicit Lock(Step& step) : Lock(step, std::unique_lock(step.turn_mutex_)) {}

  Lock(Step& step, std::unique_lock<std::mutex> lock)
      : step_(step), lock_(std::move(lock)), trusted_(step.as_listener_) {
    step_.turn_owner_ = std::this_thread::get_id();
    step_.baselines_.suspend(step_.tape_->values().own_bytes());
    step_.read_messages();
  }

  ~Lock() {
    step_.read_messages();
    step_.baselines_.resume();
    step_.turn_owner_ = std::thread::id();
  }

  Lock(const Lock&) = delete;
  Lock& operator=(const Lock&) = delete;

  /// An empty lock if this thread has the turn already, or another doesn't end its own in time.
  static std::unique_lock<std::mutex> try_lock(Step& step, std::chrono::milliseconds patience = {}) {
    if (step.is_own_turn()) return {};
    std::unique_lock lock(step.turn_mutex_, std::try_to_lock);
    for (; !lock && patience.count() > 0; --patience) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      (void)lock.try_lock();
    }
    return lock;
  }

 private:
  Step& step_;
  std::unique_lock<std::mutex> lock_;
  TrustedAccessGuard trusted_;
};

}  // namespace slimgrad::detail
