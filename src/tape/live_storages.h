// The storages that the tape saw being made and that the program still holds.
//
// Note [A known history]
// A storage is a buffer only while we know of every write to it. It is watched from birth, and the first mutable
// pointer that anyone but a listed operator takes ends that for good: from then on it is a tensor from outside.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <list>

#include "tape/value_table.h"
#include "torch/write_watch.h"

namespace slimgrad::detail {

/// Part of a Tape.
class LiveStorages {
 public:
  LiveStorages(const ValueTable& values, std::weak_ptr<WriteListener> listener);
  ~LiveStorages();
  LiveStorages(const LiveStorages&) = delete;
  LiveStorages& operator=(const LiveStorages&) = delete;

  /// `storage` now holds `value`. A new one must satisfy `can_watch_writes`.
  void set(const c10::Storage& storage, plan::ValueId value);
  void remove(c10::StorageImpl* storage);

  /// kNone for a tensor from outside.
  [[nodiscard]] plan::ValueId find(const c10::StorageImpl* storage) const;

  /// An operator reads it, so the program may be about to let go of it.
  void touch(const c10::StorageImpl* storage);

  /// Offers `take` the values that nobody holds but us, and removes those that it accepts. Unless `thorough`, it looks
  /// at the ones used last and a few of the rest in turn, so that its cost doesn't grow with their number.
  void collect(bool thorough, c10::function_ref<bool(plan::ValueId)> take);

  [[nodiscard]] std::vector<c10::Storage> storages() const;
  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  struct Buffer {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps the key from being reused
    plan::ValueId value;
    int64_t bytes;
  };
  using Position = std::list<Buffer>::iterator;

  bool offer(Position buffer, c10::function_ref<bool(plan::ValueId)> take);

  const ValueTable& values_;
  std::weak_ptr<WriteListener> listener_;
  std::list<Buffer> by_last_use_;
  Position next_in_turn_ = by_last_use_.end();
  ska::flat_hash_map<const c10::StorageImpl*, Position> positions_;
  int64_t bytes_ = 0;
};

}  // namespace slimgrad::detail
