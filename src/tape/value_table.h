// The storages behind the scheduler's values.
#pragma once

#include <c10/core/Storage.h>

#include <deque>
#include <string>

#include "plan/scheduler.h"
#include "tape/offloads.h"
#include "tape/recipe.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

/// Carries out the scheduler's decisions on real memory. Part of a Tape.
class ValueTable final : public plan::Executor {
 public:
  struct Slot {
    c10::Storage held;
    /// How many saved tensors wait for it, and whether it was ever let go of while one did.
    int saves = 0;
    bool evicted = false;
    bool offloaded = false;
    /// On an accelerator: the stream on which it was made last.
    std::optional<c10::Stream> stream;
    /// Uninitialised, so that only an operator that fills it may be replayed from it.
    bool blank = false;
    /// Replaying it would read a source in the program's own memory, directly or not.
    bool reads_shared = false;
    /// A kernel that shrinks its result leaves the rest of the storage uninitialised, and out of the checksum.
    int64_t filled_bytes = std::numeric_limits<int64_t>::max();
    std::optional<size_t> checksum;
    /// For a source that we hold in the program's own memory: what must still be true when a replay reads it.
    int64_t readable_bytes = 0;
    std::unique_ptr<VersionCheck> version;
    /// Only where its writes aren't watched: a version also moves when just the shape does.
    bool checks_version = false;
    /// Its memory has been taken away at some time, as a sharded weight's is.
    bool withdrawn = false;
  };

  struct Operator {
    std::string_view name;
    Recipe recipe;
    /// Without a recipe: why not.
    std::string_view obstacle;
  };

  ValueTable(c10::Device device, const plan::Goal& goal, std::function<int64_t()> live_bytes);

  plan::Scheduler& scheduler() { return scheduler_; }
  [[nodiscard]] const plan::Scheduler& scheduler() const { return scheduler_; }
  [[nodiscard]] const plan::Trace& trace() const { return scheduler_.trace(); }
  Offloads& offloads() { return offloads_; }
  Slot& operator[](plan::ValueId value) { return slots_[value]; }
  const Slot& operator[](plan::ValueId value) const { return slots_[value]; }

  plan::ValueId add_source(c10::Storage storage);

  /// Appends an operator whose outputs are `outputs`, and holds them if `hold`.
  plan::OpId add_operator(plan::Op op, Operator how, c10::ArrayRef<c10::Storage> outputs, bool hold);

  /// Makes every replay of `value` check its result against what `storage` holds now.
  void remember_checksum(plan::ValueId value, const c10::Storage& storage);

  [[nodiscard]] std::string_view name_of(plan::OpId op) const { return operators_[op].name; }
  [[nodiscard]] std::string_view obstacle_of(plan::OpId op) const { return operators_[op].obstacle; }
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

  void note_stream(Slot& slot) const;

  c10::Device device_;
  std::function<int64_t()> live_bytes_;
  Offloads offloads_;
  std::deque<Slot> slots_;
  std::deque<Operator> operators_;
  int64_t evicted_bytes_ = 0;
  int64_t replay_count_ = 0;
  double replay_seconds_ = 0;
  plan::Scheduler scheduler_;
};

}  // namespace slimgrad::detail
