#include "memory/page_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace slimgrad::detail {
namespace {

// A shorter run of pages is cheaper to fault in anew than to move.
constexpr size_t kLeastMovedBytes = size_t{256} << 10U;

// Linux allows a process 65,530 mappings by default. Each block or idle range can become one when its neighbours are
// unmapped, and each seam adds one, so the pool takes at most half. Small blocks get only half of the ranges, so that a
// data set of small tensors leaves room for the activations.
constexpr size_t kMostSeams = 16384;
constexpr size_t kMostRanges = 16384;
constexpr size_t kLargeBlockBytes = size_t{4} << 20U;

size_t in_whole_pages(size_t bytes) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

}  // namespace

void* PagePool::allocate(size_t bytes) {
  bytes = in_whole_pages(bytes);
  if (live_blocks_ + idle_by_address_.size() >= (bytes < kLargeBlockBytes ? kMostRanges / 2 : kMostRanges)) {
    return nullptr;
  }
  const auto fit = idle_by_size_.lower_bound({bytes, nullptr});
  char* const block = fit != idle_by_size_.end() ? take_idle(*fit, bytes) : map_block(bytes);
  if (block == nullptr) return nullptr;
  ++live_blocks_;
  lent_bytes_ += bytes;
  return block;
}

// Maps a new range, and moves idle pages into it for as long as there are any.
char* PagePool::map_block(size_t bytes) {
  void* const mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    trim(0);
    return nullptr;
  }
  auto* const block = static_cast<char*>(mapped);
  seams_.insert({block, block + bytes});
  char* unfilled = block;
  for (size_t wanted = bytes; wanted > 0 && !idle_by_size_.empty();) {
    const auto [idle_bytes, from] = *idle_by_size_.rbegin();
    // One call of mremap can't cross a seam.
    const auto seam = seams_.upper_bound(from);
    const size_t run =
        std::min({idle_bytes, wanted, seam == seams_.end() ? wanted : static_cast<size_t>(*seam - from)});
    take_idle({idle_bytes, from}, run);
    wanted -= run;
    if (!can_move_ || run < kLeastMovedBytes || seams_.size() >= kMostSeams) {
      unmap(from, run);
    } else if (mremap(from, run, run, MREMAP_MAYMOVE | MREMAP_FIXED, unfilled) != MAP_FAILED) {
      forget_seams(from, run);
      unfilled += run;
      seams_.insert(unfilled);
    } else {
      // A failed mremap may have unmapped its destination, and another thread may have been given those addresses
      // since. They can be neither used nor unmapped, so the pool abandons them, and doesn't risk that again.
      can_move_ = false;
      unmap(from, run);
      unmap(block, unfilled - block);
      unmap(unfilled + run, block + bytes - (unfilled + run));
      return nullptr;
    }
  }
  return block;
}

void PagePool::deallocate(void* address, size_t bytes) {
  auto* begin = static_cast<char*>(address);
  bytes = in_whole_pages(bytes);
  --live_blocks_;
  lent_bytes_ -= bytes;
  const size_t least_idle_bytes = least_idle_bytes_;  // merging with idle neighbours doesn't count as using them
  if (const auto next = idle_by_address_.find(begin + bytes); next != idle_by_address_.end()) {
    const size_t more = next->second;
    take_idle({more, next->first}, more);
    bytes += more;
  }
  if (auto previous = idle_by_address_.lower_bound(begin); previous != idle_by_address_.begin()) {
    const auto [start, more] = *--previous;
    if (start + more == begin) {
      begin = take_idle({more, start}, more);
      bytes += more;
    }
  }
  add_idle(begin, bytes);
  least_idle_bytes_ = least_idle_bytes;
}

void PagePool::discard(void* address, size_t bytes) {
  bytes = in_whole_pages(bytes);
  --live_blocks_;
  lent_bytes_ -= bytes;
  unmap(static_cast<char*>(address), bytes);
}

void PagePool::trim(size_t idle_bytes) {
  while (idle_bytes_ > idle_bytes) {
    const auto smallest = *idle_by_size_.begin();
    const size_t bytes = std::min(smallest.first, in_whole_pages(idle_bytes_ - idle_bytes));
    unmap(take_idle(smallest, bytes), bytes);
  }
}

void PagePool::trim_unused() {
  trim(idle_bytes_ - least_idle_bytes_);
  least_idle_bytes_ = idle_bytes_;
}

void PagePool::add_idle(char* begin, size_t bytes) {
  idle_by_address_.emplace(begin, bytes);
  idle_by_size_.emplace(bytes, begin);
  idle_bytes_ += bytes;
}

char* PagePool::take_idle(std::pair<size_t, char*> range, size_t bytes) {
  const auto [size, begin] = range;
  idle_by_size_.erase(range);
  idle_by_address_.erase(begin);
  idle_bytes_ -= size;
  if (size > bytes) add_idle(begin + bytes, size - bytes);
  least_idle_bytes_ = std::min(least_idle_bytes_, idle_bytes_);
  return begin;
}

void PagePool::unmap(char* begin, size_t bytes) {
  munmap(begin, bytes);
  forget_seams(begin, bytes);
}

// A new mapping brings its own seams, so those at the edges of a hole aren't needed either.
void PagePool::forget_seams(char* begin, size_t bytes) {
  seams_.erase(seams_.lower_bound(begin), seams_.upper_bound(begin + bytes));
}

}  // namespace slimgrad::detail
