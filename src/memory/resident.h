// The process's resident memory, held against a limit during steps and between them.
#pragma once

#include <cstdint>

namespace slimgrad::detail {

int64_t resident_bytes();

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

  /// The most by which resident memory has been above the ceiling since the last call.
  int64_t take_excess_bytes();

  /// Whether the allocator should call `look`, now that `bytes` more are allocated or freed.
  static bool is_look_due(int64_t bytes);
  /// Notes what is resident, and makes room for `new_bytes` more if it can.
  static void look(int64_t new_bytes);

 private:
  int64_t bytes_ = 0;
  int64_t excess_bytes_ = 0;
  int64_t last_high_water_bytes_ = 0;
};

}  // namespace slimgrad::detail
