// The memory behind the scheduler's values, and the recipes behind its operators.
//
// Note [Checksums]
// The write trap doesn't hear of a pointer that is older than its watch, or that was asked for as read-only, and
// nothing tells that a kernel doesn't repeat. So a saved value is hashed when it is evicted, and again when it is
// recomputed: a replay that differs is an error, never a gradient. Hashing at eviction, and not when the value is made,
// also covers a write to the value itself, which plain PyTorch's backward would have seen. Values that nobody saved
// need no checksum, since backward sees them only through the saved values that are computed from them.
#pragma once

#include <c10/core/Storage.h>

#include <deque>

#include "plan/scheduler.h"
#include "replay/checksum.h"
#include "tape/offloads.h"
#include "tape/recipe.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

/// Carries out the scheduler's decisions on real memory. Part of a Tape.
class ValueTable final : public plan::Executor {
 public:
  /// For an external input that replays read in the program's own memory: what must still be true when they do.
  struct Borrowed {
    int64_t readable_bytes;
    VersionCheck version;
    /// Only where its writes aren't watched, since a version also moves when just the shape does.
    bool checks_version = false;
    /// Its memory has been taken away at some time, as a sharded weight's is.
    bool was_freed = false;
  };

  struct Slot {
    c10::Storage held;
    int saves = 0;  ///< How many saved tensors wait for it.
    bool was_evicted = false;
    bool was_offloaded = false;
    /// Wholly or in part. Only an operator that fills it, or a part of it, may be replayed from it.
    bool is_uninitialised = false;
    bool is_saved_elsewhere = false;
    /// Replaying it would read an external input in the program's own memory, directly or not.
    bool depends_on_borrowed = false;
    /// On an accelerator: the stream on which it was made last.
    std::optional<c10::Stream> stream;
    /// The bytes at its start that are the same whenever it is computed. A kernel may leave the rest uninitialised.
    int64_t defined_bytes = 0;
    /// Where its tensor has gaps, which may be uninitialised, the elements are hashed instead. That takes a copy, so
    /// it is done when the value is made.
    std::unique_ptr<View> elements;
    std::optional<Checksum> checksum;
    bool is_checksum_final = false;
    std::unique_ptr<Borrowed> borrowed;
  };

  struct Operator {
    std::string_view name;
    Recipe recipe;
    /// Without a recipe: why not.
    std::string_view not_replayable_reason;
    /// It works in place, but its recipe can write all of the result to other memory, which spares a copy.
    bool can_write_elsewhere = false;
  };

  /// It only reads `scheduler`, and not before its first value is added.
  ValueTable(c10::Device device, const plan::Scheduler& scheduler, std::function<int64_t()> live_bytes);

  Offloads& offloads() { return offloads_; }
  [[nodiscard]] const Offloads& offloads() const { return offloads_; }
  Slot& operator[](plan::ValueId value) { return slots_[value]; }
  const Slot& operator[](plan::ValueId value) const { return slots_[value]; }
  [[nodiscard]] const Operator& describe(plan::OpId op) const { return operators_[op]; }

  /// Each appends to the table and to the scheduler's trace alike. The outputs are held if `hold`.
  plan::ValueId add_source(plan::Scheduler& scheduler, c10::Storage storage);
  plan::ValueId add_copy(plan::Scheduler& scheduler, c10::Storage storage);
  plan::OpId add_operator(plan::Scheduler& scheduler, plan::Op op, Operator how, c10::ArrayRef<c10::Storage> outputs,
                          bool hold);

  /// Makes every replay of `value` check its result against what `storage` holds now. Unless `is_final`, the value
  /// is hashed again if it is evicted while saved.
  void take_checksum(plan::ValueId value, const c10::Storage& storage, bool is_final);
  /// Whether the value, which is held, still has the bytes that were hashed. On an accelerator `check_replays` tells.
  bool may_match_checksum(plan::ValueId value);
  /// On an accelerator a replay doesn't wait for its checksums. This does, and throws if one differed.
  void check_replays();

  /// Replays now read a weight that may have been written. See Note [Old weights].
  void note_lost_weight() { has_lost_weight_ = true; }

  [[nodiscard]] int64_t evicted_bytes() const { return evicted_bytes_; }
  [[nodiscard]] int64_t replay_count() const { return replay_count_; }
  [[nodiscard]] double replay_seconds() const { return replay_seconds_; }

  /// What is live only because we hold it or move it, and all the rest.
  [[nodiscard]] int64_t own_bytes() const { return scheduler_.held_bytes() + offloads_.transit_bytes(); }
  [[nodiscard]] int64_t baseline_bytes() const { return live_bytes_() - own_bytes(); }

  /// See Note [Bytes in transit].
  [[nodiscard]] int64_t live_bytes() const override { return live_bytes_() - offloads_.transit_bytes(); }
  void replay(plan::OpId op, bool in_place) override;
  void free(plan::ValueId value) override;
  bool store(plan::ValueId value) override;
  void unstore(plan::ValueId value) override { offloads_.forget(value); }
  void load(plan::ValueId value, int64_t level_bytes) override;
  void settle(int64_t level_bytes) override;
  void prefetch(int64_t level_bytes) override;

 private:
  [[nodiscard]] const c10::Storage& read(plan::ValueId value, plan::OpId by) const;
  void compare(const Checksum& expected, const Checksum& found, plan::OpId op);
  [[noreturn]] void throw_mismatch(plan::OpId op) const;
  void note_stream(Slot& slot) const;

  c10::Device device_;
  const plan::Scheduler& scheduler_;
  std::function<int64_t()> live_bytes_;
  Offloads offloads_;
  std::deque<Slot> slots_;
  std::deque<Operator> operators_;
  DeviceComparisons comparisons_;
  bool has_lost_weight_ = false;
  int64_t evicted_bytes_ = 0;
  int64_t replay_count_ = 0;
  double replay_seconds_ = 0;
};

}  // namespace slimgrad::detail
