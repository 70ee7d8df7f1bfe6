// Bringing homes from the disk into the kernel's cache while the processor computes.
#pragma once

#include <condition_variable>
#include <deque>
#include <mutex>

#include "paging/home.h"

namespace slimgrad::detail {

/// It has a thread while it has work. Any thread may call it, and it is never destroyed.
class ReadAhead {
 public:
  static ReadAhead& instance();

  /// Returns at once. The pages don't become resident in the process.
  void request(FileRange range);

 private:
  void work();

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::deque<FileRange> queue_;
  bool has_thread_ = false;
};

}  // namespace slimgrad::detail
