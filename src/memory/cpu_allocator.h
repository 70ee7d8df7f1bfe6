// Our allocator in front of PyTorch's for the CPU. It is put there on first use, and only passes calls on while there
// is neither a meter nor a lease.
#pragma once

#include "memory/meter.h"

namespace slimgrad::detail {

std::unique_ptr<Meter> start_cpu_meter(Meter::OtherThreads other_threads);

/// While one lives, large tensors come from the page pool, unless SLIMGRAD_PAGE_POOL=0.
class PagePoolLease {
 public:
  PagePoolLease();
  ~PagePoolLease();
  PagePoolLease(const PagePoolLease&) = delete;
  PagePoolLease& operator=(const PagePoolLease&) = delete;

  /// Every few steps, the pages that none of them needed are given back.
  void note_step() const;

 private:
  bool active_;
};

/// What the pool holds for later, which is resident and yet free.
int64_t idle_pool_bytes();

/// Returns the pool's idle pages to the system, all but `idle_bytes`.
void trim_pool(int64_t idle_bytes);

/// From now until the next step or the next call, the pool keeps no more idle pages than that.
void cap_pool(int64_t idle_bytes);

}  // namespace slimgrad::detail
