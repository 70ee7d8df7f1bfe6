#include "checkpoint/fingerprints.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>
#include <utility>

#include "torch/fused_steps.h"
#include "torch/kernel_state.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

// Of a larger tensor only this much is hashed, in evenly spread blocks: a run may read a few rows of a huge table.
constexpr int64_t kMostHashedBytes = int64_t{1024} * 1024;
constexpr int64_t kHashedBlockBytes = 4096;

bool has_concrete_shape(const at::Tensor& tensor) {
  return !tensor.is_nested() && !tensor.unsafeGetTensorImpl()->has_symbolic_sizes_strides();
}

uint32_t write_count(const at::Tensor& tensor) {
  const c10::VariableVersion& counter = tensor.unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

Fingerprint fingerprint_of_layout(const at::Tensor& tensor) {
  Fingerprint hash = mix(fingerprint_of_shape(tensor), (tensor.is_conj() ? 1 : 0) + (tensor.is_neg() ? 2 : 0));
  if (!has_concrete_shape(tensor) || tensor.layout() != at::kStrided) return hash;
  for (const int64_t stride : tensor.strides()) hash = mix(hash, stride);
  return mix(hash, tensor.storage_offset());
}

// Reading an accelerator's memory would make the host wait for it.
bool is_readable(const at::Tensor& tensor) {
  return tensor.is_cpu() && is_plain(tensor) && !is_freed(tensor);
}

bool is_hashed_whole(const at::Tensor& tensor) {
  return is_readable(tensor) && bytes_of(tensor) <= kMostHashedBytes;
}

Fingerprint fingerprint_of_contents(const at::Tensor& tensor) {
  if (!is_readable(tensor) || tensor.numel() == 0) return 0;
  const int64_t bytes = bytes_of(tensor);
  if (!tensor.is_non_overlapping_and_dense()) {
    if (bytes > kMostHashedBytes) return 0;
    const OwnOperatorsGuard unseen;
    return fingerprint_of_contents(View(tensor).of(tensor.storage()).contiguous());
  }
  const std::string_view data(static_cast<const char*>(tensor.const_data_ptr()), bytes);
  if (bytes <= kMostHashedBytes) return fingerprint_of_bytes(data);
  Fingerprint hash = 0;
  const int64_t step = bytes / (kMostHashedBytes / kHashedBlockBytes);
  for (int64_t at = 0; at < bytes; at += step)
    hash = mix(hash, fingerprint_of_bytes(data.substr(at, kHashedBlockBytes)));
  return hash;
}

Fingerprint fingerprint_of_complex(c10::complex<double> value) {
  return mix(std::bit_cast<uint64_t>(value.real()), std::bit_cast<uint64_t>(value.imag()));
}

}  // namespace

Fingerprint mix(Fingerprint seed, uint64_t value) {
  const uint64_t product = (std::rotl(seed, 23) + value + 1) * 0x9e3779b97f4a7c15;
  return product ^ (product >> 29U);
}

Fingerprint fingerprint_of_bytes(std::string_view bytes) {
  std::array<uint64_t, 8> lanes{};  // independent, so that the multiplications overlap
  std::array<uint64_t, 8> words{};
  Fingerprint hash = bytes.size();
  for (; bytes.size() >= sizeof words; bytes.remove_prefix(sizeof words)) {
    std::memcpy(words.data(), bytes.data(), sizeof words);
    for (size_t i = 0; i < lanes.size(); ++i) lanes[i] = mix(lanes[i], words[i]);
  }
  words = {};
  if (!bytes.empty()) std::memcpy(words.data(), bytes.data(), bytes.size());
  for (size_t i = 0; i < lanes.size(); ++i) hash = mix(hash, mix(lanes[i], words[i]));
  return hash;
}

Fingerprint fingerprint_of_shape(const at::Tensor& tensor) {
  Fingerprint hash = mix(static_cast<uint64_t>(tensor.scalar_type()), static_cast<uint64_t>(tensor.device().type()));
  if (has_concrete_shape(tensor)) {
    for (const int64_t size : tensor.sizes()) hash = mix(hash, size);
  }
  return hash;
}

Fingerprint fingerprint_of_scalar(const c10::IValue& value) {
  if (value.isInt()) return mix(1, value.toInt());
  if (value.isBool()) return mix(2, value.toBool() ? 1 : 0);
  if (value.isDouble()) return mix(3, std::bit_cast<uint64_t>(value.toDouble()));
  if (value.isComplexDouble()) return fingerprint_of_complex(value.toComplexDouble());
  if (value.isString()) return fingerprint_of_bytes(value.toStringView());
  return 0;
}

const void* memory_id(const at::Tensor& tensor) {
  if (tensor.has_storage()) return storage_of(tensor);
  return tensor.unsafeGetTensorImpl();
}

