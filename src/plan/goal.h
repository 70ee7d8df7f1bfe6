#pragma once

#include <cstdint>

namespace slimgrad::detail::plan {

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

  bool operator==(const Goal&) const = default;
};

}  // namespace slimgrad::detail::plan
