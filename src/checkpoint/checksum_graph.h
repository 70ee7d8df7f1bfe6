// Checksums that stay on an accelerator.
//
// On the CPU a checksum is a number, and is mixed into the fingerprints of all that is computed from it. Reading that
// number from an accelerator would make the host wait for each weight. So there a fingerprint refers to a node of this
// graph, from which its checksums can be reached, and two runs are compared with one wait.
#pragma once

#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

#include "replay/checksum.h"

namespace slimgrad::detail {

class ChecksumGraph {
 public:
  using NodeId = int32_t;
  static constexpr NodeId kNone = -1;

  NodeId add(Checksum checksum);

  /// A node that stands for the checksums of both, in this order.
  NodeId join(NodeId first, NodeId second);

  /// Whether the two nodes of every pair stand for equal checksums. The host waits once for each device.
  [[nodiscard]] bool all_equal(std::vector<std::pair<NodeId, NodeId>> pairs) const;

 private:
  struct Node {
    std::optional<Checksum> checksum;
    NodeId first = kNone;
    NodeId second = kNone;
  };

  std::vector<Node> nodes_;
};

}  // namespace slimgrad::detail
