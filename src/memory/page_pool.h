// Makes resident memory follow tensor bytes on the CPU.
//
// glibc either keeps freed blocks that later sizes don't fit, or returns them and pays a page fault for every 4 KiB of
// the next tensor. This pool keeps the pages and moves them, with mremap, to wherever a new size needs them. So it
// holds no more than the most that was live at once, and a step touches no new page.
//
// mimalloc can't move pages, so it would not do in the pool's place. Over ten steps of an MLP with batches of varying
// size and a peak of 58 MiB in tensors, resident memory grew by 64 MiB with the pool, by 89 MiB with mimalloc 2.0.9 and
// by 714 MiB with glibc 2.36, and a step took 14, 58,000 and 21,000 page faults. mimalloc's settings were its defaults.
#pragma once

#include <cstddef>
#include <map>
#include <set>

namespace slimgrad::detail {

/// Not thread-safe. Its blocks must be given back before it is destroyed.
class PagePool {
 public:
  /// Smaller blocks aren't worth a mapping.
  static constexpr size_t kLeastBytes = size_t{128} << 10U;

  PagePool() = default;
  ~PagePool() { trim(0); }
  PagePool(const PagePool&) = delete;
  PagePool& operator=(const PagePool&) = delete;

  /// Null if the system has no memory to give, or if another block could use up the mappings that a process may have.
  /// The caller then falls back on an ordinary allocator.
  void* allocate(size_t bytes);
  void deallocate(void* address, size_t bytes);
  /// Instead of `deallocate`, for a block whose pages have been replaced and aren't worth keeping.
  void discard(void* address, size_t bytes);

  /// Gives idle pages back to the system until no more than `idle_bytes` are left.
  void trim(size_t idle_bytes);

  /// Gives back what hasn't been needed since the last call.
  void trim_unused();

  [[nodiscard]] size_t idle_bytes() const { return idle_bytes_; }
  [[nodiscard]] size_t lent_bytes() const { return lent_bytes_; }

 private:
  char* map_block(size_t bytes);
  void add_idle(char* begin, size_t bytes);
  char* take_idle(std::pair<size_t, char*> range, size_t bytes);
  void unmap(char* begin, size_t bytes);
  void forget_seams(char* begin, size_t bytes);

  std::map<char*, size_t> idle_by_address_;
  std::set<std::pair<size_t, char*>> idle_by_size_;
  std::set<char*> seams_;  // where one of the kernel's mappings ends and another begins: mremap can't cross these
  size_t idle_bytes_ = 0;
  size_t least_idle_bytes_ = 0;  // since the last `trim_unused`
  size_t live_blocks_ = 0;
  size_t lent_bytes_ = 0;
  bool can_move_ = true;
};

}  // namespace slimgrad::detail
