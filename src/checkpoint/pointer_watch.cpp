#include "checkpoint/pointer_watch.h"

#include <atomic>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "replay/checksum.h"
#include "torch/placement.h"
#include "torch/view.h"
#include "torch/write_watch.h"

namespace slimgrad::detail {
namespace {

// Checkpoints nest, and what an inner one trusts the outer ones trust too.
thread_local int trusts_on_this_thread = 0;

}  // namespace

struct PointerWatch::Listener final : WriteListener, std::enable_shared_from_this<Listener> {
  struct Entry {
    WeakStorage storage;
    OnPointer on_pointer;
    bool is_exposed = false;         // someone may hold a pointer, so the trap is off for good
    std::optional<Checksum> before;  // of an exposed storage that hasn't been found changed
  };

  void before_write(const c10::Storage& storage) override {
    const std::scoped_lock lock(mutex);
    Entry& entry = entries.at(storage_of(storage));
    if (trusts > 0 || trusts_on_this_thread > 0) return sprung.push_back(&entry);
    expose(entry, storage);
  }

  void expose(Entry& entry, const c10::Storage& storage) {
    const std::scoped_lock lock(mutex);
    entry.is_exposed = true;
    ++exposed_count;
    if (entry.on_pointer == OnPointer::kCompare && !is_capturing(storage.device())) {
      entry.before.emplace(storage, 0, bytes_of(storage));
    }
  }

  // Call it without the lock: holding a storage can take the GIL, which a thread in `before_write` may have.
  void set_trap(Entry& entry) {
    const c10::Storage storage(entry.storage.lock());
    if (storage && !watch_writes(*storage_of(storage), weak_from_this())) expose(entry, storage);
  }

  Entry* find(const at::Tensor& tensor) {
    const auto found = is_plain(tensor) ? entries.find(storage_of(tensor)) : entries.end();
    return found == entries.end() ? nullptr : &found->second;
  }

  std::recursive_mutex mutex;
  std::unordered_map<c10::StorageImpl*, Entry> entries;
  std::vector<Entry*> sprung;   // by trusted code, so their traps are set again
  std::atomic<int> trusts = 0;  // a kernel may take its pointers on a thread of the intra-op pool
  std::atomic<int64_t> exposed_count = 0;
};

PointerWatch::PointerWatch() : listener_(std::make_shared<Listener>()) {}

PointerWatch::~PointerWatch() {
  // NOLINTNEXTLINE(bugprone-nondeterministic-pointer-iteration-order): the order doesn't matter
  for (const auto& [storage, entry] : listener_->entries) unwatch_writes(*storage, listener_);
}

void PointerWatch::watch(const at::Tensor& tensor, OnPointer on_pointer) {
  if (!is_plain(tensor)) return;
  std::unique_lock lock(listener_->mutex);
  const auto [position, is_new] = listener_->entries.try_emplace(
      storage_of(tensor), Listener::Entry{tensor.storage().getWeakStorageImpl(), on_pointer});
  lock.unlock();
  if (!is_new) return;
  if (tensor.storage().resizable()) return listener_->set_trap(position->second);
  listener_->expose(position->second, tensor.storage());  // memory that is shared with NumPy is never resizable
}

bool PointerWatch::was_written(const at::Tensor& tensor) {
  const std::scoped_lock lock(listener_->mutex);
  Listener::Entry* const entry = listener_->find(tensor);
  if (entry == nullptr || !entry->is_exposed) return false;
  if (entry->before && *entry->before != Checksum(tensor.storage(), 0, bytes_of(tensor.storage()))) {
    entry->before.reset();
  }
  return !entry->before;
}

void PointerWatch::note_known_write(const at::Tensor& tensor) {
  const std::scoped_lock lock(listener_->mutex);
  Listener::Entry* const entry = listener_->find(tensor);
  if (entry != nullptr && entry->before) entry->before.emplace(tensor.storage(), 0, bytes_of(tensor.storage()));
}

int64_t PointerWatch::exposed_count() const {
  return listener_->exposed_count;
}

PointerWatch::Trust::Trust(PointerWatch& watch) : watch_(watch) {
  // Before PyTorch 2.13, a trap holds a dead storage's memory until someone constructs this guard.
  const std::weak_ptr<WriteListener> listener = watch.listener_;
  const TrustedAccessGuard frees_abandoned_memory(listener);
  ++trusts_on_this_thread;
  ++watch.listener_->trusts;
}

PointerWatch::Trust::~Trust() {
  Listener& listener = *watch_.listener_;
  std::unique_lock lock(listener.mutex);
  --trusts_on_this_thread;
  if (--listener.trusts > 0) return;
  const std::vector<Listener::Entry*> sprung = std::exchange(listener.sprung, {});
  lock.unlock();
  for (Listener::Entry* entry : sprung) listener.set_trap(*entry);
}

}  // namespace slimgrad::detail
