#include "checkpoint/checksum_graph.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <set>
#include <unordered_map>

#include "torch/kernel_state.h"

namespace slimgrad::detail {

ChecksumGraph::NodeId ChecksumGraph::add(Checksum checksum) {
  nodes_.push_back({std::move(checksum)});
  return static_cast<NodeId>(nodes_.size() - 1);
}

ChecksumGraph::NodeId ChecksumGraph::join(NodeId first, NodeId second) {
  if (first == kNone || second == kNone) return std::max(first, second);
  nodes_.push_back({std::nullopt, first, second});
  return static_cast<NodeId>(nodes_.size() - 1);
}

bool ChecksumGraph::all_equal(std::vector<std::pair<NodeId, NodeId>> pairs) const {
  std::set<std::pair<NodeId, NodeId>> seen;
  std::unordered_map<c10::Device, std::vector<at::Tensor>> differences;
  while (!pairs.empty()) {
    const auto [left_id, right_id] = pairs.back();
    pairs.pop_back();
    if (left_id == right_id || !seen.emplace(left_id, right_id).second) continue;
    if (left_id == kNone || right_id == kNone) return false;
    const Node& left = nodes_[left_id];
    const Node& right = nodes_[right_id];
    if (left.checksum && right.checksum) {
      const at::Tensor differs = left.checksum->differs_on_device(*right.checksum);
      differences[differs.device()].push_back(differs);
    } else {
      if (left.checksum || right.checksum) return false;
      pairs.insert(pairs.end(), {{left.first, right.first}, {left.second, right.second}});
    }
  }
  const OwnOperatorsGuard unseen;
  return std::ranges::none_of(differences,
                              [](const auto& entry) { return at::stack(entry.second).any().template item<bool>(); });
}

}  // namespace slimgrad::detail
