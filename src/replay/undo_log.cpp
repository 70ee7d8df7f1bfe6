#include "replay/undo_log.h"

#include <c10/core/GradMode.h>

#include <algorithm>

#include "replay/generators.h"
#include "torch/identity.h"
#include "torch/kernel_state.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

bool should_take_back(const at::Tensor& tensor, const at::Tensor& data) {
  if (!tensor.defined() || !is_plain(tensor) || is_freed(data) || is_same_view(tensor, data)) return false;
  return tensor.is_alias_of(data) ||
         (tensor.sizes() == data.sizes() && tensor.dtype() == data.dtype() && tensor.device() == data.device());
}

}  // namespace

void UndoLog::record_generator(const at::Generator& generator) {
  if (std::ranges::any_of(generators_, [&](const auto& entry) { return entry.first == generator; })) return;
  generators_.emplace_back(generator, snapshot_of(generator));
}

void UndoLog::record_version(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = version_counter_of(tensor);
  if (counter.enabled()) versions_.emplace_back(counter, counter.current_version());
}

bool UndoLog::has_contents_of(const at::Tensor& tensor) const {
  return std::ranges::any_of(contents_, [&](const Contents& entry) {
    return memory_id(entry.target) == memory_id(tensor) && is_plain(tensor) && View(entry.target) == View(tensor);
  });
}

void UndoLog::record_contents(const at::Tensor& tensor, at::Tensor memory) {
  if (is_freed(tensor) || tensor.is_inference() || has_contents_of(tensor)) return;
  const OwnOperatorsGuard unseen;
  at::Tensor target = tensor.has_storage() ? tensor.variable_data() : tensor;
  const c10::NoGradGuard no_grad;
  memory = memory.defined() ? memory.copy_(target) : target.clone();
  contents_.push_back({std::move(target), std::move(memory)});
}

void UndoLog::record_data(const at::Tensor& tensor) {
  if (!is_plain(tensor) || tensor.is_inference()) return;
  const OwnOperatorsGuard unseen;
  data_.try_emplace(tensor_id(tensor), WeakTensor(tensor.getIntrusivePtr()), tensor.variable_data());
}

void UndoLog::record_history(const at::Tensor& tensor) {
  const at::Tensor base = base_of(tensor);
  if (base.is_inference()) return;
  histories_.emplace_back(base, GraphEdge(base.grad_fn(), base.output_nr()));
}

void UndoLog::record_allocation(const c10::Storage& storage) {
  const OwnOperatorsGuard unseen;
  allocations_.emplace_back(storage, copy_storage(storage, 0, bytes_of(storage)));
}

void UndoLog::forget_dead() {
  std::erase_if(data_, [](const auto& entry) {
    return !should_take_back(at::Tensor(entry.second.first.lock()), entry.second.second);
  });
  std::erase_if(contents_, [](const Contents& entry) {
    return is_freed(entry.target) || (is_plain(entry.target) && entry.target.storage().unique());
  });
}

void UndoLog::rewind_generators(UndoLog* redo) const {
  const OwnOperatorsGuard unseen;
  for (const auto& [generator, before] : generators_) {
    if (redo != nullptr) redo->record_generator(generator);
    restore_generator(generator, before);
  }
}

void UndoLog::rewind_tensors(UndoLog* redo) const {
  const OwnOperatorsGuard unseen;
  const c10::NoGradGuard no_grad;
  for (const auto& [storage, before] : allocations_) {
    if (storage.nbytes() >= before.nbytes()) continue;
    storage.set_data_ptr_noswap(before.set_data_ptr({}));
    storage.set_nbytes(before.nbytes());
  }
  for (const auto& [key, entry] : data_) {
    const at::Tensor tensor(entry.first.lock());
    if (!should_take_back(tensor, entry.second)) continue;
    if (redo != nullptr) redo->record_data(tensor);
    tensor.set_data(entry.second);
  }
  for (auto entry = contents_.rbegin(); entry != contents_.rend(); ++entry) {
    if (is_freed(entry->target)) continue;
    if (redo != nullptr) redo->record_contents(entry->target);
    entry->target.copy_(entry->before);
  }
  for (auto entry = versions_.rbegin(); entry != versions_.rend(); ++entry) {
    c10::VariableVersion counter = entry->first;
    if (redo != nullptr) redo->versions_.emplace_back(counter, counter.current_version());
    counter.set_version(entry->second);
  }
  for (auto entry = histories_.rbegin(); entry != histories_.rend(); ++entry) {
    const auto& [tensor, edge] = *entry;
    if (tensor.grad_fn() != edge.function) set_gradient_edge(tensor, edge);
  }
}

}  // namespace slimgrad::detail
