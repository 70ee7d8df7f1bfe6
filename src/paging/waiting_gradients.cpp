#include "paging/waiting_gradients.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "paging/pager.h"
#include "torch/graph.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

struct WaitingGradient {
  const GraphNode* maker;
  WeakStorage storage;
  std::weak_ptr<Place> place;
};

thread_local std::vector<WaitingGradient> waiting_gradients;

}  // namespace

void note_result_of_backward(const at::Tensor& result) {
  const GraphNode* const node = running_node();
  if (node == nullptr || c10::GradMode::is_enabled()) return;  // with `create_graph`, the tape manages it
  for (const GraphEdge& edge : node->next_edges()) {
    const at::Tensor weight = leaf_summed_at(edge);
    if (!is_large(weight) || weight.sizes() != result.sizes() || weight.device() != result.device()) continue;
    if (const auto place = place_of(weight)) {
      return waiting_gradients.push_back({node, result.storage().getWeakStorageImpl(), place});
    }
  }
}

void manage_waiting_gradients(const Kernel& next) {
  for (WaitingGradient& noted : std::exchange(waiting_gradients, {})) {
    const auto is_noted = [&](const Operand& operand) {
      return storage_of(operand.tensor) == storage_of(noted.storage);
    };
    if (noted.maker == running_node() || std::ranges::any_of(next.operands, is_noted)) {
      waiting_gradients.push_back(std::move(noted));
    } else if (const auto place = noted.place.lock()) {
      if (c10::Storage storage{noted.storage.lock()}) {
        const at::Tensor gradient = flat_view(std::move(storage), at::kByte);
        Pager::of(gradient.device()).manage(gradient, place);
      }
    }
  }
}

}  // namespace slimgrad::detail
