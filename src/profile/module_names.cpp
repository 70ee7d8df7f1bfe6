#include "profile/module_names.h"

#include <torch/nn/module.h>

#include "budget/module_path.h"
#include "torch/stack.h"
#include "torch/view.h"

namespace slimgrad::detail {

ModuleNamer::ModuleNamer(const torch::nn::Module& model) {
  for (const auto& tensors : {model.named_parameters(), model.named_buffers()}) {
    for (const auto& item : tensors) {
      if (!item.value().defined() || !is_plain(item.value())) continue;
      const size_t dot = item.key().rfind('.');
      owners_.emplace(storage_of(item.value()), dot == std::string::npos ? model.name() : item.key().substr(0, dot));
    }
  }
}

void ModuleNamer::intercept(const OperatorCall& call) {
  for_each_tensor(call.arguments(), [&](const at::Tensor& tensor) {
    if (!is_plain(tensor)) return;
    if (const auto owner = owners_.find(storage_of(tensor)); owner != owners_.end()) latest_ = &owner->second;
  });
  std::optional<Label> label;
  if (latest_ != nullptr && !has_label()) label.emplace(*latest_);
  call.proceed();
}

}  // namespace slimgrad::detail
