// Records the operators of one step, so that what autograd saved can be let go of and computed again.
//
// A value is the contents of one storage between two writes. The tape turns each call into an operator of the
// scheduler's trace, with values for edges, and tells the scheduler when the program and autograd let go of them. The
// scheduler decides what to evict and replay, and the ValueTable does it.
//
// Note [Sharded blocks]
// FSDP has a block's weights in memory during that block's backward, and perhaps at no other time. So where such a
// block ends, each tensor that the program carries on becomes a value that can't be replayed. The replays of later
// operators stop there, and all else that the block made is only ever wanted by its own backward.
#pragma once

#include "tape/partial_fills.h"
#include "tape/recipe_writer.h"
#include "tape/saved_records.h"

namespace slimgrad::detail {

/// Owned by a Step, which lets one thread at a time call it.
class Tape {
 public:
  struct Options {
    c10::Device device;
    plan::Goal goal;
    std::shared_ptr<OffloadBackend> offload;
    bool verify = false;
    std::function<int64_t()> live_bytes;
    /// Must pass what it is told on to `before_write`.
    std::weak_ptr<WriteListener> listener;
  };

  /// A tensor that autograd saved during a call.
  struct Saved {
    at::Tensor tensor;
    SavedId id = plan::kNone;  ///< Set by `commit`.
  };

  explicit Tape(Options options);
  ~Tape();
  Tape(const Tape&) = delete;
  Tape& operator=(const Tape&) = delete;

  // Forward.

  /// Comes before the call runs, since the old contents of what it writes may have to be copied.
  Call prepare(const OpRule& rule, const c10::OperatorHandle* op, Arguments arguments);
  /// `op` comes with its baseline and workspace.
  plan::OpId commit(Call& call, Arguments results, c10::ArrayRef<Saved*> saved, plan::Op op);
  void abandon(Call& call);

  /// Appends an operator that does nothing, to stand for what the program does next outside the scope.
  plan::OpId add_gap_op();

  /// Leaves `storage` to plain PyTorch from now on.
  void keep(const c10::Storage& storage);

  /// A block ends before the next operator. See Note [Sharded blocks].
  void end_block() {
    block_has_ended_ = true;
    scheduler_.note_sharded_sources();
  }

  /// Waits for all copies to the offload backend, since nothing polls them between forward and backward.
  void finish_offloading() { values_.offloads().shed(values_.offloads().transit_bytes()); }

  // What the program does to memory.

  /// Finds the values that the program has let go of: all of them if `thorough`, and else the likely ones. Packing them
  /// is put off unless it `may_allocate`.
  void collect_released(bool thorough, bool may_allocate);

  /// Whether a thorough `collect_released` takes little time beside the operators since the last such answer.
  bool is_search_due();

  /// Lets go of all that autograd hasn't saved: checkpoints, and the program's tensors that no backward needs, so that
  /// those are freed when the program drops them.
  void forget_unsaved();

  /// `storage` is about to be written in a way that we can't follow. `snapshot` is a copy, if the caller made one.
  void before_write(const c10::Storage& storage, c10::Storage snapshot = {});

  /// The same after a backward, with `room_bytes` to spare for a copy. Where that is too little, all such copies are
  /// given up, or with `only_if_seen`, those of writes that PyTorch has counted. See Note [Old weights].
  void before_late_write(const c10::Storage& storage, int64_t room_bytes, bool only_if_seen);
  bool give_up_old_weights(bool only_if_seen) { return inputs_.give_up_old_contents(only_if_seen); }
  [[nodiscard]] int64_t old_weight_bytes() const { return inputs_.old_contents_bytes(); }

  /// Whether `before_write` would need a copy of `storage`.
  [[nodiscard]] bool needs_contents_of(const c10::Storage& storage) const;

  // Backward.

  /// Backward has come to another operator, or to its end. It may allocate.
  void move_on_in_backward();

  /// Whether this thread's backward has left the node that unpacked last. What that node saved may then be evicted.
  bool notice_end_of_node();

  /// With `is_recorded`, the operators that read the result will be recorded too, as in a backward that builds a graph.
  at::Tensor unpack(SavedId id, bool is_last, bool is_recorded);
  [[nodiscard]] std::pair<at::Tensor, int64_t> peek(SavedId id, bool takes_zeros) {
    return saved_.peek(id, takes_zeros);
  }
  void on_autograd_release(SavedId id) { saved_.on_autograd_release(id); }

  /// See Note [Checksums].
  void check_replays() { values_.check_replays(); }

  // Planning. These mean what the scheduler's do.

