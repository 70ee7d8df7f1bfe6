#include "memory/nested_counters.h"

#include <algorithm>
#include <bit>
#include <utility>

namespace slimgrad::detail {

void NestedCounters::Node::add(int64_t change, int64_t high) {
  high_bytes = std::max(high_bytes, bytes + high);
  bytes += change;
  excess_bytes += change;
}

void NestedCounters::push_down(size_t node) {
  const int64_t bytes = std::exchange(nodes_[node].bytes, 0);
  const int64_t high_bytes = std::exchange(nodes_[node].high_bytes, 0);
  nodes_[2 * node].add(bytes, high_bytes);
  nodes_[2 * node + 1].add(bytes, high_bytes);
}

// Gives a leaf all that its ancestors hold back.
NestedCounters::Node& NestedCounters::settle(size_t slot) {
  const size_t leaf = capacity() + slot;
  for (auto level = static_cast<size_t>(std::countr_zero(capacity())); level > 0; --level) push_down(leaf >> level);
  return nodes_[leaf];
}

// For a leaf that has been settled, so that its ancestors hold nothing back.
void NestedCounters::update_ancestors(size_t slot) {
  for (size_t node = (capacity() + slot) / 2; node > 0; node /= 2) {
    nodes_[node].excess_bytes = std::max(nodes_[2 * node].excess_bytes, nodes_[2 * node + 1].excess_bytes);
  }
}

// Moves the open counters to the first slots of a tree with as many to spare.
void NestedCounters::compact() {
  std::vector<Node> leaves;
  for (size_t slot = 0; slot < counters_.size(); ++slot) {
    if (counters_[slot] == nullptr) continue;
    counters_[leaves.size()] = counters_[slot];
    serials_[leaves.size()] = serials_[slot];
    counters_[slot]->slot = leaves.size();
    leaves.push_back(settle(slot));
  }
  counters_.resize(leaves.size());
  serials_.resize(leaves.size());
  nodes_.assign(2 * std::bit_ceil(2 * leaves.size()), {});
  for (size_t slot = 0; slot < leaves.size(); ++slot) {
    nodes_[capacity() + slot] = leaves[slot];
    update_ancestors(slot);
  }
}

void NestedCounters::open(Counter& counter, uint64_t serial) {
  if (counters_.size() == capacity()) compact();
  counter.slot = counters_.size();
  counters_.push_back(&counter);
  serials_.push_back(serial);
  settle(counter.slot) = {};
  update_ancestors(counter.slot);
}

void NestedCounters::close(Counter& counter) {
  settle(counter.slot) = {};
  update_ancestors(counter.slot);
  counters_[counter.slot] = nullptr;
  for (; !counters_.empty() && counters_.back() == nullptr; counters_.pop_back()) serials_.pop_back();
}

void NestedCounters::add(uint64_t serial, int64_t bytes, int64_t high_bytes) {
  if (serials_.empty() || serial >= serials_.back()) return nodes_[1].add(bytes, high_bytes);
  // The counters before the first one that is too new are under the left siblings of that one's ancestors.
  const auto first_newer = static_cast<size_t>(std::ranges::upper_bound(serials_, serial) - serials_.begin());
  settle(first_newer);
  for (size_t node = capacity() + first_newer; node > 1; node /= 2) {
    if (node % 2 == 1) nodes_[node - 1].add(bytes, high_bytes);
  }
  update_ancestors(first_newer);
}

int64_t NestedCounters::take_peak_bytes(const Counter& counter) {
  Node& leaf = settle(counter.slot);
  return std::exchange(leaf.high_bytes, leaf.bytes);
}

void NestedCounters::set_threshold(const Counter& counter, int64_t bytes) {
  Node& leaf = settle(counter.slot);
  leaf.excess_bytes = leaf.bytes - std::min(bytes, -kNeverPressed);
  update_ancestors(counter.slot);
}

// NOLINTNEXTLINE(misc-no-recursion): only as deep as the tree
void NestedCounters::find_pressed(size_t node, int64_t bytes, Listeners& pressed) {
  if (bytes <= -nodes_[node].excess_bytes) return;
  if (node < capacity()) {
    push_down(node);
    find_pressed(2 * node, bytes, pressed);
    find_pressed(2 * node + 1, bytes, pressed);
  } else if (const size_t slot = node - capacity(); slot < counters_.size() && counters_[slot] != nullptr) {
    pressed.push_back(counters_[slot]->listener);
  }
}

}  // namespace slimgrad::detail
