// The process's resident memory, held against a limit during steps and between them.
#pragma once

#include <cstdint>
#include <optional>

namespace slimgrad::detail {

/// What a limit leaves free on the CPU for what isn't a tensor.
inline constexpr int64_t kHostSlackBytes = int64_t{48} * 1024 * 1024;

int64_t resident_bytes();

struct Resident {
  int64_t all = 0;
  int64_t in_files = 0;  ///< Shared memory included.
};
/// It is quick enough to be asked every millisecond.
Resident resident_memory();

/// Makes the whole pages in a range resident at once, where Linux can (from 5.14 on).
void populate_pages(void* begin, int64_t bytes, bool for_writing);

/// Returns the pages of freed small blocks to the system, where the C library can.
void trim_malloc();

/// While one is set, the CPU allocator looks at resident memory now and then, and near the ceiling every few MiB.
/// There it returns the free pages of the page pool and of malloc to the system. Any thread may call it.
class ResidentCeiling {
 public:
  ResidentCeiling() = default;
  ~ResidentCeiling() { lift(); }
  ResidentCeiling(const ResidentCeiling&) = delete;
  ResidentCeiling& operator=(const ResidentCeiling&) = delete;

  void set(int64_t bytes);
  void lift();
  [[nodiscard]] bool is_set() const;

  /// The most by which resident memory has been above the ceiling since the last call.
  int64_t take_excess_bytes();

  /// Whether the allocator should call `look`, now that `bytes` more are allocated or freed.
  static bool is_look_due(int64_t bytes);
  /// Notes what is resident, and makes room for `new_bytes` more if it can, beside `reused_bytes` of the pool's idle
  /// pages.
  static void look(int64_t new_bytes, int64_t reused_bytes = 0);

  /// Like `look`, for pages that can do without being resident. Returns whether there is room for them.
  static bool make_room(int64_t new_bytes);

  /// The lowest that is set, if any.
  static std::optional<int64_t> lowest_bytes();

 private:
  int64_t bytes_ = 0;
  int64_t excess_bytes_ = 0;
  int64_t last_high_water_bytes_ = 0;
};

}  // namespace slimgrad::detail
