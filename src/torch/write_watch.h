// Noticing writes that no operator schema and no version counter shows.
//
// Whoever writes to a storage first asks it for a mutable pointer: a kernel, NumPy, DLPack, a compiled graph. A storage
// can call back at that moment. A pointer that was taken before the watch began goes unnoticed.
#pragma once

#include <c10/core/Storage.h>

#include <memory>
#include <vector>

namespace slimgrad::detail {

class WriteListener {
 public:
  virtual ~WriteListener() = default;

  /// Called on any thread, before the pointer is handed out. The watch on `storage` ends with it.
  virtual void before_write(const c10::Storage& storage) = 0;
};

bool can_watch_writes(const c10::StorageImpl& fresh_storage);
/// For a storage that others may be watching: whether `watch_writes` would succeed, and no other process can write it.
bool would_hear_of_writes(c10::StorageImpl& storage);

/// Returns false if `storage` can't be watched, as when it is copy-on-write. It must be unwatched before it is deleted.
bool watch_writes(c10::StorageImpl& storage, const std::weak_ptr<WriteListener>& listener);
void unwatch_writes(c10::StorageImpl& storage, const std::weak_ptr<WriteListener>& listener);

/// While it lives, `listener` isn't told of this thread's pointers, and goes on watching afterwards. For kernels
/// whose writes it knows: many take a mutable pointer just to read.
class TrustedAccessGuard {
 public:
  explicit TrustedAccessGuard(const std::weak_ptr<WriteListener>& listener);
  ~TrustedAccessGuard();
  TrustedAccessGuard(const TrustedAccessGuard&) = delete;
  TrustedAccessGuard& operator=(const TrustedAccessGuard&) = delete;

 private:
  friend void notify_write_listeners(c10::StorageImpl* storage);
  friend void unwatch_writes(c10::StorageImpl& storage, const std::weak_ptr<WriteListener>& listener);

  const std::weak_ptr<WriteListener>& listener_;
  TrustedAccessGuard* outer_;
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> accessed_;
};

/// Whether `storage` has memory from PyTorch's CPU allocator. If so, it will be freed through whichever allocator is
/// installed then, also if that one came later.
bool free_through_cpu_allocator(c10::StorageImpl& storage);

/// Whether the memory of `storage` is its alone, and not shared by copy-on-write.
bool can_relocate(c10::StorageImpl& storage);
/// Gives `storage` other memory with the same contents, and returns what it had. That is no write and no new
/// allocation: watches go on, and marks stay. `forget_relocations` must be called before `storage` is deleted.
c10::DataPtr relocate(c10::StorageImpl& storage, c10::DataPtr memory);
void forget_relocations(c10::StorageImpl& storage);

/// Recognises one allocation of a storage. FSDP and its like free a weight's memory and allocate it anew, often at the
/// same address, without any write that can be watched.
class AllocationMark {
 public:
  AllocationMark() = default;
  explicit AllocationMark(c10::StorageImpl& storage);

  /// Whether `storage` has the memory that it had when marked. Pinned memory and an accelerator's can't be told from a
  /// later allocation at the same address, so for them the answer holds only while `storage` is watched: a listener
  /// hears of the new allocation before it is made.
  [[nodiscard]] bool is_on(c10::StorageImpl& storage) const;

 private:
  const void* address_ = nullptr;
  c10::DeleterFnPtr deleter_ = nullptr;
};

}  // namespace slimgrad::detail
