#include "paging/read_ahead.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/mman.h>

#include <thread>

#include "memory/resident.h"

namespace slimgrad::detail {
namespace {

// Older requests are for tensors that have been used by now.
constexpr size_t kMostRequests = 32;
constexpr auto kLongestIdle = std::chrono::seconds(2);

// POSIX_FADV_WILLNEED reads into small pages, which then take ten times as long to dirty as huge ones. A fault in a
// mapping that asks for huge pages reads into those, so one is made for a moment.
void read_into_cache(const FileRange& range) {
  if (!range.is_huge) {
    posix_fadvise(range.file->descriptor(), range.offset, range.bytes, POSIX_FADV_WILLNEED);
    return;
  }
  const int64_t offset = range.offset / kHugePageBytes * kHugePageBytes;
  const int64_t bytes = range.offset + range.bytes - offset;
  void* const mapped = mmap(nullptr, bytes, PROT_READ, MAP_SHARED, range.file->descriptor(), offset);
  if (mapped == MAP_FAILED) return;
  madvise(mapped, bytes, MADV_HUGEPAGE);
  for (int64_t done = 0; done < bytes; done += kHugePageBytes) {
    char* const piece = static_cast<char*>(mapped) + done;
    if (unsigned char is_cached = 0; mincore(piece, 1, &is_cached) == 0 && (is_cached & 1U) != 0) continue;
    const int64_t piece_bytes = std::min(kHugePageBytes, bytes - done);
    populate_pages(piece, piece_bytes, /*for_writing=*/false);
    madvise(piece, piece_bytes, MADV_DONTNEED);
  }
  munmap(mapped, bytes);
}

}  // namespace

ReadAhead& ReadAhead::instance() {
  // A forked child starts afresh, since it lacks the thread, which may have held the lock.
  static ReadAhead* current = [] {
    pthread_atfork(nullptr, nullptr, [] { current = new ReadAhead; });
    return new ReadAhead;
  }();
  return *current;
}

void ReadAhead::request(FileRange range) {
  const std::scoped_lock lock(mutex_);
  if (queue_.size() >= kMostRequests) queue_.pop_front();
  queue_.push_back(std::move(range));
  has_work_.notify_one();
  if (!has_thread_) std::thread([this] { work(); }).detach();
  has_thread_ = true;
}

void ReadAhead::work() {
  std::unique_lock lock(mutex_);
  while (has_work_.wait_for(lock, kLongestIdle, [&] { return !queue_.empty(); })) {
    const FileRange range = std::move(queue_.front());
    queue_.pop_front();
    lock.unlock();
    read_into_cache(range);
    lock.lock();
  }
  has_thread_ = false;
}

}  // namespace slimgrad::detail
