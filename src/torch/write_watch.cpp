#include "torch/write_watch.h"

#include <ATen/MapAllocator.h>
#include <ATen/ops/_lazy_clone_ops.h>
#include <ATen/ops/record_stream_ops.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/COW.h>
#include <c10/util/SmallVector.h>
#include <c10/util/flat_hash_map.h>
#include <pthread.h>
#include <torch/library.h>

#include <algorithm>
#include <mutex>

#include "torch/stack.h"
#include "torch/write_trap.h"

namespace slimgrad::detail {
namespace {

using WriteListeners = c10::SmallVector<std::weak_ptr<WriteListener>, 1>;

struct WatchRegistry {
  std::mutex mutex;
  ska::flat_hash_map<c10::StorageImpl*, WriteListeners> listeners;
  ska::flat_hash_map<c10::StorageImpl*, const void*> relocated;  // to that address
};

WatchRegistry& watch_registry() {
  static auto* const registry = [] {
    const auto unlock = [] { watch_registry().mutex.unlock(); };
    pthread_atfork([] { watch_registry().mutex.lock(); }, unlock, unlock);
    return new WatchRegistry;  // never destroyed: graphs may outlive static objects
  }();
  return *registry;
}

thread_local TrustedAccessGuard* innermost_trust = nullptr;

bool same_listener(const std::weak_ptr<WriteListener>& a, const std::weak_ptr<WriteListener>& b) {
  return !a.owner_before(b) && !b.owner_before(a);
}

void free_marked_allocation(void* data) {
  c10::GetCPUAllocator()->raw_deallocate(data);
}

// Shared memory has a mapping as its context. Only one kind of mapping can be asked, but all kinds stay resizable in
// the process that shared them.
bool is_open_to_other_processes(c10::StorageImpl& storage) {
  const at::DataPtr& data = owning_data_ptr(storage);
  if (const auto* mapping = at::MapAllocator::fromDataPtr(data)) {
    constexpr unsigned kShared = at::ALLOCATOR_MAPPED_SHARED | at::ALLOCATOR_MAPPED_SHAREDMEM;
    return (static_cast<unsigned>(mapping->flags()) & kShared) != 0;
  }
  return data.device().is_cpu() && storage.resizable() && data.get() != data.get_context();
}

constexpr c10::DispatchKeySet kBelowBackendSelect(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);

// Copy-on-write needs the storage's one callback for itself, and asserts that it is free.
at::Tensor lazy_clone_unwatched(c10::DispatchKeySet keys, const at::Tensor& self) {
  if (self.has_storage()) notify_write_listeners(self.storage().unsafeGetStorageImpl());
  return at::_ops::_lazy_clone::redispatch(keys & kBelowBackendSelect, self);
}

// Another stream may go on reading the tensor after the program has dropped it, so we must never write over it. Before
// PyTorch 2.13, the allocator would also ignore this call for the pointer that a trap leaves in the place of its own.
void record_stream_unwatched(c10::DispatchKeySet keys, at::Tensor& self, c10::Stream stream) {
  if (self.has_storage()) notify_write_listeners(self.storage().unsafeGetStorageImpl());
  at::_ops::record_stream::redispatch(keys & kBelowBackendSelect, self, stream);
}

// NCCL's point-to-point calls tell the allocator of their stream directly, and take their pointer only afterwards.
void communicate_unwatched(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  for_each_tensor(torch::jit::last(*stack, op.schema().arguments().size()), [](const at::Tensor& tensor) {
    if (tensor.has_storage()) notify_write_listeners(tensor.storage().unsafeGetStorageImpl());
  });
  op.redispatchBoxed(keys & kBelowBackendSelect, stack);
}

// Assigning a tensor's `.data` asks this first. It writes nothing, but whoever saved the tensor must know.
bool may_assign_data(const at::Tensor& self, const at::Tensor& data) {
  if (self.has_storage()) notify_write_listeners(self.storage().unsafeGetStorageImpl());
  return self.unsafeGetTensorImpl()->has_compatible_shallow_copy_type(data.key_set());
}

}  // namespace

TORCH_LIBRARY_IMPL(aten, AutogradCPU, library) {
  library.impl("_has_compatible_shallow_copy_type", may_assign_data);
}

TORCH_LIBRARY_IMPL(aten, AutogradCUDA, library) {
  library.impl("_has_compatible_shallow_copy_type", may_assign_data);
}

TORCH_LIBRARY_IMPL(aten, AutogradXPU, library) {
  library.impl("_has_compatible_shallow_copy_type", may_assign_data);
}

TORCH_LIBRARY_IMPL(aten, AutogradPrivateUse1, library) {
  library.impl("_has_compatible_shallow_copy_type", may_assign_data);
}

TORCH_LIBRARY_IMPL(aten, BackendSelect, library) {  // the one key that every call has
  library.impl("_lazy_clone", lazy_clone_unwatched);
  library.impl("record_stream", record_stream_unwatched);
}

TORCH_LIBRARY_IMPL(c10d, BackendSelect, library) {
  if constexpr (!kTrapsHoldMemory) return;
  for (const char* name : {"send", "recv_"}) {
    library.impl(name, torch::CppFunction::makeFromBoxedFunction<&communicate_unwatched>());
  }
}

void notify_write_listeners(c10::StorageImpl* storage) {
  WriteListeners listeners;
  {
    WriteTrapRemover trap(*storage);
    WatchRegistry& registry = watch_registry();
    const std::scoped_lock lock(registry.mutex);
    const auto found = registry.listeners.find(storage);
    if (found == registry.listeners.end()) return;
    listeners = std::move(found->second);
    registry.listeners.erase(found);
    trap.remove();  // a listener may read the storage
  }
  auto strong = c10::intrusive_ptr<c10::StorageImpl>::reclaim_copy(storage);
  for (const auto& listener : listeners) {
    if (innermost_trust != nullptr && same_listener(listener, innermost_trust->listener_)) {
      innermost_trust->accessed_.emplace_back(strong);
    } else if (const auto alive = listener.lock()) {
      alive->before_write(c10::Storage(strong));
    }
  }
}

bool can_watch_writes(const c10::StorageImpl& fresh_storage) {
  return can_set_write_trap(fresh_storage);
}

bool would_hear_of_writes(c10::StorageImpl& storage) {
  WatchRegistry& registry = watch_registry();
  const std::scoped_lock lock(registry.mutex);
  return !is_open_to_other_processes(storage) &&
         (can_set_write_trap(storage) || registry.listeners.count(&storage) > 0);
}

bool watch_writes(c10::StorageImpl& storage, const std::weak_ptr<WriteListener>& listener) {
  WatchRegistry& registry = watch_registry();
  const std::scoped_lock lock(registry.mutex);
  if (can_set_write_trap(storage)) {
    set_write_trap(storage);
  } else if (registry.listeners.count(&storage) == 0) {
    return false;
  }
  registry.listeners[&storage].push_back(listener);
  return true;
}

void unwatch_writes(c10::StorageImpl& storage, const std::weak_ptr<WriteListener>& listener) {
  for (TrustedAccessGuard* trust = innermost_trust; trust != nullptr; trust = trust->outer_) {
    if (!same_listener(trust->listener_, listener)) continue;
    std::erase_if(trust->accessed_, [&](const auto& weak) { return weak._unsafe_get_target() == &storage; });
  }
  WriteTrapRemover trap(storage);
  WatchRegistry& registry = watch_registry();
  const std::scoped_lock lock(registry.mutex);
  const auto found = registry.listeners.find(&storage);
  if (found == registry.listeners.end()) return;
  WriteListeners& listeners = found->second;
  const auto is_ours = [&](const auto& other) { return other.expired() || same_listener(other, listener); };
  listeners.erase(std::remove_if(listeners.begin(), listeners.end(), is_ours), listeners.end());
  if (listeners.empty()) {
    registry.listeners.erase(found);
    trap.remove();
  }
}

TrustedAccessGuard::TrustedAccessGuard(const std::weak_ptr<WriteListener>& listener)
    : listener_(listener), outer_(std::exchange(innermost_trust, this)) {
  if constexpr (kTrapsHoldMemory) {       // a guard comes before each of the listener's allocations and measurements
    std::vector<c10::DataPtr> abandoned;  // freed after the lock
    const std::scoped_lock lock(watch_registry().mutex);
    abandoned = take_abandoned_memory();
  }
}

TrustedAccessGuard::~TrustedAccessGuard() {
  innermost_trust = outer_;
  for (const auto& weak : accessed_) {
    if (const auto storage = weak.lock()) watch_writes(*storage, listener_);
  }
}

// The mark is a deleter that does what the allocator's own does; a new allocation comes with the allocator's again.
// Other allocators know their blocks by their deleter, so those keep it.
AllocationMark::AllocationMark(c10::StorageImpl& storage) : address_(storage.data()) {
  const std::scoped_lock lock(watch_registry().mutex);
  at::DataPtr& data = owning_data_ptr(storage);
  if (data.device().is_cpu() && data.get() == data.get_context()) {
    for (const c10::Allocator* allocator : {c10::GetCPUAllocator(), c10::GetDefaultCPUAllocator()}) {
      if (data.compare_exchange_deleter(allocator->raw_deleter(), free_marked_allocation)) break;
    }
  }
  deleter_ = data.get_deleter();
}

bool free_through_cpu_allocator(c10::StorageImpl& storage) {
  const AllocationMark mark(storage);
  const std::scoped_lock lock(watch_registry().mutex);
  return owning_data_ptr(storage).get_deleter() == free_marked_allocation;
}

bool can_relocate(c10::StorageImpl& storage) {
  const std::scoped_lock lock(watch_registry().mutex);
  return !c10::impl::cow::is_cow_data_ptr(owning_data_ptr(storage));
}

c10::DataPtr relocate(c10::StorageImpl& storage, c10::DataPtr memory) {
  const std::scoped_lock lock(watch_registry().mutex);
  watch_registry().relocated[&storage] = memory.get();
  return exchange_memory(storage, std::move(memory));
}

void forget_relocations(c10::StorageImpl& storage) {
  const std::scoped_lock lock(watch_registry().mutex);
  watch_registry().relocated.erase(&storage);
}

bool AllocationMark::is_on(c10::StorageImpl& storage) const {
  const std::scoped_lock lock(watch_registry().mutex);
  const auto moved = watch_registry().relocated.find(&storage);
  if (moved != watch_registry().relocated.end() && moved->second == storage.data()) return true;
  return storage.data() == address_ && owning_data_ptr(storage).get_deleter() == deleter_;
}

}  // namespace slimgrad::detail
