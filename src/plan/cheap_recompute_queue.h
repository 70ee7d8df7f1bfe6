// The choice of what to evict when there is no budget.
#pragma once

#include <optional>
#include <queue>

#include "plan/liveness.h"

namespace slimgrad::detail::plan {

/// The saved values that a few memory-bound operators can recompute, such as an activation function's result, with the
/// least time per byte first. Where those are less than 30% of what is saved, as in a frozen network whose linear
/// layers save no inputs, values that also take a matrix product follow.
class CheapRecomputeQueue {
 public:
  void offer(const Liveness& liveness, ValueId value);

  /// Removes and returns the best value if it adds at most `seconds` of replays, or else kNone.
  ValueId take(const Liveness& liveness, double seconds);

 private:
  struct Entry {
    double seconds_per_byte;
    double seconds;
    ValueId value;
    bool takes_product;

    bool operator<(const Entry& other) const {
      return seconds_per_byte != other.seconds_per_byte ? seconds_per_byte > other.seconds_per_byte
                                                        : value > other.value;
    }
  };

  static std::optional<Entry> evaluate(const Liveness& liveness, ValueId value);

  static ValueId take_from(std::priority_queue<Entry>& queue, const Liveness& liveness, double seconds);

  std::priority_queue<Entry> memory_bound_;
  std::priority_queue<Entry> with_products_;
};

}  // namespace slimgrad::detail::plan
