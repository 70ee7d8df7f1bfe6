#include "tape/external_inputs.h"

#include <cstring>

#include "torch/interpreter.h"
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

bool is_constant(const at::Tensor& tensor, const Span& span) {
  return tensor.is_cpu() && span.bytes <= kConstantBytes;
}

// Asking takes Python's lock, so a frozen parameter is asked about once, and not at each use in each step.
bool is_known_parameter(const Interpreter& python, const at::Tensor& tensor) {
  thread_local ska::flat_hash_map<const c10::StorageImpl*, WeakStorage> parameters;
  thread_local size_t next_sweep = 0;
  if (parameters.count(storage_of(tensor)) > 0) return true;
  if (!python.is_parameter(tensor)) return false;
  if (parameters.size() >= next_sweep) {
    for (auto known = parameters.begin(); known != parameters.end();) {
      known = known->second.expired() ? parameters.erase(known) : std::next(known);
    }
    next_sweep = 2 * parameters.size() + 1;
  }
  parameters.emplace(storage_of(tensor), tensor.storage().getWeakStorageImpl());
  return true;
}

// Memory that can't be resized is someone else's, who needs no new pointer to write it: a loader refills its NumPy
// buffers. Weights that are mapped from a file look the same, and are too many to copy, so parameters are trusted.
bool may_read_in_place(const at::Tensor& tensor, bool is_weight, bool is_saved) {
  const bool is_own_memory = tensor.storage().resizable();
  if (is_saved && is_own_memory) return true;
  const at::Tensor base = base_of(tensor);
  if (!base.is_leaf()) return false;
  if (is_weight && is_own_memory && base.requires_grad()) return true;
  if (const Interpreter* const python = Interpreter::installed()) return is_known_parameter(*python, tensor);
  // LibTorch has no type for parameters.
  return (is_weight || base.requires_grad()) && (is_saved || is_own_memory);
}

}  // namespace

ExternalInputs::ExternalInputs(ValueTable& values, plan::Scheduler& scheduler, c10::Device device,
                               std::weak_ptr<WriteListener> listener)
    : values_(values), scheduler_(scheduler), device_(device), listener_(std::move(listener)) {}

ExternalInputs::~ExternalInputs() {
  for (const auto& [storage, entry] : entries_) {
    if (entry.source != plan::kNone) unwatch_writes(*storage, listener_);
  }
}

void ExternalInputs::add_save(const c10::Storage& storage) {
  ++entries_.emplace(storage_of(storage), Entry{storage.getWeakStorageImpl()}).first->second.saves;
}

void ExternalInputs::remove_save(c10::StorageImpl* storage) {
  // It is read in place for a little longer: the node that lets go of it is about to let go of the tensors that were
  // computed from it too, and then no copy is needed.
  if (--entries_.at(storage).saves == 0) unsaved_.push_back(storage);
}

plan::ValueId ExternalInputs::source_in(c10::StorageImpl* storage) const {
  const auto found = entries_.find(storage);
  return found == entries_.end() ? plan::kNone : found->second.source;
}

bool ExternalInputs::reads_in_place(const at::Tensor& tensor, bool is_weight) const {
  // On an accelerator even a small copy takes a kernel.
  if (tensor.device() != device_ || (tensor.is_cpu() && bytes_of(tensor.storage()) <= kConstantBytes)) return false;
  const auto found = entries_.find(storage_of(tensor));
  // A version counter is no substitute for a watch: a fused optimiser leaves it as it is.
  return would_hear_of_writes(*storage_of(tensor)) &&
         may_read_in_place(tensor, is_weight, /*is_saved=*/found != entries_.end() && found->second.saves > 0);
}

const ExternalInputs::Copy* ExternalInputs::equal_copy(const at::Tensor& tensor) const {
  const Span span(tensor);
  const auto found = tensor.is_cpu() ? copies_.find(span.first) : copies_.end();
  if (found == copies_.end()) return nullptr;
  const Copy& copy = found->second;
  // One that was evicted isn't made again, and what reads it can't be replayed. A step then has the same values
  // whatever its plan does with the copy.
  if (copy.original && !values_[copy.source].held && scheduler_.is_needed(copy.source)) {
    return storage_of(*copy.original) == storage_of(tensor) ? &copy : nullptr;
  }
  const c10::Storage& storage = copy.source == plan::kNone ? copy.constant : values_[copy.source].held;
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
  return reads_in_place(tensor, is_weight) ? TensorArgument{View(tensor), read_in_place(tensor, is_weight)}
                                           : copy(tensor);
}