bool is_freed(const at::Tensor& tensor) {
  if (!is_plain(tensor) || tensor.numel() == 0) return false;
  const View view(tensor);
  return bytes_of(tensor.storage()) < view.begin_byte() + view.span_bytes();
}

Fingerprints::Memory& Fingerprints::memory_of(const at::Tensor& tensor) {
  const auto [position, is_new] = memories_.try_emplace(memory_id(tensor));
  Memory& memory = position->second;
  if (!is_new) return memory;
  if (tensor.has_storage()) {
    memory.storage = tensor.storage().getWeakStorageImpl();
  } else {
    memory.tensor.emplace(tensor.getIntrusivePtr());
  }
  if (first_run_ == nullptr) return memory;
  const auto earlier = first_run_->memories_.find(position->first);
  if (earlier != first_run_->memories_.end() && earlier->second.origin == Origin::kMade &&
      earlier->second.version == write_count(tensor)) {
    memory.origin = Origin::kLeftByFirstRun;
    memory.history = earlier->second.history;
  }
  return memory;
}

Fingerprint Fingerprints::of(const at::Tensor& tensor, Use use) {
  Memory& memory = memory_of(tensor);
  if (use == Use::kShapeOnly) return fingerprint_of_shape(tensor);
  memory.version = write_count(tensor);
  if (memory.origin == Origin::kCaptured || memory.origin == Origin::kInput) {
    memory.read = true;
    return of_source(tensor, memory);
  }
  if (memory.origin == Origin::kBlank && use == Use::kReads) {  // so it was filled through a pointer
    memory.origin = Origin::kMade;
    memory.history = mix(memory.history, fingerprint_of_contents(tensor));
  }
  return mix(memory.history, fingerprint_of_layout(tensor));
}

Fingerprint Fingerprints::of_source(const at::Tensor& tensor, Memory& memory) {
  const Fingerprint layout = fingerprint_of_layout(tensor);
  const auto [contents, is_new] = memory.contents.try_emplace(layout);
  if (is_new) contents->second = mix(fingerprint_of_shape(tensor), fingerprint_of_contents(tensor));
  // An input may come back from a hook as a copy, and its version is checked where it is stored.
  if (memory.origin == Origin::kInput) return contents->second;
  const Fingerprint hash = mix(contents->second, layout);
  if (is_hashed_whole(tensor)) return hash;

  // A parameter keeps its identity when sharding swaps its memory. Other tensors may be made anew out of our sight.
  const at::Tensor base = tensor.is_view() ? at::Tensor(tensor._base()) : tensor;
  const bool is_parameter = base.requires_grad() && base.is_leaf() && !memory.detached;
  return mix(mix(mix(hash, write_count(tensor)), fused_step_count(base)),
             is_parameter ? reinterpret_cast<uintptr_t>(base.unsafeGetTensorImpl()) : 0);
}

void Fingerprints::add_input(const at::Tensor& tensor) {
  memory_of(tensor).origin = Origin::kInput;
}

void Fingerprints::add_detached(const at::Tensor& tensor) {
  memory_of(tensor).detached = true;
}

void Fingerprints::add_write(const at::Tensor& tensor, Fingerprint call) {
  Memory& memory = memory_of(tensor);
  memory.history = mix(memory.history, call);
  memory.contents.clear();
  if (memory.origin == Origin::kBlank) memory.origin = Origin::kMade;
}

void Fingerprints::add_result(const at::Tensor& tensor, Fingerprint fingerprint, bool blank) {
  if (knows(tensor)) return;
  Memory& memory = memory_of(tensor);
  memory.origin = blank ? Origin::kBlank : Origin::kMade;
  memory.history = fingerprint;
  memory.version = write_count(tensor);
}

bool Fingerprints::is_captured(const at::Tensor& tensor) const {
  const auto found = memories_.find(memory_id(tensor));
  return found != memories_.end() &&
         (found->second.origin == Origin::kCaptured || found->second.origin == Origin::kLeftByFirstRun);
}

bool Fingerprints::was_read(const at::Tensor& tensor) const {
  const auto found = memories_.find(memory_id(tensor));
  return found != memories_.end() && found->second.read;
}

std::vector<c10::Storage> Fingerprints::storages() const {
  std::vector<c10::Storage> storages;
  for (const auto& [id, memory] : memories_) {
    if (!memory.storage) continue;
    if (auto storage = memory.storage->lock()) storages.emplace_back(std::move(storage));
  }
  return storages;
}

void Fingerprints::forget_dead() {
  std::erase_if(memories_, [](const auto& entry) {
    const Memory& memory = entry.second;
    return memory.storage ? memory.storage->expired() : memory.tensor->expired();
  });
}

}  // namespace slimgrad::detail
