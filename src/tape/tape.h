// Records the operators of one step, so that what autograd saved can be let go of and computed again.
//
// Note [Sharded blocks]
// FSDP has a block's weights in memory during that block's backward, and perhaps at no other time. So where such a
// block ends, each tensor that the program carries on becomes a value that can't be replayed. The replays of later
// operators stop there, and all else that the block made is only ever wanted by its own backward.
#pragma once

#include "tape/live_storages.h"
#include "tape/operator_info.h"
#include "tape/saved_records.h"

namespace slimgrad::detail {

/// Owned by a Step, which lets one thread at a time call it.
class Tape {
 public:
  struct Options {
    c10::Device device;
    plan::Goal goal;
    bool verify = false;
    std::function<int64_t()> live_bytes;
    /// Must pass what it is told on to `before_write`.
    std::weak_ptr<WriteListener> listener;
  };

  /// An operator between `prepare` and `commit` or `abandon`.
  struct Call {
    const c10::OperatorHandle& op;
    const OperatorInfo& info;
    c10::SmallVector<c10::IValue, 9> arguments;
    /// For a random operator: `arguments` has a generator in the state before the draw.
    bool has_private_generator = false;
    plan::ValueId overwritten = plan::kNone;
    c10::SmallVector<SaveId, 2> detached_saves;
  };

  /// A tensor that autograd saved during a call.
  struct Saved {
    at::Tensor tensor;
    SaveId id = plan::kNone;  ///< Set by `commit`.
  };

  explicit Tape(Options options);

  Call prepare(const c10::OperatorHandle& op, const OperatorInfo& info, c10::ArrayRef<c10::IValue> arguments);
  /// `op` comes with its baseline and workspace.
  plan::OpId commit(Call& call, c10::ArrayRef<c10::IValue> results, c10::ArrayRef<Saved*> saved, plan::Op op);
  void abandon(Call& call);

  /// Appends an operator that does nothing, to stand for what the program does next outside the scope.
  plan::OpId add_pause();

  /// Finds the values that the program has let go of. Packing them is put off unless it `may_allocate`.
  void collect(bool thorough, bool may_allocate);

  /// Lets go of the program's tensors that no backward needs, so that they are freed when the program drops them.
  void forget_unsaved();

  /// `storage` is about to be written in a way that we can't follow. `snapshot` is a copy, if the caller made one.
  void before_write(const c10::Storage& storage, c10::Storage snapshot = {});

  /// Leaves `storage` to plain PyTorch from now on.
  void keep(const c10::Storage& storage);

  /// A block ends before the next operator. See Note [Sharded blocks].
  void end_block() { block_has_ended_ = true; }

  void set_goal(const plan::Goal& goal);
  void start_verifying() { verify_ = true; }

  [[nodiscard]] const plan::Goal& goal() const { return goal_; }
  [[nodiscard]] c10::Device device() const { return device_; }
  [[nodiscard]] const plan::Trace& trace() const { return values_.trace(); }
  [[nodiscard]] const ValueTable& values() const { return values_; }
  [[nodiscard]] const LiveStorages& buffers() const { return buffers_; }
  [[nodiscard]] const SavedRecords& saves() const { return saves_; }
  plan::Scheduler& scheduler() { return values_.scheduler(); }
  Offloads& offloads() { return values_.offloads(); }
  SavedRecords& saves() { return saves_; }
  ExternalInputs& sources() { return sources_; }

 private:
  struct Outputs {
    Storages storages;
    c10::SmallVector<RecordedCall::Output, 1> records;
  };

  [[nodiscard]] Outputs find_outputs(const Call& call, c10::ArrayRef<c10::IValue> results) const;
  [[nodiscard]] std::string_view find_obstacle(const Call& call, const Outputs& outputs, bool compute_bound);
  Recipe write_recipe(const Call& call, const Outputs& outputs, std::vector<plan::ValueId>& inputs);
  SaveId save(const Call& call, const at::Tensor& tensor, plan::OpId by, const at::Tensor& result);
  [[nodiscard]] bool holds_unsaved() const { return goal_.kind != plan::Goal::Kind::kFree; }
  void adopt_clone(Call& call, c10::ArrayRef<Saved*> saved, const plan::Baseline& baseline);
  void cut_histories();
  void note_dropped_input(const at::Tensor& input, plan::OpId by);
  c10::SmallVector<SaveId, 2> end_value(plan::ValueId value, const c10::Storage& storage, c10::Storage snapshot);

  c10::Device device_;
  plan::Goal goal_;
  bool verify_;
  bool block_has_ended_ = false;
  ValueTable values_;
  LiveStorages buffers_;
  ExternalInputs sources_;
  SavedRecords saves_;
  std::shared_ptr<const KernelState> kernel_state_;
  ska::flat_hash_map<const c10::StorageImpl*, c10::weak_intrusive_ptr<c10::StorageImpl>> kept_;
  ska::flat_hash_map<const c10::StorageImpl*, int64_t> wanted_for_bytes_;  // only a hint: keys may be reused
  int64_t copied_bytes_ = 0;
};

}  // namespace slimgrad::detail
