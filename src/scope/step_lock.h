// The lock under which one thread at a time works on a step.
//
// Note [The step's lock]
// It isn't held while forward's operators run. It is during replays, and its owner may take the GIL, to run a custom
// function or to free a tensor. Callbacks can come with the GIL held, or from the owner itself, so none blocks on it. A
// destructor leaves an event, which the owner handles before it unlocks. A write waits briefly, and then leaves an
// event with a copy of the old contents. An allocation goes ahead without making room.
#pragma once

#include <c10/core/Storage.h>

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <vector>

#include "tape/call.h"

namespace slimgrad::detail {

/// Autograd has let go of a saved tensor, or else a storage is about to be written.
struct DeferredEvent {
  SavedId released = plan::kNone;
  c10::Storage written;
  c10::Storage snapshot;  ///< Of `written`, from before the write.
};

/// Any thread may call it. It is Lockable, and not recursive.
class StepLock {
 public:
  void lock();
  void unlock();
  /// False if this thread has the lock already, or another doesn't give it up within `patience`.
  bool try_lock(std::chrono::milliseconds patience = {});

  [[nodiscard]] bool is_held_by_this_thread() const { return owner_ == std::this_thread::get_id(); }

  void defer(DeferredEvent event);
  std::vector<DeferredEvent> take_deferred();
  [[nodiscard]] bool has_deferred() const { return has_events_; }

 private:
  std::mutex mutex_;
  std::atomic<std::thread::id> owner_;
  std::mutex events_mutex_;
  std::vector<DeferredEvent> events_;
  std::atomic<bool> has_events_ = false;
};

}  // namespace slimgrad::detail
