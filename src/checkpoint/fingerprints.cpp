#include "checkpoint/fingerprints.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <utility>

#include "torch/fused_steps.h"
#include "torch/identity.h"
#include "torch/kernel_state.h"
#include "torch/placement.h"

namespace slimgrad::detail {
namespace {

uint32_t write_count(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = version_counter_of(tensor);
  return counter.enabled() ? counter.current_version() : 0;
}

uint64_t hash_of_sizes(at::IntArrayRef sizes, uint64_t seed) {
  return hash_bytes({reinterpret_cast<const char*>(sizes.data()), sizes.size() * sizeof(int64_t)}, seed);
}

uint64_t hash_of_layout(const at::Tensor& tensor) {
  const uint64_t hash = hash_of_shape(tensor) + (tensor.is_conj() ? 1 : 0) + (tensor.is_neg() ? 2 : 0);
  if (!has_concrete_shape(tensor) || tensor.layout() != at::kStrided) return hash;
  return hash_of_sizes(tensor.strides(), hash_combine(hash, tensor.storage_offset()));
}

bool has_readable_memory(const at::Tensor& tensor) {
  return is_plain(tensor) && !is_freed(tensor) && !is_capturing(tensor.device());
}

/// The dense tensors that a sparse one consists of, and nothing for any other.
std::vector<at::Tensor> parts_of_sparse(const at::Tensor& tensor) {
  if (tensor.layout() == at::kStrided) return {};
  const OwnOperatorsGuard unseen;
  const c10::NoGradGuard no_grad;
  const at::Layout layout = tensor.layout();
  if (layout == at::kSparse) return {tensor._indices(), tensor._values()};
  if (layout == at::kSparseCsr || layout == at::kSparseBsr) {
    return {tensor.crow_indices(), tensor.col_indices(), tensor.values()};
  }
  if (layout == at::kSparseCsc || layout == at::kSparseBsc) {
    return {tensor.ccol_indices(), tensor.row_indices(), tensor.values()};
  }
  return {};
}

}  // namespace

uint64_t hash_of_shape(const at::Tensor& tensor) {
  const uint64_t hash =
      hash_combine(static_cast<uint64_t>(tensor.scalar_type()), static_cast<uint64_t>(tensor.device().type()));
  return has_concrete_shape(tensor) ? hash_of_sizes(tensor.sizes(), hash) : hash;
}

uint64_t hash_of_scalar(const c10::IValue& value) {
  if (value.isInt()) return hash_combine(1, value.toInt());
  if (value.isBool()) return hash_combine(2, value.toBool() ? 1 : 0);
  if (value.isDouble()) return hash_combine(3, std::bit_cast<uint64_t>(value.toDouble()));
  if (value.isComplexDouble()) {
    const c10::complex<double> number = value.toComplexDouble();
    return hash_combine(std::bit_cast<uint64_t>(number.real()), std::bit_cast<uint64_t>(number.imag()));
  }
  return value.isString() ? hash_bytes(value.toStringView()) : 0;
}

std::optional<Checksum> checksum_of_elements(const at::Tensor& tensor) {
  if (!has_readable_memory(tensor)) return std::nullopt;
  const View view(tensor);
  // An accelerator's checksum depends on where in a 64-bit word the bytes begin.
  if (tensor.is_non_overlapping_and_dense() && (tensor.is_cpu() || view.begin_byte() % 8 == 0)) return Checksum(tensor);
  const OwnOperatorsGuard unseen;
  at::DimVector order(tensor.dim());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, std::greater(), [&](int64_t dim) { return tensor.stride(dim); });
  return Checksum(view.of(tensor.storage()).permute(order).clone(at::MemoryFormat::Contiguous));
}

Fingerprints Fingerprints::for_second_run() const {
  Fingerprints second(inputs_come_back_as_copies_);
  second.first_run_ = this;
  second.device_checksums_ = device_checksums_;
  return second;
}

Fingerprints::Memory& Fingerprints::memory_of(const at::Tensor& tensor) {
  const auto [position, is_new] = memories_.try_emplace(memory_id(tensor));
  Memory& memory = position->second;
  if (!is_new) return memory;
  memory.has_plain_storage = is_plain(tensor);
  if (tensor.has_storage()) {
    memory.storage = tensor.storage().getWeakStorageImpl();
  } else {
    memory.tensor.emplace(tensor.getIntrusivePtr());
  }
  if (first_run_ == nullptr) return memory;
  const auto found = first_run_->memories_.find(position->first);
  if (found == first_run_->memories_.end()) return memory;
  const Memory& earlier = found->second;
  if (earlier.origin != Origin::kComputed || earlier.version != write_count(tensor)) return memory;
  if (earlier.as_left && *earlier.as_left != Checksum(tensor.storage(), 0, bytes_of(tensor.storage()))) return memory;
  memory.origin = Origin::kLeftByFirstRun;
  memory.history = earlier.history;
  memory.is_opaque = earlier.is_opaque;
  return memory;
}

Fingerprint Fingerprints::combine(Fingerprint first, Fingerprint second) {
  return {hash_combine(first.hash, second.hash), device_checksums_.join(first.on_device, second.on_device)};
}

Fingerprint Fingerprints::of_shape(const at::Tensor& tensor, bool is_read) {
  Memory& memory = memory_of(tensor);
  memory.is_read = memory.is_read || is_read;
  return {hash_of_shape(tensor)};
}

