#include "scope/returned_saves.h"

#include <algorithm>

#include "torch/autograd_state.h"
#include "torch/graph.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

struct ReturnedSave {
  at::Tensor gradient;
  WeakTensor original;
};

// Each is owned by a callback of its backward, so one that fails frees it too.
thread_local std::vector<std::weak_ptr<ReturnedSave>> returned_saves;

void hold_if_saved(const at::Tensor& gradient, const std::vector<WeakTensor>& originals) {
  // PyTorch itself takes a view of a saved tensor for its own.
  if (!is_plain(gradient) || gradient.is_view() || gradient.storage().unique()) return;
  if (backward_keeps_graph()) return at_end_of_backward([gradient] {});
  const auto found = std::ranges::find_if(originals, [&](const WeakTensor& original) {
    const at::Tensor tensor(original.lock());
    return is_plain(tensor) && tensor.is_alias_of(gradient);
  });
  if (found == originals.end()) return;
  const auto returned = std::make_shared<ReturnedSave>(ReturnedSave{gradient, *found});
  returned_saves.push_back(returned);
  at_end_of_backward([returned] { returned->gradient.reset(); });
}

}  // namespace

void hold_returned_saves(GraphNode& node, at::TensorList saved) {
  std::vector<WeakTensor> originals;
  for (const at::Tensor& tensor : saved) originals.emplace_back(tensor.getIntrusivePtr());
  after_node(node, [originals](at::TensorList gradients, at::TensorList /*arguments*/) {
    for (const at::Tensor& gradient : gradients) hold_if_saved(gradient, originals);
  });
}

void release_returned_saves() {
  std::erase_if(returned_saves, [](const std::weak_ptr<ReturnedSave>& entry) {
    const auto returned = entry.lock();
    if (returned && returned->original.expired()) returned->gradient.reset();
    return !returned || !returned->gradient.defined();
  });
}

}  // namespace slimgrad::detail
