#include "scope/returned_saves.h"

#include <algorithm>

#include "torch/autograd_state.h"
#include "torch/graph.h"
#include "torch/unpacked_copy.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

struct ReturnedSave {
  at::Tensor gradient;
  WeakTensor original;
  bool is_in_retained_graph;
};

// Each is owned by a callback of its backward, so one that fails frees it too.
thread_local std::vector<std::weak_ptr<ReturnedSave>> returned_saves;

void hold_returned(const at::Tensor& gradient, const WeakTensor& original) {
  const auto returned = std::make_shared<ReturnedSave>(ReturnedSave{gradient, original, backward_keeps_graph()});
  returned_saves.push_back(returned);
  at_end_of_backward([returned] { returned->gradient.reset(); });
}

void hold_if_saved(const at::Tensor& gradient, const std::vector<WeakTensor>& originals) {
  // PyTorch itself takes a view of a saved tensor for its own.
  if (!is_plain(gradient) || gradient.is_view() || gradient.storage().unique()) return;
  if (backward_keeps_graph()) return at_end_of_backward([gradient] {});
  const auto found = std::ranges::find_if(originals, [&](const WeakTensor& original) {
    const at::Tensor tensor(original.lock());
    return is_plain(tensor) && tensor.is_alias_of(gradient);
  });
  if (found != originals.end()) hold_returned(gradient, *found);
}

/// Nothing shows what the node returns, so whatever it unpacks is held until nobody else has it.
class ReturnableSave final : public SavedTensor {
 public:
  ReturnableSave(std::shared_ptr<SavedTensor> packed, const at::Tensor& tensor)
      : packed_(std::move(packed)), original_(tensor.getIntrusivePtr()) {}

  at::Tensor unpack() override {
    at::Tensor tensor = packed_->unpack();
    if (!is_in_backward() || !is_plain(tensor) || (original_.expired() && !backward_keeps_graph())) return tensor;
    return reporting_its_copy(tensor,
                              [original = original_](const at::Tensor& copy) { hold_returned(copy, original); });
  }

 private:
  std::shared_ptr<SavedTensor> packed_;
  WeakTensor original_;
};

}  // namespace

void hold_returned_saves(GraphNode& node, at::TensorList saved) {
  std::vector<WeakTensor> originals;
  for (const at::Tensor& tensor : saved) originals.emplace_back(tensor.getIntrusivePtr());
  after_node(node, [originals](at::TensorList gradients, at::TensorList /*arguments*/) {
    for (const at::Tensor& gradient : gradients) hold_if_saved(gradient, originals);
  });
}

std::shared_ptr<SavedTensor> held_if_returned(std::shared_ptr<SavedTensor> packed, const at::Tensor& tensor) {
  return std::make_shared<ReturnableSave>(std::move(packed), tensor);
}

void release_returned_saves() {
  std::erase_if(returned_saves, [](const std::weak_ptr<ReturnedSave>& entry) {
    const auto returned = entry.lock();
    if (!returned || !returned->gradient.defined()) return true;
    const bool is_shared = returned->is_in_retained_graph || !returned->original.expired();
    if (!is_shared || returned->gradient.use_count() == 1) returned->gradient.reset();
    return !returned->gradient.defined();
  });
}

}  // namespace slimgrad::detail
