#include "scope/saved.h"

#include "scope/step.h"

namespace slimgrad::detail {

ScopedTensor::~ScopedTensor() {
  entry.tensor.reset();
  if (step_) step_->release(entry.id);
}

void ScopedTensor::bind(std::shared_ptr<Step> step, const Save& save, bool is_input) {
  step_ = std::move(step);
  if (save.borrowed) version_.reset();
  if (save.form != Save::Form::kAsItIs) {
    entry.tensor.reset();
  } else if (!is_input) {
    entry.tensor = entry.tensor.tensor_data();
  }
}

at::Tensor ScopedTensor::unpack() {
  if (version_) version_->enforce();  // See Note [Hooks turn off the version check]
  at::Tensor tensor = step_ ? step_->unpack(entry.id) : at::Tensor();
  if (!tensor.defined()) return entry.tensor;
  if (version_) version_->share_counter_with(tensor);
  return tensor;
}

}  // namespace slimgrad::detail
