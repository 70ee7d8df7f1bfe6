// The values of a step that have a copy in an offload backend, and the transfers that are under way.
#pragma once

#include <c10/util/FunctionRef.h>

#include <deque>
#include <set>
#include <unordered_map>

#include "offload/backend.h"
#include "plan/trace.h"

namespace slimgrad::detail {

/// Part of ValueTable.
///
/// Note [Bytes in transit]
/// A value's memory is taken while it is being copied out, and from when it is prefetched. The scheduler counts
/// neither, so that its choices don't depend on timing: those bytes only fill room that it leaves, and `shed` frees
/// them.
class Offloads {
 public:
  explicit Offloads(c10::Device device) : device_(device) {}

  void set_backend(std::shared_ptr<OffloadBackend> backend) { backend_ = std::move(backend); }
  [[nodiscard]] const std::shared_ptr<OffloadBackend>& backend() const { return backend_; }
  [[nodiscard]] bool has_copy_of(plan::ValueId value) const { return entries_.contains(value); }
  [[nodiscard]] int64_t transit_bytes() const { return transit_bytes_; }

  /// Starts to copy `storage` out. False if the backend is full.
  bool send(plan::ValueId value, const c10::Storage& storage);
  void forget(plan::ValueId value);

  /// What `receive` would allocate.
  [[nodiscard]] int64_t bytes_to_receive(plan::ValueId value) const;
  c10::Storage receive(plan::ValueId value);

  /// Starts on the values that are `awaited` next, as far as they fit in `room_bytes`. Backward goes down the values.
  void prefetch(int64_t room_bytes, c10::function_ref<bool(plan::ValueId)> awaited);

  /// Lets go of what has been copied out.
  void poll();
  /// Frees `bytes` of those in transit, or all: it waits for copies out, and then gives prefetches up.
  void shed(int64_t bytes);

 private:
  struct Entry {
    std::unique_ptr<OffloadedStorage> offloaded;  // null if sending failed: `on_device` then stays
    int64_t bytes;
    c10::Storage on_device;  // while in transit
  };

  c10::Storage end_sending(plan::ValueId value);
  c10::Storage end_transit(Entry& entry);
  void start_fetching(plan::ValueId value);

  c10::Device device_;
  std::shared_ptr<OffloadBackend> backend_;
  std::unordered_map<plan::ValueId, Entry> entries_;
  std::deque<plan::ValueId> leaving_;
  std::deque<plan::ValueId> returning_;
  std::set<plan::ValueId> to_prefetch_;
  int64_t stored_bytes_ = 0;
  int64_t transit_bytes_ = 0;
};

}  // namespace slimgrad::detail
