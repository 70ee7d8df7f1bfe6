// The greedy choice of what to evict when room is needed.
#pragma once

#include <vector>

#include "plan/liveness.h"

namespace slimgrad::detail::plan {

/// The values that may be evicted, best first: big, cheap to recompute and not due for a long time.
///
/// A value's cost includes the evicted stretches on both sides of it, which its eviction would join. That is what
/// leaves checkpoints at intervals. Costs mostly rise, so they are kept in a heap as lower bounds and only the top one
/// is brought up to date.
class EvictionQueue {
 public:
  /// Adds `value`, or notes that it may have become cheaper. An `advised` one goes before all that aren't.
  void offer(const Liveness& liveness, ValueId value, bool advised);
  void remove(const Liveness& liveness, ValueId value);

  /// Removes and returns the best one, or kNone. `cursor` is the operator that forward or backward has come to.
  ValueId take(const Liveness& liveness, OpId cursor);

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  struct Candidate {
    double seconds = 0;
    int32_t version = 0;  ///< Heap entries of other versions are dead.
    bool offered = false;
    bool advised = false;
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
  double stretch_seconds(const Liveness& liveness, ValueId value);
  void refresh_heap(const Liveness& liveness, OpId cursor);

  std::vector<Candidate> candidates_;
  std::vector<ValueId> waiting_;  ///< Offered but not in the heap yet: a step without pressure never builds one.
  std::vector<Entry> heap_;
  std::vector<double> known_stretch_;  ///< By operator: the cost at which an output of it was last taken.
  size_t changes_ = 0;                 ///< Since the heap's scores were last brought up to date with the cursor.
  int64_t walk_credit_ = 65'536;
  int64_t bytes_ = 0;
};

}  // namespace slimgrad::detail::plan
