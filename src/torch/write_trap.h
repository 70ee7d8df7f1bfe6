// How a storage is made to call back before it hands out a mutable pointer or is given new memory. Only write_watch.cpp
// uses this.
#pragma once

#include <c10/core/StorageImpl.h>

#include <vector>

#if __has_include(<c10/core/StorageMaterializer.h>)  // from PyTorch 2.13
#define SLIMGRAD_HAS_MATERIALIZER
#endif

namespace slimgrad::detail {

/// Whether a trap holds its storage's memory, even once the storage has let go of it. See Note [Traps].
#ifdef SLIMGRAD_HAS_MATERIALIZER
inline constexpr bool kTrapsHoldMemory = false;
#else
inline constexpr bool kTrapsHoldMemory = true;
#endif

/// What a trap calls. It removes the trap before it does anything else.
void notify_write_listeners(c10::StorageImpl* storage);

/// False if `storage` calls back already, to us or to copy-on-write, or can't be made to.
bool can_set_write_trap(const c10::StorageImpl& storage);

// The rest need the lock of write_watch.cpp.

void set_write_trap(c10::StorageImpl& storage);

/// Takes our trap off a storage, which may have died. Construct it before taking the lock and destroy it afterwards:
/// holding or freeing a storage can take Python's.
class WriteTrapRemover {
 public:
  explicit WriteTrapRemover(c10::StorageImpl& storage);
  void remove();

 private:
  c10::StorageImpl& storage_;
  c10::intrusive_ptr<c10::StorageImpl> alive_;
  c10::DataPtr abandoned_;
};

/// The pointer that owns the memory of `storage`, with or without a trap.
c10::DataPtr& owning_data_ptr(c10::StorageImpl& storage);

/// Gives `storage` other memory without calling back, and returns what it had. A trap stays.
c10::DataPtr exchange_memory(c10::StorageImpl& storage, c10::DataPtr memory);

/// Memory that traps hold and their storages have let go of, to be freed without the lock. Unless it finds some, its
/// cost doesn't grow with the number of traps.
std::vector<c10::DataPtr> take_abandoned_memory();

}  // namespace slimgrad::detail
