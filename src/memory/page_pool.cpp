#include "memory/page_pool.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>

namespace slimgrad::detail {
namespace {

// A shorter run of pages is cheaper to fault in anew than to keep moving about, and a process may have only 65,530
// mappings.
constexpr size_t kLeastMovedBytes = size_t{256} << 10U;
constexpr size_t kMostSeams = 16384;

size_t in_whole_pages(size_t bytes) {
  static const auto page = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return (bytes + page - 1) / page * page;
}

}  // namespace

void* PagePool::allocate(size_t bytes) {
  bytes = in_whole_pages(bytes);
  if (const auto fit = idle_by_size_.lower_bound({bytes, nullptr}); fit != idle_by_size_.end())
    return take_idle(*fit, bytes);

  void* const mapped = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) {
    trim(0);
    return nullptr;
  }
  auto* const block = static_cast<char*>(mapped);
  seams_.insert({block, block + bytes});
  size_t filled = 0;
  for (size_t wanted = bytes; wanted > 0 && !idle_by_size_.empty();) {
    const auto largest = *idle_by_size_.rbegin();
    const size_t taken = std::min(largest.first, wanted);
    filled += move_pages(take_idle(largest, taken), taken, block + filled);
    wanted -= taken;
  }
  return block;
}

void PagePool::deallocate(void* address, size_t bytes) {
  auto* begin = static_cast<char*>(address);
  bytes = in_whole_pages(bytes);
  const size_t least_idle_bytes = least_idle_bytes_;  // joining neighbours is no use of them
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

// Returns how many bytes arrived. The rest go back to the system.
size_t PagePool::move_pages(char* from, size_t bytes, char* to) {
  size_t moved = 0;
  for (char* const end = from + bytes; from < end;) {
    const auto seam = seams_.upper_bound(from);
    const auto run = static_cast<size_t>((seam == seams_.end() ? end : std::min(*seam, end)) - from);
    if (run >= kLeastMovedBytes && seams_.size() < kMostSeams &&
        mremap(from, run, run, MREMAP_MAYMOVE | MREMAP_FIXED, to + moved) != MAP_FAILED) {
      moved += run;
      seams_.insert(to + moved);
      forget_seams(from, run);
    } else {
      unmap(from, run);
    }
    from += run;
  }
  return moved;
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
