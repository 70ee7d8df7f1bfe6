// Page-locked host memory, which an accelerator can copy to while it computes.
#pragma once

#include <ATen/core/Tensor.h>

#include <atomic>
#include <map>
#include <mutex>
#include <vector>

namespace slimgrad::detail {

/// The bound on what is pinned: SLIMGRAD_PINNED_MEMORY, or this rank's part of half the host's free memory.
int64_t most_pinned_bytes();

/// What the process has pinned. Saved tensors and paged ones count against each other's bound.
struct PinnedBytes {
  std::atomic<int64_t> in_pools = 0;
  std::atomic<int64_t> in_homes = 0;
};
PinnedBytes& pinned_bytes();

/// Lends buffers, and keeps them for the next step. Any thread may call it.
class PinnedPool {
 public:
  explicit PinnedPool(int64_t most_bytes) : most_bytes_(most_bytes) {}
  ~PinnedPool() { pinned_bytes().in_pools -= pinned_bytes_; }
  PinnedPool(const PinnedPool&) = delete;
  PinnedPool& operator=(const PinnedPool&) = delete;

  /// Byte tensors that hold at least `bytes` together, or none if the pool would have to outgrow its bound.
  std::vector<at::Tensor> take(int64_t bytes);
  void give_back(std::vector<at::Tensor> buffers);

  /// The bytes of the idle buffers, and those by which the pool may still grow.
  [[nodiscard]] int64_t free_bytes();

 private:
  at::Tensor take_one(int64_t bytes);

  const int64_t most_bytes_;
  std::mutex mutex_;
  std::multimap<int64_t, at::Tensor> idle_;
  int64_t pinned_bytes_ = 0;
};

}  // namespace slimgrad::detail
