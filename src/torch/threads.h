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

/// Notices whether the program uses PyTorch on more than one thread, from its construction on.
class ConcurrencyProbe {
 public:
  ConcurrencyProbe();

  /// Whether two of the program's own threads have allocated CPU tensors since, or Python has other threads at work.
  [[nodiscard]] bool has_seen_other_threads() const;

 private:
  uint64_t thread_switches_;
};

}  // namespace slimgrad::detail
