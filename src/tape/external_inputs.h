// What a replay may read of tensors that the tape didn't see being made: weights, buffers, the batch.
//
// Note [What a replay reads]
// Plain PyTorch lets a program change such a tensor between forward and backward, by ways that nothing shows, unless
// autograd saved it. So a replay reads the program's own memory only while autograd has it saved and writes to it can
// be watched, and otherwise a private copy, made if the tensor is small. An operator with any other input is not
// replayed.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "tape/recipe.h"
#include "tape/value_table.h"
#include "torch/write_watch.h"

namespace slimgrad::detail {

/// Part of a Tape.
class ExternalInputs {
 public:
  ExternalInputs(ValueTable& values, c10::Device device, std::weak_ptr<WriteListener> listener);
  ~ExternalInputs();
  ExternalInputs(const ExternalInputs&) = delete;
  ExternalInputs& operator=(const ExternalInputs&) = delete;

  /// Autograd has saved a view of `storage` as it is, or has let go of one.
  void add_save(const c10::Storage& storage);
  void remove_save(c10::StorageImpl* storage);

  /// Backward reads a save of `storage`. If that memory was taken away, it has been refilled, and is watched again.
  void note_unpacked(c10::StorageImpl* storage);

  /// What `argument` would have to copy, in bytes that count against the budget; empty if it can't serve at all.
  [[nodiscard]] std::optional<int64_t> copy_bytes(const at::Tensor& tensor, bool is_weight) const;

  /// A way for a replay to read `tensor` as it is now. Call `release_new` once the operator has been added.
  TensorArgument argument(const at::Tensor& tensor, bool is_weight);
  void release_new();

  /// `storage` is about to be written. `snapshot` is a copy of it, if the caller had to make one.
  void before_write(c10::StorageImpl* storage, c10::Storage snapshot = {});

  /// Stops reading what autograd no longer has saved. It may allocate.
  void retire_unsaved();

  /// Whether memory that replays read has been taken away since the last call.
  [[nodiscard]] bool notice_withdrawal();

 private:
  struct Saved {
    c10::weak_intrusive_ptr<c10::StorageImpl> storage;  // keeps the key from being reused
    int saves = 0;
    plan::ValueId value = plan::kNone;
    AllocationMark mark;
    plan::ValueId put_back = plan::kNone;  // an earlier value, which goes unwatched while its memory is refilled
  };
  struct Copy {
    c10::Storage constant;
    plan::ValueId value = plan::kNone;
  };
  struct Shared {
    plan::ValueId value;
    bool readable = true;
  };

  [[nodiscard]] bool reads_in_place(const at::Tensor& tensor, bool is_weight) const;
  [[nodiscard]] const Copy* equal_copy(const at::Tensor& tensor) const;
  void watch(c10::StorageImpl& storage, Saved& saved, plan::ValueId value);
  plan::ValueId share(const at::Tensor& tensor);
  TensorArgument copy(const at::Tensor& tensor);
  [[nodiscard]] bool is_intact(c10::StorageImpl& storage, const Saved& saved) const;
  void retire(c10::StorageImpl* storage, Saved& saved, bool intact, c10::Storage snapshot);
  bool was_withdrawn(Shared& shared);

  ValueTable& values_;
  c10::Device device_;
  std::weak_ptr<WriteListener> listener_;
  ska::flat_hash_map<c10::StorageImpl*, Saved> saved_;
  ska::flat_hash_map<const void*, Copy> copies_;  // by address, which is only a hint: the bytes are compared
  std::vector<c10::StorageImpl*> unsaved_;
  std::vector<plan::ValueId> new_;
  std::vector<Shared> shared_;
  size_t next_to_check_ = 0;
};

}  // namespace slimgrad::detail
