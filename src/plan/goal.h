#pragma once

#include <cstdint>

namespace slimgrad::detail::plan {

/// A third place for a value, beside holding and recomputing it.
struct Offload {
  double seconds_per_byte = 0;  ///< One way.
  int64_t capacity_bytes = 0;   ///< None where there is no such place.

  [[nodiscard]] double one_way_seconds(int64_t bytes) const {
    constexpr double kStartSeconds = 1e-5;
    return kStartSeconds + seconds_per_byte * static_cast<double>(bytes);
  }

  bool operator==(const Offload&) const = default;
};

/// How hard to try.
struct Goal {
  enum class Kind {
    kFree,    ///< Only what costs next to nothing. The peak is never above plain's.
    kBudget,  ///< The least time within `budget_bytes`.
    kLeast,   ///< The least memory that is possible without thrashing.
  };

  Kind kind = Kind::kFree;
  /// With kLeast, that of a scope around it or inside it, if any: it decides on errors and warnings, not on evictions.
  int64_t budget_bytes = 0;
  /// Smaller values aren't worth a replay.
  int64_t min_evicted_bytes = 1024;
  /// For tests of exactness: evict whatever can be, as soon as it can be, whatever it costs.
  bool evict_everything = false;
  Offload offload;

  bool operator==(const Goal&) const = default;
};

}  // namespace slimgrad::detail::plan
