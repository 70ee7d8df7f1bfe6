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

/// From now on no meter counts the block at `address`, and the Reclaimer is told before it is freed. It must be freed
/// through PyTorch's CPU allocator.
void hand_block_to_reclaimer(void* address);

/// Puts our allocator in front of PyTorch's, if it isn't there yet.
void install_cpu_allocator();

/// While it lives, meters count `bytes` as if this thread had allocated them. Their listeners make room first.
class BorrowedBytes {
 public:
  explicit BorrowedBytes(int64_t bytes);
  ~BorrowedBytes();
  BorrowedBytes(const BorrowedBytes&) = delete;
  BorrowedBytes& operator=(const BorrowedBytes&) = delete;
};

/// What the pool holds for later, which is resident and yet free.
int64_t idle_pool_bytes();

/// That, and the blocks that it has lent.
int64_t pool_bytes();

/// Returns the pool's idle pages to the system, all but `idle_bytes`.
void trim_pool(int64_t idle_bytes);

/// From now until the next step or the next call, the pool keeps no more idle pages than that.
void cap_pool(int64_t idle_bytes);

}  // namespace slimgrad::detail
