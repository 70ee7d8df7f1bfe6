// What the user asked of a step.
#pragma once

#include <cstdint>

namespace slimgrad::detail::plan {

/// The speed and size of the offload store: host memory or a disk, where an evicted value can wait for backward.
struct Offload {
  double seconds_per_byte = 0;  ///< One way.
  int64_t capacity_bytes = 0;   ///< 0 turns offloading off.

  [[nodiscard]] double one_way_seconds(int64_t bytes) const {
    constexpr double kStartSeconds = 1e-5;
    return kStartSeconds + seconds_per_byte * static_cast<double>(bytes);
  }

  bool operator==(const Offload&) const = default;
};

struct Goal {
  enum class Kind {
    kFree,    ///< No budget: only evictions that cost next to nothing. The peak is never above plain PyTorch's.
    kBudget,  ///< The least time within `budget_bytes`.
    kLeast,   ///< The least memory that is possible without thrashing.
  };

  Kind kind = Kind::kFree;
  /// With kLeast, the budget of an enclosing or inner scope, if any. It then affects only errors and warnings.
  int64_t budget_bytes = 0;
  /// Smaller values aren't worth a replay.
  int64_t min_evicted_bytes = 1024;
  /// For tests of exactness: evict whatever can be, as soon as it can be, whatever it costs.
  bool evict_everything = false;
  Offload offload;
  /// With kBudget: also makes the evictions of kFree, however much room there is. A limit is a bound, not an allowance.
  bool evicts_cheap_values = false;

  bool operator==(const Goal&) const = default;
};

}  // namespace slimgrad::detail::plan
