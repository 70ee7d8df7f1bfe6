// The storages that the tape saw being made and that the program still holds.
//
// Note [A known history]
// A storage holds a value only while we know of every write to it. It is watched from birth, and the first mutable
// pointer that anyone but a kernel of PyTorch's takes ends that for good: from then on it is an external input. The
// exception is an input of a monitored call whose bytes turn out unchanged: see Note [Code that we can't see].
#pragma once

#include <c10/util/flat_hash_map.h>

#include <list>
#include <memory_resource>

#include "tape/value_table.h"
#include "torch/write_watch.h"

namespace slimgrad::detail {

/// Part of a Tape. Nothing calls back when the program drops a tensor, so it polls the storages' reference counts.
class LiveStorages {
 public:
  LiveStorages(const ValueTable& values, std::weak_ptr<WriteListener> listener);
  ~LiveStorages();
  LiveStorages(const LiveStorages&) = delete;
  LiveStorages& operator=(const LiveStorages&) = delete;

  /// `storage` now holds `value`. A new one must satisfy `can_watch_writes`.
  void set(const c10::Storage& storage, plan::ValueId value);
  /// Does nothing for a storage that it doesn't have.
  void remove(c10::StorageImpl* storage);

  /// kNone for an external input.
  [[nodiscard]] plan::ValueId find(const c10::StorageImpl* storage) const;

  /// An operator reads it, so the program may be about to let go of it.
  void touch(const c10::StorageImpl* storage);

  /// Offers `take` the values that nobody holds but us, and removes those that it accepts. Unless `thorough`, it looks
  /// at the storages used last and a few of the rest in turn, so that its cost doesn't grow with their number.
  void collect(bool thorough, c10::function_ref<bool(plan::ValueId)> take);

  [[nodiscard]] std::vector<c10::Storage> alive() const;
  [[nodiscard]] int64_t bytes() const { return bytes_; }
  [[nodiscard]] size_t count() const { return by_last_use_.size(); }

 private:
  struct Entry {
    WeakStorage storage;  // keeps the key from being reused
    plan::ValueId value;
    int64_t bytes;
  };
  using Position = std::pmr::list<Entry>::iterator;

  bool offer(Position entry, c10::function_ref<bool(plan::ValueId)> take);

  const ValueTable& values_;
  std::weak_ptr<WriteListener> listener_;
  std::pmr::unsynchronized_pool_resource nodes_;
  std::pmr::list<Entry> by_last_use_{&nodes_};
  Position next_in_turn_ = by_last_use_.end();
  ska::flat_hash_map<const c10::StorageImpl*, Position> positions_;
  int64_t bytes_ = 0;
};

}  // namespace slimgrad::detail
