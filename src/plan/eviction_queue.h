// The greedy choice of what to evict when room is needed.
#pragma once

#include <vector>

#include "plan/liveness.h"

namespace slimgrad::detail::plan {

/// The values that may be evicted, best first: big, cheap to recompute and not due for a long time.
///
/// The score follows that of Dynamic Tensor Rematerialization (DTR; Kirisame et al., 2021): cost / (bytes x staleness).
/// As there, the cost includes the value's evicted neighbourhood, the evicted ancestors and descendants that would be
/// replayed with it, which leaves checkpoints at intervals. In place of staleness we use the distance to the next use,
/// which autograd's order lets us know. Scores mostly rise, so a heap keeps them as lower bounds and only the best one
/// is recomputed.
class EvictionQueue {
 public:
  /// Adds `value`, or notes that it may have become cheaper. Values that a plan evicts (`planned`) go first.
  void offer(const Liveness& liveness, ValueId value, bool planned);
  void remove(const Liveness& liveness, ValueId value);

  /// Removes and returns the best value, or kNone. `cursor` is the operator that forward or backward has come to.
  ValueId take(const Liveness& liveness, OpId cursor);

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  struct Candidate {
    double seconds = 0;
    int32_t version = 0;  ///< Heap entries of other versions are dead.
    bool offered = false;
    bool planned = false;
    bool waiting = false;
    int times_taken = 0;
  };
  struct Entry {
    double score;
    ValueId value;
    int32_t version;

    bool operator<(const Entry& other) const {
      return score != other.score ? score > other.score : value > other.value;
    }
  };

  [[nodiscard]] bool is_dead(const Entry& entry) const { return entry.version != candidates_[entry.value].version; }
  [[nodiscard]] double score(const Liveness& liveness, ValueId value, OpId cursor) const;
  double neighbourhood_seconds(const Liveness& liveness, ValueId value);
  void refresh_heap(const Liveness& liveness, OpId cursor);

  std::vector<Candidate> candidates_;
  std::vector<ValueId> waiting_;  ///< Offered but not in the heap yet: a step without pressure never builds one.
  std::vector<Entry> heap_;
  std::vector<double>
      known_neighbourhood_seconds_;  ///< By operator: the neighbourhood's cost when an output of it was last taken.
  size_t changes_ = 0;               ///< Offers and takes since the whole heap was last scored.
  int64_t walk_credit_ = 65'536;     ///< The operators that walks may still visit.
  int64_t bytes_ = 0;
};

}  // namespace slimgrad::detail::plan
