// The live and peak bytes of many meters, each of which counts what is allocated after it starts.
//
// A model whose blocks are slimmed one by one has a meter running for each block. Updating them one by one would make a
// step quadratic in its blocks, so they are the leaves of a segment tree, whose inner nodes hold changes that the
// leaves below have yet to receive.
#pragma once

#include <c10/util/SmallVector.h>

#include <limits>
#include <vector>

#include "memory/meter.h"

namespace slimgrad::detail {

/// Its owner locks it.
class NestedCounters {
 public:
  /// Stays at one address from `open` until `close`.
  struct Counter {
    std::weak_ptr<PressureListener> listener;
    size_t slot = 0;
  };
  using Listeners = c10::SmallVector<std::weak_ptr<PressureListener>, 2>;

  /// `serial` is no lower than that of any counter before it.
  void open(Counter& counter, uint64_t serial);
  void close(Counter& counter);
  [[nodiscard]] bool empty() const { return counters_.empty(); }

  /// Changes the counters with serials up to `serial` by `bytes`. On the way they rose by `high_bytes`.
  void add(uint64_t serial, int64_t bytes, int64_t high_bytes);

  int64_t live_bytes(const Counter& counter) { return settle(counter.slot).bytes; }
  int64_t take_peak_bytes(const Counter& counter);

  void set_threshold(const Counter& counter, int64_t bytes);
  /// Appends the listeners of the counters that `bytes` more would take over their thresholds, the oldest first.
  void find_pressed(int64_t bytes, Listeners& pressed) { find_pressed(1, bytes, pressed); }

 private:
  static constexpr int64_t kNeverPressed = std::numeric_limits<int64_t>::min() / 4;

  /// In a leaf, the live and the peak bytes. In an inner node, the same for the changes that it holds back.
  struct Node {
    int64_t bytes = 0;
    int64_t high_bytes = 0;
    int64_t excess_bytes = kNeverPressed;  // the most by which a counter at or below it is over its threshold

    void add(int64_t change, int64_t high);
  };

  [[nodiscard]] size_t capacity() const { return nodes_.size() / 2; }
  void push_down(size_t node);
  Node& settle(size_t slot);
  void update_ancestors(size_t slot);
  void compact();
  void find_pressed(size_t node, int64_t bytes, Listeners& pressed);

  std::vector<Node> nodes_ = std::vector<Node>(2);  // the root is 1, and the children of i are 2i and 2i + 1
  std::vector<Counter*> counters_;                  // by slot; null once closed
  std::vector<uint64_t> serials_;
};

}  // namespace slimgrad::detail