Fingerprint Fingerprints::of(const at::Tensor& tensor, bool checks_opaque) {
  Memory& memory = memory_of(tensor);
  memory.version = write_count(tensor);
  memory.is_read = true;
  if (memory.origin == Origin::kCaptured || memory.origin == Origin::kInput) return of_source(tensor, memory);
  const Fingerprint fingerprint = combine(memory.history, {hash_of_layout(tensor)});
  return memory.is_opaque && checks_opaque ? combine(fingerprint, of_contents(tensor, memory)) : fingerprint;
}

Fingerprint Fingerprints::of_source(const at::Tensor& tensor, Memory& memory) {
  const Fingerprint contents = of_contents(tensor, memory);
  // An input may come back with another layout, and StoredInputs checks its version.
  if (memory.origin == Origin::kInput) return contents;
  const Fingerprint fingerprint = combine(contents, {hash_of_layout(tensor)});
  if (is_plain(tensor) && !is_freed(tensor)) return fingerprint;

  // A subclass hides its elements. A parameter is at least the same object in both runs, even when sharding swaps its
  // memory, whereas other tensors may be constructed anew without an operator.
  const at::Tensor base = base_of(tensor);
  const bool is_parameter = base.requires_grad() && base.is_leaf() && !memory.is_detached;
  const uint64_t writes = hash_combine(write_count(tensor), fused_step_count(base));
  return combine(fingerprint, {hash_combine(writes, is_parameter ? reinterpret_cast<uintptr_t>(tensor_id(base)) : 0)});
}

Fingerprint Fingerprints::of_contents(const at::Tensor& tensor, Memory& memory) {
  const auto [position, is_new] = memory.contents.try_emplace(hash_of_layout(tensor));
  Fingerprint& contents = position->second;
  if (!is_new) return contents;
  // Gathering the elements of an expanded tensor would take far more memory than the tensor does.
  const bool keeps_layout = memory.origin != Origin::kInput || !inputs_come_back_as_copies_;
  const bool overlaps = keeps_layout && has_readable_memory(tensor) && View(tensor).span_bytes() < bytes_of(tensor);
  contents = combine({hash_of_shape(tensor)}, of_checksum(overlaps ? Checksum(tensor) : checksum_of_elements(tensor)));
  for (const at::Tensor& part : parts_of_sparse(tensor)) {
    contents = combine(contents, of_checksum(checksum_of_elements(part)));
  }
  return contents;
}

Fingerprint Fingerprints::of_checksum(const std::optional<Checksum>& checksum) {
  if (!checksum) return {};
  if (checksum->is_on_device()) return {.on_device = device_checksums_.add(*checksum)};
  return {checksum->on_host()};
}

void Fingerprints::add_input(const at::Tensor& tensor) {
  memory_of(tensor).origin = Origin::kInput;
}

void Fingerprints::add_detached(const at::Tensor& tensor) {
  memory_of(tensor).is_detached = true;
}

void Fingerprints::add_write(const at::Tensor& tensor, Fingerprint call) {
  Memory& memory = memory_of(tensor);
  memory.history = combine(memory.history, call);
  memory.contents.clear();
}

void Fingerprints::add_unseen_write(const at::Tensor& tensor) {
  Memory& memory = memory_of(tensor);
  memory.is_opaque = true;
  memory.contents.clear();
}

void Fingerprints::add_result(const at::Tensor& tensor, Fingerprint fingerprint) {
  if (knows(tensor)) return;
  Memory& memory = memory_of(tensor);
  memory.origin = Origin::kComputed;
  memory.history = fingerprint;
  memory.version = write_count(tensor);
}

void Fingerprints::add_lazy(const at::Tensor& data) {
  Memory& memory = memory_of(data);
  memory.is_lazy = memory.origin == Origin::kComputed;
}

void Fingerprints::end_lazy_initialization(const at::Tensor& tensor) {
  Memory& memory = memory_of(tensor);
  if (std::exchange(memory.is_lazy, false)) memory.origin = Origin::kCaptured;
}

bool Fingerprints::has_history(const at::Tensor& tensor) {
  const Origin origin = memory_of(tensor).origin;
  return origin == Origin::kComputed || origin == Origin::kLeftByFirstRun;
}

bool Fingerprints::knows(const at::Tensor& tensor) const {
  return memories_.contains(memory_id(tensor));
}

bool Fingerprints::is_captured(const at::Tensor& tensor) const {
  const auto found = memories_.find(memory_id(tensor));
  return found != memories_.end() &&
         (found->second.origin == Origin::kCaptured || found->second.origin == Origin::kLeftByFirstRun);
}

bool Fingerprints::was_read(const at::Tensor& tensor) const {
  const auto found = memories_.find(memory_id(tensor));
  return found != memories_.end() && found->second.is_read;
}

std::vector<c10::Storage> Fingerprints::storages() const {
  std::vector<c10::Storage> storages;
  for (const auto& [id, memory] : memories_) {
    if (!memory.storage) continue;
    if (auto storage = memory.storage->lock()) storages.emplace_back(std::move(storage));
  }
  return storages;
}

void Fingerprints::end_first_run(bool takes_checksums) {
  std::erase_if(memories_, [](const auto& entry) {
    const Memory& memory = entry.second;
    return memory.storage ? memory.storage->expired() : memory.tensor->expired();
  });
  if (!takes_checksums) return;
  for (auto& [id, memory] : memories_) {
    if (memory.origin != Origin::kComputed || !memory.is_read || !memory.has_plain_storage) continue;
    const c10::Storage storage(memory.storage->lock());
    // FSDP allocates a gathered weight in its first forward, leaves it freed, and refills it for backward.
    if (!storage || bytes_of(storage) == 0) continue;
    if (!is_capturing(storage.device())) memory.as_left.emplace(storage, 0, bytes_of(storage));
  }
}

}  // namespace slimgrad::detail