void ExternalInputs::watch(c10::StorageImpl& storage, Entry& entry, plan::ValueId source) {
  entry.source = source;
  entry.mark = AllocationMark(storage);
  values_[source].borrowed->checks_version = !watch_writes(storage, listener_);
}

plan::ValueId ExternalInputs::read_in_place(const at::Tensor& tensor, bool is_weight) {
  c10::StorageImpl* const storage = storage_of(tensor);
  Entry& entry = entries_.emplace(storage, Entry{tensor.storage().getWeakStorageImpl()}).first->second;
  if (entry.source != plan::kNone) {
    const ValueTable::Slot& slot = values_[entry.source];
    if (slot.held && slot.borrowed->version.passes() && has_original_memory(*storage, entry)) return entry.source;
    // An in-place change of its shape moves the version and no byte.
    stop_reading(storage, entry, /*has_old_contents=*/false, {});
  }
  entry.is_parameter = entry.is_parameter || entry.saves == 0;
  entry.is_weight = is_weight;
  entry.tensor = WeakTensor(base_of(tensor).getIntrusivePtr());
  const plan::ValueId source = values_.add_source(scheduler_, tensor.storage());
  values_[source].borrowed =
      std::make_unique<ValueTable::Borrowed>(ValueTable::Borrowed{bytes_of(tensor.storage()), VersionCheck(tensor)});
  watch(*storage, entry, source);
  new_sources_.push_back(source);
  borrowed_sources_.push_back({source});
  return source;
}

TensorArgument ExternalInputs::copy(const at::Tensor& tensor) {
  const Span span(tensor);
  if (const Copy* equal = equal_copy(tensor)) return {span.in_copy(), equal->source, equal->constant};

  Copy made;
  const int64_t bytes = span.padding + span.bytes;
  if (is_constant(tensor, span)) {
    made.constant = allocate_record_storage(bytes);
    std::memcpy(static_cast<char*>(made.constant.mutable_data()) + span.padding, span.first, span.bytes);
  } else {
    const OwnOperatorsGuard own;
    const c10::Storage storage = allocate_storage(bytes, tensor.device());
    flat_view(storage, at::kByte)
        .narrow(0, span.padding, span.bytes)
        .copy_(flat_view(tensor.storage(), at::kByte).narrow(0, span.view.begin_byte(), span.bytes));
    made.source = values_.add_copy(scheduler_, storage);
    made.original = tensor.storage().getWeakStorageImpl();
    new_sources_.push_back(made.source);
  }
  if (tensor.dim() > 0) copies_[span.first] = made;
  return {span.in_copy(), made.source, made.constant};
}

void ExternalInputs::release_new_sources() {
  for (const plan::ValueId source : new_sources_) scheduler_.on_program_release(source);
  new_sources_.clear();
}

bool ExternalInputs::has_original_memory(c10::StorageImpl& storage, const Entry& entry) const {
  return entry.source != plan::kNone && !values_[entry.source].borrowed->was_freed && entry.mark.is_on(storage);
}

// The source is forgotten if no replay depends on it, and otherwise moves to a copy. Where the old contents are gone
// already, the program is taken to be refilling the memory with them, and replays go on reading it there.
void ExternalInputs::stop_reading(c10::StorageImpl* storage, Entry& entry, bool has_old_contents,
                                  c10::Storage snapshot) {
  const plan::ValueId source = std::exchange(entry.source, plan::kNone);
  if (source == plan::kNone) return;
  unwatch_writes(*storage, listener_);
  ValueTable::Slot& slot = values_[source];
  if (!slot.held) return;
  ValueTable::Borrowed& borrowed = *slot.borrowed;
  // A sharded block's backward may yet have to evict, and then needs the weights that are being put back for it.
  const bool is_being_refilled = borrowed.was_freed && !has_old_contents;
  if (!is_being_refilled && !scheduler_.is_relied_on(source)) {
    slot.held = {};
    scheduler_.discard(source);
  } else if (has_old_contents && bytes_of(snapshot ? snapshot : slot.held) >= borrowed.readable_bytes &&
             (snapshot || !borrowed.checks_version || borrowed.version.passes())) {
    if (!snapshot) snapshot = copy_storage(slot.held, 0, borrowed.readable_bytes);
    slot.held = std::move(snapshot);
    slot.borrowed = nullptr;
  } else {
    borrowed.checks_version = true;
    entry.being_refilled = source;
  }
}

