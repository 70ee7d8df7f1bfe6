#include "scope/packed_tensor.h"

#include <c10/core/InferenceMode.h>

#include "scope/dispatcher.h"
#include "scope/returned_saves.h"
#include "scope/step.h"

namespace slimgrad::detail {

PackedTensor::~PackedTensor() {
  entry.tensor.reset();
  if (step_) step_->on_autograd_release(entry.id, counted_bytes_);
}

int64_t PackedTensor::bind(std::shared_ptr<Step> step, const SavedRecord& record, bool is_input) {
  step_ = std::move(step);
  if (record.backward_overwrites_it) version_.reset();
  if (record.form != SavedRecord::Form::kAsItIs) {
    entry.tensor.reset();
  } else if (!is_input) {
    entry.tensor = entry.tensor.tensor_data();
  } else if (entry.tensor.is_leaf()) {
    required_grad_ = entry.tensor.requires_grad();
  }
  return counted_bytes_ = std::max<int64_t>(record.plain_bytes, 1);
}

at::Tensor PackedTensor::unpack() {
  if (version_) version_->enforce();  // See Note [Hooks turn off the version check]
  // With a hook, autograd restores `requires_grad` as it was when the tensor was saved. Plain PyTorch would use the
  // current flag, so we raise rather than differ.
  TORCH_CHECK(!required_grad_ || !c10::GradMode::is_enabled() || !is_in_backward() ||
                  *required_grad_ == entry.tensor.requires_grad(),
              "slimgrad: requires_grad of a saved ", entry.tensor.sizes(),
              " tensor was changed between forward and a backward with "
              "create_graph=True, which a scope can't follow. Change it before forward or after that backward.");
  release_returned_saves();
  if (!step_) return entry.tensor;
  const bool is_recorded = ScopeDispatcher::records_backward_of(*step_);
  // Backward may run in inference mode, whose tensors have no version counter.
  std::optional<c10::InferenceMode> ordinary;
  if (c10::InferenceMode::is_enabled()) {
    ordinary.emplace(false);
    c10::GradMode::set_enabled(false);  // until `ordinary` goes
  }
  at::Tensor tensor = step_->unpack(entry.id, is_recorded);
  // A sharded weight is there for its backward, but not for a probe, which then fails.
  TORCH_CHECK(!is_probing() || is_readable(tensor.defined() ? tensor : entry.tensor),
              "slimgrad: a saved tensor has no memory.");
  if (!tensor.defined()) return entry.tensor;
  if (version_) version_->share_counter_with(tensor);
  return tensor;
}

}  // namespace slimgrad::detail
