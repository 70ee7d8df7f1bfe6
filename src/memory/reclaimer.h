// Resident memory that a limit may count as free, since paging can give it back at any moment.
#pragma once

#include <atomic>
#include <cstdint>

namespace slimgrad::detail {

/// Any thread may call it, without the lock of the allocator or of the ceilings.
class Reclaimer {
 public:
  virtual ~Reclaimer() = default;

  struct Bytes {
    int64_t in_files = 0;  ///< Mapped pages of tensors that have a home.
    int64_t movable = 0;   ///< Ordinary memory that may be given one.
  };
  /// Apart from what meters count already.
  virtual Bytes reclaimable_bytes() = 0;

  /// Lowers resident memory by `bytes`, as far as it can. An allocation is about to take `reused_bytes` of the pool's
  /// idle pages. Returns whether it did anything.
  virtual bool reclaim(int64_t bytes, int64_t reused_bytes) = 0;

  /// Whether it has had to reclaim under the present ceilings.
  [[nodiscard]] virtual bool is_short() const = 0;

  /// For a block that it was handed. Returns whether the block's pages have been replaced.
  virtual bool before_free(void* address) = 0;

  virtual void after_ceiling_change() = 0;

  /// Null until something may be paged. It lives as long as the process.
  static Reclaimer* installed() { return installed_.load(std::memory_order_acquire); }

 protected:
  static inline std::atomic<Reclaimer*> installed_ = nullptr;
};

}  // namespace slimgrad::detail