void ExternalInputs::note_unpacked(c10::StorageImpl* storage) {
  Entry& entry = entries_.at(storage);
  if (entry.being_refilled == plan::kNone || entry.source != plan::kNone) return;
  const ValueTable::Slot& slot = values_[entry.being_refilled];
  if (!slot.held || !slot.borrowed) return;
  if (bytes_of(slot.held) < slot.borrowed->readable_bytes || !slot.borrowed->version.passes()) return;
  slot.borrowed->was_freed = false;
  watch(*storage, entry, std::exchange(entry.being_refilled, plan::kNone));
}

void ExternalInputs::before_write(c10::StorageImpl* storage, c10::Storage snapshot) {
  const auto found = entries_.find(storage);
  if (found == entries_.end()) return;
  // A write to newly allocated memory is FSDP putting the weight back, and what is there before it is rubbish.
  stop_reading(storage, found->second, has_original_memory(*storage, found->second), std::move(snapshot));
}

void ExternalInputs::keep_old_contents(c10::StorageImpl* storage) {
  const plan::ValueId source = source_in(storage);
  const Entry& entry = entries_.at(storage);
  OldContents old{source, entry.storage, *values_[source].borrowed, entry.saves > 0};
  before_write(storage);
  if (!values_[source].held || values_[source].borrowed) return;
  old_contents_bytes_ += bytes_of(values_[source].held);
  old_contents_.push_back(std::move(old));
}

void ExternalInputs::forgo_old_contents(c10::StorageImpl* storage) {
  unwatch_writes(*storage, listener_);
  entries_.at(storage).source = plan::kNone;
  values_.note_lost_weight();
}

bool ExternalInputs::give_up_old_contents(bool only_if_seen) {
  const auto give_up = [&](const OldContents& old) {
    c10::Storage& held = values_[old.source].held;
    auto original = old.original.lock();
    if (!held || !original || original->nbytes() < held.nbytes()) return !held;
    if (only_if_seen && (!old.was_saved || old.borrowed.version.passes())) return false;
    held = c10::Storage(std::move(original));
    values_[old.source].borrowed = std::make_unique<ValueTable::Borrowed>(old.borrowed);
    values_.note_lost_weight();
    return true;
  };
  if (std::erase_if(old_contents_, give_up) == 0) return false;
  old_contents_bytes_ = 0;
  for (const OldContents& old : old_contents_) {
    if (values_[old.source].held) old_contents_bytes_ += bytes_of(values_[old.source].held);
  }
  return true;
}

bool ExternalInputs::is_parameter(Entry& entry) {
  if (auto tensor = entry.tensor ? std::exchange(entry.tensor, std::nullopt)->lock() : nullptr; tensor) {
    entry.is_parameter =
        entry.is_parameter || may_read_in_place(at::Tensor(std::move(tensor)), entry.is_weight, /*is_saved=*/false);
  }
  return entry.is_parameter;
}

void ExternalInputs::stop_reading_unsaved(bool may_allocate) {
  for (; !unsaved_.empty(); unsaved_.pop_back()) {
    const auto found = entries_.find(unsaved_.back());
    if (found == entries_.end() || found->second.saves > 0 || found->second.is_parameter) continue;
    Entry& entry = found->second;
    // What backward has passed and left saved stays evictable only as long as the weights before it can be read.
    if (entry.source != plan::kNone && (scheduler_.is_relied_on(entry.source) || scheduler_.has_passed_saves())) {
      if (!may_allocate) return;
      if (is_parameter(entry)) continue;
    }
    stop_reading(found->first, entry, has_original_memory(*found->first, entry), {});
    entries_.erase(found);
  }
}

bool ExternalInputs::has_just_been_freed(BorrowedSource& checked) {
  const ValueTable::Slot& slot = values_[checked.source];
  if (!slot.held || !slot.borrowed) return false;
  const bool is_readable = bytes_of(slot.held) >= slot.borrowed->readable_bytes;
  if (!is_readable) slot.borrowed->was_freed = true;
  return std::exchange(checked.was_readable, is_readable) && !is_readable;
}

bool ExternalInputs::notice_freed_memory() {
  // A block's weights are freed together. So only the latest sources and one more in turn are looked at, and all of
  // them only when one of those has been freed.
  std::vector<BorrowedSource>& sources = borrowed_sources_;
  if (sources.empty()) return false;
  bool freed = has_just_been_freed(sources[next_to_check_++ % sources.size()]);
  for (size_t i = sources.size() - std::min(sources.size(), kRecentSources); i < sources.size(); ++i) {
    freed = has_just_been_freed(sources[i]) || freed;
  }
  if (freed) {
    for (BorrowedSource& source : sources) has_just_been_freed(source);
  }
  while (!sources.empty() && !values_[sources.back().source].held) sources.pop_back();
  return freed;
}

}  // namespace slimgrad::detail
