#include "checkpoint/stored_inputs.h"

#include <algorithm>
#include <limits>
#include <unordered_map>
#include <unordered_set>

#include "scope/custom_function.h"
#include "torch/graph.h"
#include "torch/identity.h"
#include "torch/kernel_state.h"
#include "torch/placement.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

using SharingTensors = std::unordered_map<const void*, std::vector<at::Tensor*>>;

// Replaces tensors that share memory with copies that share theirs. Strides and alignment stay: kernels depend on them.
void copy_together(const std::vector<at::Tensor*>& tensors, c10::Device device) {
  const OwnOperatorsGuard unseen;
  if (!std::ranges::all_of(tensors,
                           [](const at::Tensor* tensor) { return is_plain(*tensor) && tensor->numel() > 0; })) {
    for (at::Tensor* tensor : tensors) {
      *tensor = tensor->detach().to(device, tensor->scalar_type(), /*non_blocking=*/false, /*copy=*/true);
    }
    return;
  }
  const c10::Storage original = tensors.front()->storage();
  const int64_t alignment = std::max(telling_alignment(device), telling_alignment(original.device()));
  int64_t begin = std::numeric_limits<int64_t>::max();
  int64_t end = 0;
  for (const at::Tensor* tensor : tensors) {
    const View view(*tensor);
    begin = std::min(begin, view.begin_byte() / alignment * alignment);
    end = std::max(end, view.begin_byte() + view.span_bytes());
  }
  const c10::Storage copy = allocate_storage(end - begin, device);
  flat_view(copy, at::kByte).copy_(flat_view(original, at::kByte).narrow(0, begin, end - begin));
  for (at::Tensor* tensor : tensors) *tensor = View(*tensor).shifted(begin).of(copy);
}

}  // namespace

StoredInputs::StoredInputs(at::TensorList tensors) {
  std::unordered_map<const c10::TensorImpl*, size_t> seen;
  for (const at::Tensor& tensor : tensors) {
    const auto [position, is_new] = seen.try_emplace(tensor_id(tensor), inputs_.size());
    if (is_new) inputs_.push_back({tensor, VersionCheck(tensor), tensor.device(), tensor.requires_grad()});
    positions_.push_back(position->second);
  }
}

void StoredInputs::protect(const at::Tensor& written) {
  std::vector<at::Tensor*> sharing;
  for (Input& input : inputs_) {
    if (memory_id(input.tensor) != memory_id(written)) continue;
    input.written = true;
    sharing.push_back(&input.tensor);
  }
  if (!sharing.empty()) copy_together(sharing, written.device());
}

void StoredInputs::store(bool cpu_offload) {
  std::unordered_set<const void*> counted;
  SharingTensors leaving;
  for (Input& input : inputs_) {
    input.offloaded = cpu_offload && !input.device.is_cpu() && !input.device.is_meta();
    if (input.offloaded) {
      leaving[memory_id(input.tensor)].push_back(&input.tensor);
    } else if (is_plain(input.tensor) && counted.insert(memory_id(input.tensor)).second) {
      kept_bytes_ += bytes_of(input.tensor.storage());
    }
  }
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): the copies are independent
  for (const auto& [id, sharing] : leaving) copy_together(sharing, c10::kCPU);
  for (Input& input : inputs_) {
    if (input.tensor.is_inference()) continue;
    input.saved = AutogradSavedVariable(input.tensor, /*is_output=*/false);
    offer_checkpoint_input(input.tensor, input.saved);
    input.tensor.reset();
  }
}

void StoredInputs::detach() {
  const OwnOperatorsGuard unseen;
  for (Input& input : inputs_) {
    if (input.tensor.defined() || input.saved.has_hooks()) continue;
    const bool is_copy = input.written || input.offloaded;
    // If the input has been changed in place, `load` throws before it looks at the tensor.
    if (is_copy || input.version.passes()) input.tensor = input.saved.unpack().detach();
    input.saved = {};
    input.detached = true;
  }
}

std::vector<at::Tensor> StoredInputs::load() const {
  std::vector<at::Tensor> tensors(inputs_.size());
  SharingTensors copied;
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = inputs_[i];
    TORCH_CHECK(input.written || input.offloaded || input.version.passes(),
                "slimgrad.checkpoint: one of the variables needed for gradient computation has been modified by an "
                "inplace operation: tensor argument ",
                std::ranges::find(positions_, i) - positions_.begin(),
                ", from which the function must run again. Write `x = x + f(x)` for `x += f(x)`, or pass a clone.");
    tensors[i] = input.tensor.defined() ? input.tensor : input.saved.unpack();
    if (input.detached) tensors[i] = tensors[i].detach();
    if (input.written || input.offloaded) copied[memory_id(tensors[i])].push_back(&tensors[i]);
  }
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): the copies are independent
  for (const auto& [id, sharing] : copied) copy_together(sharing, inputs_[sharing.front() - tensors.data()].device);
  for (size_t i = 0; i < inputs_.size(); ++i) {
    const Input& input = inputs_[i];
    if (input.requires_grad && (input.written || input.offloaded || input.detached)) attach_sink(tensors[i]);
  }

  std::vector<at::Tensor> arguments;
  arguments.reserve(positions_.size());
  for (const size_t position : positions_) arguments.push_back(tensors[position]);
  return arguments;
}

}  // namespace slimgrad::detail
