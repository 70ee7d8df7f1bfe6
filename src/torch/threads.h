// Which thread is running, and whose work it does.
#pragma once

#include <cstdint>

namespace slimgrad::detail {

/// Unlike a std::thread::id, it is never given to a later thread.
enum class ThreadId : uint64_t { kNone = 0 };

ThreadId current_thread();

/// In backward, the thread whose forward made the running node. None otherwise, and for the node that accumulates a
/// leaf's gradient, which all threads share.
ThreadId forward_thread();

}  // namespace slimgrad::detail
