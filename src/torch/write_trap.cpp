// Note [Traps]
// From PyTorch 2.13 a storage has a slot for a callback, its materializer. Later versions empty the slot when the
// storage is resized, so a trap also stands in for the storage's allocator, where it hears of a resize.
//
// Before 2.13 only copy-on-write calls back. A storage that shares its memory asks its allocator for a block to copy it
// to, before it hands out a mutable pointer. So there the trap takes the storage's memory and leaves it a pointer that
// looks shared. Asked for the block, it answers with the same memory: nothing moves or is copied. Nothing tells it when
// the storage dies or is resized to nothing, so that memory has to be looked for.
#include "torch/write_trap.h"

#include <ATen/MapAllocator.h>
#include <c10/core/impl/COW.h>
#include <c10/core/impl/COWDeleter.h>

#include <algorithm>
#include <atomic>
#include <list>
#include <utility>

namespace slimgrad::detail {
namespace {

using WeakStorageImpl = c10::weak_intrusive_ptr<c10::StorageImpl>;

// How many of the newest traps, and of the others in turn, are searched for abandoned memory at a time.
constexpr size_t kTrapsSearched = 16;
// A thread may have read a storage's allocator just before its trap was removed, so traps rest before they are reused.
constexpr size_t kRestingTraps = 256;

// Without a strong reference on the way: the storage may be dead, and a second one would take Python's lock.
WeakStorageImpl weak_reference_to(c10::StorageImpl& storage) {
  c10::raw::weak_intrusive_ptr::incref(&storage);
  return WeakStorageImpl::reclaim(&storage);
}

/// Never destroyed, since storages keep plain pointers to their allocators.
struct WriteTrap final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    const auto alive = escaped ? nullptr : storage.lock();
    if (!alive) return inner->allocate(bytes);
    // Only `storage.new()` asks for nothing. It gives this allocator to another storage.
    if (bytes == 0) escaped = true;
    notify_write_listeners(alive.get());
    if (!kTrapsHoldMemory || bytes == 0 || bytes != alive->nbytes()) return inner->allocate(bytes);

    // The caller is about to put the result in the place of the pointer that this empties.
    c10::DataPtr& data = alive->_mutable_data_ptr_no_checks();
    const c10::DeleterFnPtr deleter = data.get_deleter();
    return {data.get(), data.release_context(), deleter, data.device()};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override {
    if (to != from) inner->copy_data(to, from, bytes);
  }

  WeakStorageImpl storage{c10::intrusive_ptr<c10::StorageImpl>()};
  c10::Allocator* inner = nullptr;  // the storage's own; null for memory that can't be resized
  c10::DataPtr memory;
  std::atomic<bool> escaped = false;
  std::list<WriteTrap>::iterator position;
};

struct WriteTraps {
  static WriteTraps& instance() {
    static auto* const traps = new WriteTraps;
    return *traps;
  }

  WriteTrap& install(c10::StorageImpl& storage) {
    if (resting.size() > kRestingTraps) {
      active.splice(active.end(), resting, resting.begin());
    } else {
      active.emplace_back();
    }
    WriteTrap& trap = active.back();
    trap.position = std::prev(active.end());
    trap.storage = weak_reference_to(storage);
    trap.inner = storage.allocator();
    storage.set_allocator(&trap);
    return trap;
  }

  void uninstall(WriteTrap& trap) {
    trap.storage._unsafe_get_target()->set_allocator(trap.inner);
    if (next_in_turn == trap.position) ++next_in_turn;
    std::list<WriteTrap>& destination = trap.escaped ? escaped : resting;
    destination.splice(destination.end(), active, trap.position);
  }

  std::list<WriteTrap> active;  // the newest last
  std::list<WriteTrap> resting;
  std::list<WriteTrap> escaped;
  std::list<WriteTrap>::iterator next_in_turn = active.end();
};

WriteTrap* trap_of(const c10::StorageImpl& storage) {
  auto* const trap = dynamic_cast<WriteTrap*>(const_cast<c10::Allocator*>(storage.allocator()));
  return trap != nullptr && trap->storage._unsafe_get_target() == &storage ? trap : nullptr;
}

bool borrows_from(const WriteTrap& trap) {
  const c10::DataPtr& data = trap.storage._unsafe_get_target()->_mutable_data_ptr_no_checks();
  return trap.memory && c10::impl::cow::is_cow_data_ptr(data) && data.get() == trap.memory.get();
}

}  // namespace

