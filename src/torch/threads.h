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
  bool is_in_kernel = false;  ///< In a parallel loop, and so perhaps on one of its workers.
};

Caller current_caller();

}  // namespace slimgrad::detail
