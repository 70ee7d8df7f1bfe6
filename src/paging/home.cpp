#include "paging/home.h"

#include <c10/util/Exception.h>
#include <sys/mman.h>
#include <unistd.h>

#include <system_error>

namespace slimgrad::detail {
namespace {

// Below this, rounding to huge pages would waste more of the disk than it gains in time.
constexpr int64_t kLeastHugeBytes = 2 * kHugePageBytes;
constexpr int kReadAndWrite = PROT_READ | PROT_WRITE;

int64_t rounded_up(int64_t bytes, int64_t unit) {
  return (bytes + unit - 1) / unit * unit;
}

int64_t bytes_past(const char* address, int64_t unit) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(address) % unit);
}

std::span<char> whole_units_in(std::span<char> memory, int64_t unit) {
  const int64_t skipped = (unit - bytes_past(memory.data(), unit)) % unit;
  if (skipped >= std::ssize(memory)) return {};
  return memory.subspan(skipped, (std::ssize(memory) - skipped) / unit * unit);
}

/// Addresses with nothing behind them, from a multiple of `alignment` on.
std::span<char> reserve_addresses(int64_t bytes, int64_t alignment) {
  void* const mapped = mmap(nullptr, bytes + alignment, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapped == MAP_FAILED) throw std::system_error(errno, std::generic_category());
  auto* const first = static_cast<char*>(mapped);
  const int64_t skipped = (alignment - bytes_past(first, alignment)) % alignment;
  if (skipped > 0) munmap(first, skipped);
  munmap(first + skipped + bytes, alignment - skipped);
  return {first + skipped, static_cast<size_t>(bytes)};
}

}  // namespace

Home::Home(Folder& folder, int64_t bytes)
    : is_overlay_(false),
      is_huge_(bytes >= kLeastHugeBytes),
      extent_(folder.take(bytes, is_huge_)),
      offset_(extent_->offset()) {
  const int64_t unit = is_huge_ ? kHugePageBytes : sysconf(_SC_PAGESIZE);
  pages_ = reserve_addresses(rounded_up(bytes, unit), unit);
  if (map(MAP_SHARED)) return;
  const int error = errno;
  munmap(pages_.data(), pages_.size());
  throw std::system_error(error, std::generic_category());
}

Home::Home(Folder& folder, std::span<char> memory)
    : pages_(whole_units_in(memory, sysconf(_SC_PAGESIZE))), is_overlay_(true), is_huge_(bytes() >= kLeastHugeBytes) {
  // A huge page must begin at a multiple of its size both in the file and in memory.
  const int64_t skipped = is_huge_ ? bytes_past(pages_.data(), kHugePageBytes) : 0;
  extent_ = folder.take(skipped + bytes(), is_huge_);
  offset_ = extent_->offset() + skipped;
  write(0, pages_);
  if (map(MAP_SHARED)) return;
  const int error = errno;
  if (msync(pages_.data(), pages_.size(), MS_ASYNC) != 0) {  // the failed call has unmapped what was there
    make_ordinary();
    TORCH_INTERNAL_ASSERT(extent_->file()->read(offset_, pages_));
  }
  throw std::system_error(error, std::generic_category());
}

Home::~Home() {
  if (is_overlay_) {
    make_ordinary();
  } else {
    munmap(pages_.data(), pages_.size());
  }
}

bool Home::map(int sharing) const {
  const auto flags = static_cast<int>(static_cast<unsigned>(sharing) | MAP_FIXED | MAP_NORESERVE);
  if (mmap(pages_.data(), pages_.size(), kReadAndWrite, flags, extent_->file()->descriptor(), offset_) == MAP_FAILED) {
    return false;
  }
  const std::span<char> huge = whole_units_in(pages_, kHugePageBytes);
  if (is_huge_ && sharing == MAP_SHARED) madvise(huge.data(), huge.size(), MADV_HUGEPAGE);
  return true;
}

// This replaces mappings and adds none, so it can't fail for want of them. If it did, the allocator would hand out
// memory that is another tensor's home.
void Home::make_ordinary() const {
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED | MAP_NORESERVE;
  if (mmap(pages_.data(), pages_.size(), kReadAndWrite, kFlags, -1, 0) == MAP_FAILED) std::terminate();
}

void Home::write(int64_t offset, std::span<const char> contents) const {
  extent_->file()->write(offset_ + offset, contents);
}

void Home::drop() const {
  madvise(pages_.data(), pages_.size(), MADV_DONTNEED);
}

// Where the system won't promise the memory for a private copy, the child may read and not write.
void Home::make_private() const {
  if (map(MAP_PRIVATE)) return;
  std::ignore =
      mmap(pages_.data(), pages_.size(), PROT_READ, MAP_PRIVATE | MAP_FIXED, extent_->file()->descriptor(), offset_);
}

}  // namespace slimgrad::detail
