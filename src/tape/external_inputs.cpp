#include "tape/external_inputs.h"

#include <c10/core/impl/alloc_cpu.h>

#include <cstring>

#include "torch/placement.h"

namespace slimgrad::detail {
namespace {

// Up to this size a copy is part of the operator's record, in ordinary host memory like the rest of it.
constexpr int64_t kConstantBytes = 4096;
constexpr size_t kRecentSources = 8;

/// The bytes that a tensor spans, from the last aligned address before it: kernels choose their path by alignment.
struct Span {
  explicit Span(const at::Tensor& tensor) : view(tensor), bytes(view.span_bytes()) {
    first = static_cast<const char*>(tensor.storage().data()) + view.begin_byte();
    padding = static_cast<int64_t>(reinterpret_cast<uintptr_t>(first) % telling_alignment(tensor.device()));
  }

  [[nodiscard]] View in_copy() const { return view.shifted(view.begin_byte() - padding); }

  View view;
  int64_t bytes;
  const char* first;
  int64_t padding;
};

c10::Storage constant_storage(int64_t bytes) {
  void* const data = c10::alloc_cpu(bytes);
  return {c10::Storage::use_byte_size_t(), static_cast<size_t>(bytes),
          at::DataPtr(data, data, c10::free_cpu, at::kCPU)};
}

bool is_constant(const at::Tensor& tensor, const Span& span) {
  return tensor.is_cpu() && span.bytes <= kConstantBytes;
}

}  // namespace

ExternalInputs::ExternalInputs(ValueTable& values, c10::Device device, std::weak_ptr<WriteListener> listener)
    : values_(values), device_(device), listener_(std::move(listener)) {}

ExternalInputs::~ExternalInputs() {
  for (const auto& [storage, saved] : saved_) {
    if (saved.value != plan::kNone) unwatch_writes(*storage, listener_);
  }
}

void ExternalInputs::add_save(const c10::Storage& storage) {
  c10::StorageImpl* const key = storage.unsafeGetStorageImpl();
  ++saved_.emplace(key, Saved{storage.getWeakStorageImpl()}).first->second.saves;
}

void ExternalInputs::remove_save(c10::StorageImpl* storage) {
  // Not at once: the node that lets go of it is about to let go of what was computed from it too.
  if (--saved_.at(storage).saves == 0) unsaved_.push_back(storage);
}

bool ExternalInputs::reads_in_place(const at::Tensor& tensor, bool is_weight) const {
  // Memory that can't be resized is someone else's, who needs no new pointer to write it: a loader refills its NumPy
  // buffers. Weights that are mapped from a file look the same, and are too many to copy.
  if (!tensor.storage().resizable() && !is_weight) return false;
  const auto found = saved_.find(storage_of(tensor));
  // A version counter is no substitute for a watch: a fused optimiser leaves it as it is.
  return found != saved_.end() && found->second.saves > 0 && tensor.device() == device_ &&
         bytes_of(tensor.storage()) > kConstantBytes && would_hear_of_writes(*storage_of(tensor));
}

const ExternalInputs::Copy* ExternalInputs::equal_copy(const at::Tensor& tensor) const {
  const Span span(tensor);
  const auto found = tensor.is_cpu() ? copies_.find(span.first) : copies_.end();
  if (found == copies_.end()) return nullptr;
  const Copy& copy = found->second;
  const c10::Storage& storage = copy.value == plan::kNone ? copy.constant : values_[copy.value].held;
  const bool equal = storage && bytes_of(storage) == span.padding + span.bytes &&
                     std::memcmp(static_cast<const char*>(storage.data()) + span.padding, span.first, span.bytes) == 0;
  return equal ? &copy : nullptr;
}

std::optional<int64_t> ExternalInputs::copy_bytes(const at::Tensor& tensor, bool is_weight) const {
  if (reads_in_place(tensor, is_weight)) return 0;
  const Span span(tensor);
  const bool within_storage = span.view.begin_byte() + span.bytes <= bytes_of(tensor.storage());
  if (!within_storage || span.padding % tensor.element_size() != 0) return std::nullopt;
  return is_constant(tensor, span) || equal_copy(tensor) != nullptr ? 0 : span.bytes;
}

TensorArgument ExternalInputs::argument(const at::Tensor& tensor, bool is_weight) {
  return reads_in_place(tensor, is_weight) ? TensorArgument{View(tensor), share(tensor)} : copy(tensor);
}

void ExternalInputs::watch(c10::StorageImpl& storage, Saved& saved, plan::ValueId value) {
  saved.value = value;
  saved.mark = AllocationMark(storage);
  values_[value].checks_version = !watch_writes(storage, listener_);
}

plan::ValueId ExternalInputs::share(const at::Tensor& tensor) {
  c10::StorageImpl* const storage = storage_of(tensor);
  Saved& saved = saved_.at(storage);
  if (saved.value != plan::kNone) {
    const ValueTable::Slot& slot = values_[saved.value];
    if (slot.held && slot.version->passes() && is_intact(*storage, saved)) return saved.value;
    retire(storage, saved, /*intact=*/false, {});
  }
  watch(*storage, saved, values_.add_source(tensor.storage()));
  ValueTable::Slot& slot = values_[saved.value];
  slot.readable_bytes = bytes_of(slot.held);
  slot.version = std::make_unique<VersionCheck>(tensor);
  new_.push_back(saved.value);
  shared_.push_back({saved.value});
  return saved.value;
}

TensorArgument ExternalInputs::copy(const at::Tensor& tensor) {
  const Span span(tensor);
  if (const Copy* equal = equal_copy(tensor)) return {span.in_copy(), equal->value, equal->constant};

  Copy made;
  const int64_t bytes = span.padding + span.bytes;
  if (is_constant(tensor, span)) {
    made.constant = constant_storage(bytes);
    std::memcpy(static_cast<char*>(made.constant.mutable_data()) + span.padding, span.first, span.bytes);
  } else {
    const OwnOperatorsGuard own;
    const c10::Storage storage = allocate_storage(bytes, tensor.device());
    flat_view(storage, at::kByte)
        .narrow(0, span.padding, span.bytes)
        .copy_(flat_view(tensor.storage(), at::kByte).narrow(0, span.view.begin_byte(), span.bytes));
    made.value = values_.add_source(storage);
    new_.push_back(made.value);
  }
  if (tensor.dim() > 0) copies_[span.first] = made;
  return {span.in_copy(), made.value, made.constant};
}

void ExternalInputs::release_new() {
  for (const plan::ValueId value : new_) values_.scheduler().on_program_release(value);
  new_.clear();
}

bool ExternalInputs::is_intact(c10::StorageImpl& storage, const Saved& saved) const {
  return saved.value != plan::kNone && !values_[saved.value].withdrawn && saved.mark.is_on(storage);
}

void ExternalInputs::retire(c10::StorageImpl* storage, Saved& saved, bool intact, c10::Storage snapshot) {
  const plan::ValueId value = std::exchange(saved.value, plan::kNone);
  if (value == plan::kNone) return;
  unwatch_writes(*storage, listener_);
  ValueTable::Slot& slot = values_[value];
  if (!slot.held) return;
  const bool is_put_back = slot.withdrawn && !intact;  // its block may yet have to make room
  if (!is_put_back && !values_.scheduler().is_relied_on(value)) {
    slot.held = {};
    values_.scheduler().discard(value);
  } else if (intact && bytes_of(snapshot ? snapshot : slot.held) >= slot.readable_bytes &&
             (snapshot || !slot.checks_version || slot.version->passes())) {
    if (!snapshot) snapshot = copy_storage(slot.held, 0, slot.readable_bytes);
    slot.held = std::move(snapshot);
    slot.version = nullptr;
  } else {
    slot.checks_version = true;
    saved.put_back = value;
  }
}

void ExternalInputs::note_unpacked(c10::StorageImpl* storage) {
  Saved& saved = saved_.at(storage);
  if (saved.put_back == plan::kNone || saved.value != plan::kNone) return;
  ValueTable::Slot& slot = values_[saved.put_back];
  if (!slot.held || !slot.version || bytes_of(slot.held) < slot.readable_bytes || !slot.version->passes()) return;
  slot.withdrawn = false;
  watch(*storage, saved, std::exchange(saved.put_back, plan::kNone));
}

void ExternalInputs::before_write(c10::StorageImpl* storage, c10::Storage snapshot) {
  const auto found = saved_.find(storage);
  if (found == saved_.end()) return;
  // A write to newly allocated memory is FSDP putting the weight back, and what is there before it is rubbish.
  retire(storage, found->second, is_intact(*storage, found->second), std::move(snapshot));
}

bool ExternalInputs::was_withdrawn(Shared& shared) {
  ValueTable::Slot& slot = values_[shared.value];
  if (!slot.held) return false;
  const bool readable = !slot.version || bytes_of(slot.held) >= slot.readable_bytes;
  slot.withdrawn = slot.withdrawn || !readable;
  return std::exchange(shared.readable, readable) && !readable;
}

void ExternalInputs::retire_unsaved() {
  for (c10::StorageImpl* storage : std::exchange(unsaved_, {})) {
    const auto found = saved_.find(storage);
    if (found == saved_.end() || found->second.saves > 0) continue;
    retire(storage, found->second, is_intact(*storage, found->second), {});
    saved_.erase(found);
  }
}

bool ExternalInputs::notice_withdrawal() {
  // A block's weights go and come together, so the latest and one more in turn tell when to look at all of them.
  if (shared_.empty()) return false;
  bool withdrawn = was_withdrawn(shared_[next_to_check_++ % shared_.size()]);
  for (size_t i = shared_.size() - std::min(shared_.size(), kRecentSources); i < shared_.size(); ++i) {
    withdrawn = was_withdrawn(shared_[i]) || withdrawn;
  }
  if (withdrawn) {
    for (Shared& shared : shared_) was_withdrawn(shared);
  }
  while (!shared_.empty() && !values_[shared_.back().value].held) shared_.pop_back();
  return withdrawn;
}

}  // namespace slimgrad::detail
