#include "memory/resident.h"

#include <c10/util/Exception.h>
#include <fcntl.h>
#include <malloc.h>
#include <pthread.h>
#include <slimgrad/bytes.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <limits>
#include <mutex>
#include <utility>
#include <vector>

#include "memory/cpu_allocator.h"
#include "memory/proc_file.h"
#include "memory/reclaimer.h"

namespace slimgrad::detail {
namespace {

// A look takes some microseconds, so the next comes after this share of the way to the ceiling.
constexpr double kShareBetweenLooks = 0.25;
constexpr int64_t kLeastBytesBetweenLooks = 4_MiB;
// Free pages go this far below the ceiling, since more is allocated before the next look.
constexpr int64_t kCeilingMarginBytes = 24_MiB;
// malloc_trim walks the whole heap, so it runs again only when the process has grown by this much.
constexpr int64_t kGrowthBetweenMallocTrims = 8_MiB;

struct Ceilings {
  Ceilings() {
    pthread_atfork([] { instance().mutex.lock(); }, [] { instance().mutex.unlock(); },
                   [] {
                     instance().all.clear();  // the limits are the parent's
                     instance().any = false;
                     instance().mutex.unlock();
                   });
  }

  static Ceilings& instance() {
    static auto* const ceilings = new Ceilings;  // never destroyed: tensors may outlive static objects
    return *ceilings;
  }