  void set_goal(const plan::Goal& goal, std::shared_ptr<OffloadBackend> offload);
  /// The scheduler keeps to `bytes` from now on, and the goal stays as the program stated it.
  void aim_lower(int64_t bytes);
  void start_verifying() { verify_ = true; }
  void follow(std::shared_ptr<const plan::Plan> plan, bool exact) { scheduler_.follow(std::move(plan), exact); }
  bool make_room(int64_t incoming_bytes, bool is_for_probe = false) {
    return scheduler_.make_room(incoming_bytes, is_for_probe);
  }
  void evict_unsaved() { scheduler_.evict_unsaved(); }
  void assume_released(std::span<const plan::ValueId> values) { scheduler_.assume_released(values); }
  bool catch_up();
  void begin_backward() { scheduler_.begin_backward(); }
  void begin_later_backward() { scheduler_.begin_later_backward(); }
  [[nodiscard]] std::vector<bool> left_behind() const { return scheduler_.left_behind(); }
  void set_baseline(plan::OpId op, const plan::Baseline& baseline) { scheduler_.baseline(op) = baseline; }
  void set_backwards(plan::Backwards backwards) { scheduler_.set_backwards(std::move(backwards)); }

  // What others may know.

  [[nodiscard]] const plan::Goal& goal() const { return goal_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const plan::Trace& trace() const { return scheduler_.trace(); }
  [[nodiscard]] bool is_budget_check_due() const { return scheduler_.is_budget_check_due(); }
  [[nodiscard]] bool backward_fits() const { return scheduler_.backward_fits(); }
  [[nodiscard]] const std::deque<SavedRecord>& saved_records() const { return saved_.all(); }
  [[nodiscard]] int64_t stand_in_bytes(const SavedRecord& record) const { return saved_.stand_in_bytes(record); }
  [[nodiscard]] const std::shared_ptr<OffloadBackend>& offload_backend() const { return values_.offloads().backend(); }
  /// kNone unless the program holds a value in it.
  [[nodiscard]] plan::ValueId value_of(const c10::Storage& storage) const {
    return storages_.find(storage_of(storage));
  }
  [[nodiscard]] bool knows_history_of(const c10::Storage& storage) const { return value_of(storage) != plan::kNone; }

  [[nodiscard]] std::string_view name_of(plan::OpId op) const { return values_.describe(op).name; }
  [[nodiscard]] std::string_view not_replayable_reason(plan::OpId op) const;
  [[nodiscard]] bool is_uninitialised(plan::ValueId value) const { return values_[value].is_uninitialised; }
  [[nodiscard]] bool was_evicted(plan::ValueId value) const { return values_[value].was_evicted; }
  [[nodiscard]] bool was_offloaded(plan::ValueId value) const { return values_[value].was_offloaded; }
  [[nodiscard]] int64_t replay_count() const { return values_.replay_count(); }
  [[nodiscard]] double replay_seconds() const { return values_.replay_seconds(); }

  /// Of the step's live bytes: those that the planner accounts for as ours, all the others, and of those others, the
  /// values that the program holds.
  [[nodiscard]] int64_t own_bytes() const;
  [[nodiscard]] int64_t baseline_bytes() const { return values_.baseline_bytes(); }
  [[nodiscard]] int64_t program_value_bytes() const { return storages_.bytes(); }
  [[nodiscard]] size_t program_storage_count() const { return storages_.count(); }
  /// Of the saved values that are out of memory.
  [[nodiscard]] int64_t missing_bytes() const { return scheduler_.missing_bytes(); }

 private:
  /// A value that the running operator's backward has been given, and may write over or take from us.
  struct Lent {
    WeakStorage storage;
    plan::ValueId value;
    bool is_watched;
  };

  [[nodiscard]] bool has_goal() const { return goal_.kind != plan::Goal::Kind::kFree; }
  [[nodiscard]] plan::ValueId value_in(const c10::Storage& storage) const;
  c10::SmallVector<SavedId, 2> end_value(plan::ValueId value, const c10::Storage& storage, c10::Storage snapshot);
  void cut_history(const c10::Storage& storage, std::string_view reason);
  void cut_sharded_block();
  void cut_partial_fills(const OpRule& rule, Arguments arguments);
  void adopt_clone(Call& call, c10::ArrayRef<Saved*> saved, const plan::Baseline& baseline);
  void describe_outputs(const Call& call, const NewValues& outputs, plan::OpId op);
  SavedId save(const Call& call, const at::Tensor& tensor, plan::OpId by, const at::Tensor& result);
  void end_loans();

  c10::Device device_;
  plan::Goal goal_;
  bool verify_;
  bool block_has_ended_ = false;
  size_t operators_at_last_search_ = 0;
  std::weak_ptr<WriteListener> listener_;
  ValueTable values_;
  plan::Scheduler scheduler_;
  LiveStorages storages_;
  ExternalInputs inputs_;
  SavedRecords saved_;
  RecipeWriter recipes_;
  ska::flat_hash_map<const c10::StorageImpl*, WeakStorage> kept_;
  PartialFills partial_fills_;
  std::vector<Lent> lent_;
  const void* borrowing_node_ = nullptr;
};

}  // namespace slimgrad::detail
