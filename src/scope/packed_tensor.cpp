#include "scope/packed_tensor.h"

#include <c10/core/InferenceMode.h>
#include <torch/csrc/autograd/graph_task.h>

#include "scope/step.h"

namespace slimgrad::detail {
namespace {

thread_local SaveCollector* innermost_collector = nullptr;

struct CollectingHook final : SavedTensorHook {
  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) override {
    auto saved = std::make_shared<PackedTensor>(tensor);
    if (innermost_collector != nullptr) {
      innermost_collector->saved.push_back(saved);
    } else {  // a thread that the operator started has inherited the hook
      saved->abandon();
    }
    return saved;
  }
};

}  // namespace

SaveCollector::SaveCollector() : outer_(std::exchange(innermost_collector, this)) {}

SaveCollector::~SaveCollector() {
  innermost_collector = outer_;
}

const std::shared_ptr<SavedTensorHook>& SaveCollector::hook() {
  static const auto* const hook = new std::shared_ptr<SavedTensorHook>(std::make_shared<CollectingHook>());
  return *hook;
}

PackedTensor::~PackedTensor() {
  entry.tensor.reset();
  if (step_) step_->release(entry.id, weight_bytes_);
}

int64_t PackedTensor::bind(std::shared_ptr<Step> step, const SavedRecord& save, bool is_input) {
  step_ = std::move(step);
  if (save.borrowed) version_.reset();
  if (save.form != SavedRecord::Form::kAsItIs) {
    entry.tensor.reset();
  } else if (!is_input) {
    entry.tensor = entry.tensor.tensor_data();
  } else if (entry.tensor.is_leaf()) {
    required_grad_ = entry.tensor.requires_grad();
  }
  return weight_bytes_ = std::max<int64_t>(save.plain_bytes, 1);
}

at::Tensor PackedTensor::unpack() {
  if (version_) version_->enforce();  // See Note [Hooks turn off the version check]
  // Behind any hook, autograd restores the flag that the tensor had when it was saved. Plain PyTorch would see the new
  // one.
  TORCH_CHECK(!required_grad_ || !c10::GradMode::is_enabled() || torch::autograd::get_current_graph_task_id() == -1 ||
                  *required_grad_ == entry.tensor.requires_grad(),
              "slimgrad: requires_grad of a saved ", entry.tensor.sizes(),
              " tensor was changed between forward and a backward with "
              "create_graph=True, which a scope can't follow. Change it before forward or after that backward.");
  // Backward may run in inference mode, whose tensors have no version counter.
  std::optional<c10::InferenceMode> ordinary;
  if (c10::InferenceMode::is_enabled()) {
    ordinary.emplace(false);
    c10::GradMode::set_enabled(false);  // until `ordinary` goes
  }
  at::Tensor tensor = step_ ? step_->unpack(entry.id) : at::Tensor();
  if (!tensor.defined()) return entry.tensor;
  if (version_) version_->share_counter_with(tensor);
  return tensor;
}

}  // namespace slimgrad::detail