  std::atomic<bool> any = false;
  std::atomic<int64_t> bytes_until_look = 0;
  std::atomic<int64_t> bytes_after_malloc_trim = 0;
  std::mutex mutex;  // also for the ceilings' own fields
  std::vector<ResidentCeiling*> all;
};

int64_t status_bytes(std::string_view key) {
  return read_number("/proc/self/status", key).value_or(0) * 1_KiB;
}

void tell_of_ceilings() {
  if (Reclaimer* const reclaimer = Reclaimer::installed()) reclaimer->after_ceiling_change();
}

}  // namespace

void populate_pages(void* begin, int64_t bytes, bool for_writing) {
  constexpr int kPopulateRead = 22;  // older C libraries have no names for these
  constexpr int kPopulateWrite = 23;
  static const auto page = static_cast<uintptr_t>(sysconf(_SC_PAGESIZE));
  const uintptr_t before = reinterpret_cast<uintptr_t>(begin) % page;
  madvise(static_cast<char*>(begin) - before, bytes + before, for_writing ? kPopulateWrite : kPopulateRead);
}

int64_t resident_bytes() {
  const int64_t bytes = status_bytes("VmRSS:");
  TORCH_CHECK(bytes > 0, "slimgrad: a limit needs /proc to see resident memory. Give a budget instead.");
  return bytes;
}

Resident resident_memory() {
  std::array<char, 256> text{};  // "size resident shared ...", in pages
  if (const int file = open("/proc/self/statm", O_RDONLY | O_CLOEXEC); file >= 0) {
    std::ignore = read(file, text.data(), text.size() - 1);
    close(file);
  }
  char* rest = text.data();
  const auto next_bytes = [&]() -> int64_t { return std::strtoll(rest, &rest, 10) * sysconf(_SC_PAGESIZE); };
  next_bytes();
  return {next_bytes(), next_bytes()};
}

bool ResidentCeiling::is_set() const {
  const std::scoped_lock lock(Ceilings::instance().mutex);
  return bytes_ > 0;
}

bool ResidentCeiling::make_room(int64_t new_bytes) {
  look(new_bytes);
  const auto ceiling_bytes = lowest_bytes();
  return !ceiling_bytes || resident_memory().all + new_bytes <= *ceiling_bytes - kCeilingMarginBytes;
}

void ResidentCeiling::set(int64_t bytes) {
  Ceilings& ceilings = Ceilings::instance();
  std::unique_lock lock(ceilings.mutex);
  bytes_ = bytes;
  ceilings.bytes_until_look = 0;
  if (std::ranges::find(ceilings.all, this) != ceilings.all.end()) return;
  last_high_water_bytes_ = status_bytes("VmHWM:");
  ceilings.all.push_back(this);
  ceilings.any = true;
  lock.unlock();
  tell_of_ceilings();
}

void ResidentCeiling::lift() {
  Ceilings& ceilings = Ceilings::instance();
  std::unique_lock lock(ceilings.mutex);
  const bool was_set = std::erase(ceilings.all, this) > 0;
  ceilings.any = !ceilings.all.empty();
  bytes_ = excess_bytes_ = 0;
  lock.unlock();
  if (was_set) tell_of_ceilings();
}

std::optional<int64_t> ResidentCeiling::lowest_bytes() {
  Ceilings& ceilings = Ceilings::instance();
  const std::scoped_lock lock(ceilings.mutex);
  if (ceilings.all.empty()) return std::nullopt;
  return std::ranges::min(ceilings.all, {}, &ResidentCeiling::bytes_)->bytes_;
}

int64_t ResidentCeiling::take_excess_bytes() {
  look(0);
  // The kernel's own peak also covers what isn't a tensor, but it tells something only when it has risen.
  const int64_t high_water_bytes = status_bytes("VmHWM:");
  const std::scoped_lock lock(Ceilings::instance().mutex);
  if (bytes_ > 0 && std::exchange(last_high_water_bytes_, high_water_bytes) < high_water_bytes) {
    excess_bytes_ = std::max(excess_bytes_, high_water_bytes - bytes_);
  }
  return std::exchange(excess_bytes_, 0);
}

bool ResidentCeiling::is_look_due(int64_t bytes) {
  Ceilings& ceilings = Ceilings::instance();
  return ceilings.any.load(std::memory_order_relaxed) && (ceilings.bytes_until_look -= bytes) <= 0;
}

void ResidentCeiling::look(int64_t new_bytes, int64_t reused_bytes) {
  Ceilings& ceilings = Ceilings::instance();
  int64_t now_bytes = status_bytes("VmRSS:");
  int64_t lowest_bytes = std::numeric_limits<int64_t>::max();
  {
    const std::scoped_lock lock(ceilings.mutex);
    for (ResidentCeiling* ceiling : ceilings.all) {
      ceiling->excess_bytes_ = std::max(ceiling->excess_bytes_, now_bytes - ceiling->bytes_);
      lowest_bytes = std::min(lowest_bytes, ceiling->bytes_);
    }
  }
  Reclaimer* const reclaimer = Reclaimer::installed();
  const int64_t over_bytes = now_bytes + new_bytes - (lowest_bytes - kHostSlackBytes);
  if (reclaimer != nullptr && over_bytes > 0 && reclaimer->reclaim(over_bytes, reused_bytes)) {
    now_bytes = status_bytes("VmRSS:");
  }
  const int64_t idle_bytes = idle_pool_bytes();
  const int64_t used_bytes = now_bytes - idle_bytes + new_bytes;
  const int64_t spare_bytes = lowest_bytes - kCeilingMarginBytes - used_bytes;
  ceilings.bytes_until_look =
      std::max(kLeastBytesBetweenLooks,
               static_cast<int64_t>(kShareBetweenLooks * static_cast<double>(spare_bytes - idle_bytes)));
  if (spare_bytes < idle_bytes) trim_pool(std::max<int64_t>(spare_bytes, 0));
  ceilings.bytes_after_malloc_trim = std::min<int64_t>(ceilings.bytes_after_malloc_trim, used_bytes);
  if (spare_bytes >= 0 || used_bytes < ceilings.bytes_after_malloc_trim + kGrowthBetweenMallocTrims) return;
  trim_malloc();
  ceilings.bytes_after_malloc_trim = status_bytes("VmRSS:") + new_bytes;
}

void trim_malloc() {
#ifdef __GLIBC__
  malloc_trim(0);
#endif
}

}  // namespace slimgrad::detail
