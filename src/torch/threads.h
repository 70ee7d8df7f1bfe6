// Which thread is running, and whose work it does.
#pragma once

#include <cstdint>

namespace slimgrad::detail {

/// Unlike a std::thread::id, it is never given to a later thread.
enum class ThreadId : uint64_t { kNone = 0 };

ThreadId current_thread();

struct Caller {
  ThreadId thread = ThreadId::kNone;
  /// The thread that made the running node. None outside backward, and for the node that accumulates a leaf's gradient,
  /// which all threads share.
  ThreadId forward_thread = ThreadId::kNone;
  bool is_in_backward = false;
  /// It works for a caller that can't be traced: in a kernel's parallel loop, on a collective or on a forked task.
  bool is_helper = false;
};

Caller current_caller();

}  // namespace slimgrad::detail