#ifdef SLIMGRAD_HAS_MATERIALIZER

bool can_set_write_trap(const c10::StorageImpl& storage) {
  return !storage.has_materializer();
}

void set_write_trap(c10::StorageImpl& storage) {
  if (storage.resizable() && trap_of(storage) == nullptr) WriteTraps::instance().install(storage);
  storage.set_materializer(notify_write_listeners);
}

WriteTrapRemover::WriteTrapRemover(c10::StorageImpl& storage) : storage_(storage) {}

void WriteTrapRemover::remove() {
  storage_.clear_materializer();
  if (WriteTrap* const trap = trap_of(storage_)) WriteTraps::instance().uninstall(*trap);
}

#else

// Pinned and shared memory are left alone: PyTorch knows them by the context that a trap would hide.
bool can_set_write_trap(const c10::StorageImpl& storage) {
  const c10::DataPtr& data = storage.data_ptr();
  if (storage.nbytes() == 0 || !data || c10::impl::cow::is_cow_data_ptr(data) || trap_of(storage)) return false;
  return data.get() == data.get_context() || (storage.allocator() == nullptr && !at::MapAllocator::fromDataPtr(data));
}

void set_write_trap(c10::StorageImpl& storage) {
  // It owns nothing, and its count never comes near zero, so every storage believes that it shares its memory.
  static auto* const context = new c10::impl::cow::COWDeleterContext({nullptr, c10::detail::deleteNothing});
  context->increment_refcount();
  context->increment_refcount();  // two threads may each take one off for the same storage

  WriteTrap& trap = WriteTraps::instance().install(storage);
  trap.memory = std::move(storage._mutable_data_ptr_no_checks());
  storage.set_data_ptr_noswap({trap.memory.get(), context, c10::impl::cow::cow_deleter, trap.memory.device()});
}

WriteTrapRemover::WriteTrapRemover(c10::StorageImpl& storage)
    : storage_(storage), alive_(weak_reference_to(storage).lock()) {}

void WriteTrapRemover::remove() {
  WriteTrap* const trap = trap_of(storage_);
  if (trap == nullptr) return;
  if (alive_ && borrows_from(*trap)) {
    (void)storage_._mutable_data_ptr_no_checks().release_context();
    storage_.set_data_ptr_noswap(std::exchange(trap->memory, {}));
  } else {
    abandoned_ = std::exchange(trap->memory, {});
  }
  WriteTraps::instance().uninstall(*trap);
}

#endif

c10::DataPtr& owning_data_ptr(c10::StorageImpl& storage) {
  WriteTrap* const trap = trap_of(storage);
  return trap != nullptr && borrows_from(*trap) ? trap->memory : storage._mutable_data_ptr_no_checks();
}

c10::DataPtr exchange_memory(c10::StorageImpl& storage, c10::DataPtr memory) {
  c10::DataPtr& owner = owning_data_ptr(storage);
  if (c10::DataPtr& seen = storage._mutable_data_ptr_no_checks(); &seen != &owner) {
    const c10::DeleterFnPtr deleter = seen.get_deleter();
    seen = {memory.get(), seen.release_context(), deleter, memory.device()};
  }
  return std::exchange(owner, std::move(memory));
}

std::vector<c10::DataPtr> take_abandoned_memory() {
  WriteTraps& traps = WriteTraps::instance();
  std::vector<c10::DataPtr> memory;
  bool one_was_resized = false;
  const auto search = [&](WriteTrap& trap) {
    const bool is_dead = trap.storage.expired();
    if (!trap.memory || (!is_dead && borrows_from(trap))) return;
    one_was_resized = one_was_resized || !is_dead;
    memory.push_back(std::exchange(trap.memory, {}));
  };
  auto newest = traps.active.rbegin();
  for (size_t i = 0; i < std::min(kTrapsSearched, traps.active.size()); ++i) {
    search(*newest++);
    if (traps.next_in_turn == traps.active.end()) traps.next_in_turn = traps.active.begin();
    search(*traps.next_in_turn++);
  }
  if (one_was_resized) std::ranges::for_each(traps.active, search);  // FSDP frees a block's weights together
  return memory;
}

}  // namespace slimgrad::detail
