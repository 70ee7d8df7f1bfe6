// What a replay may read of tensors that the tape didn't see being made: weights, buffers, the batch.
//
// Note [What a replay reads]
// Plain PyTorch lets a program change such a tensor between forward and backward, by ways that nothing shows, unless
// autograd saved it. So a replay reads the program's own memory only for a tensor that autograd has saved, or for a
// parameter, and only while writes to it are watched: before a write, the old contents are copied if a replay still
// needs them. Of any other tensor, a replay reads a private copy, which is made if the tensor is small. An operator
// with any other input is not replayed.
//
// Note [Old weights]
// A graph that outlives its backward, through `retain_graph=True` or an output that the loss ignores, usually gets no
// other, and the optimiser's step would have all its weights copied for nothing. So such copies are given up when
// their room is needed, and replays read the weight itself again. If a backward does come and the weight has changed,
// the checksums raise. Where no error is wanted, only those copies go for which plain PyTorch would raise too: of a
// weight that autograd has saved, and whose version has moved since.
#pragma once

#include <c10/util/flat_hash_map.h>

#include "tape/recipe.h"
#include "tape/value_table.h"
#include "torch/write_watch.h"

namespace slimgrad::detail {

/// Part of a Tape. To the scheduler, each tensor that replays read is a source.
class ExternalInputs {
 public:
  ExternalInputs(ValueTable& values, plan::Scheduler& scheduler, c10::Device device,
                 std::weak_ptr<WriteListener> listener);
  ~ExternalInputs();
  ExternalInputs(const ExternalInputs&) = delete;
  ExternalInputs& operator=(const ExternalInputs&) = delete;

  /// Autograd has saved a view of `storage` as it is, or has let go of one.
  void add_save(const c10::Storage& storage);
  void remove_save(c10::StorageImpl* storage);

  /// Backward reads a saved view of `storage`. If that memory was freed, it has been refilled, and is watched again.
  void note_unpacked(c10::StorageImpl* storage);

  /// What `argument` would have to copy, in bytes that count against the budget; empty if it can't serve at all.
  /// `is_weight` says that the operator takes the tensor where it takes weights.
  [[nodiscard]] std::optional<int64_t> copy_bytes(const at::Tensor& tensor, bool is_weight) const;

  /// A way for a replay to read `tensor` as it is now. Call `release_new_sources` once the operator has been added.
  TensorArgument argument(const at::Tensor& tensor, bool is_weight);
  void release_new_sources();

  /// The source as which replays read `storage` in place, or kNone.
  [[nodiscard]] plan::ValueId source_in(c10::StorageImpl* storage) const;
  [[nodiscard]] bool knows(c10::StorageImpl* storage) const { return entries_.count(storage) > 0; }

  /// `storage` is about to be written. `snapshot` is a copy of it, if the caller had to make one.
  void before_write(c10::StorageImpl* storage, c10::Storage snapshot = {});

  /// The same after a backward, where the copy may be given up later. See Note [Old weights].
  void keep_old_contents(c10::StorageImpl* storage);
  /// Instead of that, for a copy that there is no room for.
  void forgo_old_contents(c10::StorageImpl* storage);
  /// Gives up those copies, or with `only_if_seen`, those of writes that PyTorch has counted. Returns whether any were.
  bool give_up_old_contents(bool only_if_seen);
  [[nodiscard]] int64_t old_contents_bytes() const { return old_contents_bytes_; }

  /// Stops reading in place what autograd had saved and has let go of, other than parameters. Unless it `may_allocate`,
  /// it stops at the first that a replay needs.
  void stop_reading_unsaved(bool may_allocate);

  /// Whether memory that replays read has been freed since the last call, as FSDP frees a block's weights.
  [[nodiscard]] bool notice_freed_memory();

 private:
  struct Entry {
    WeakStorage storage;  // keeps the key from being reused
    int saves = 0;
    plan::ValueId source = plan::kNone;
    /// Replays may read it in place whether or not it is saved. Where that is unknown, `tensor` can tell.
    bool is_parameter = false;
    bool is_weight = false;
    std::optional<WeakTensor> tensor;
    AllocationMark mark;
    plan::ValueId being_refilled = plan::kNone;  // an earlier source, unwatched until its memory has been refilled
  };
  struct Copy {
    c10::Storage constant;
    plan::ValueId source = plan::kNone;
    std::optional<WeakStorage> original;  // of a source
  };
  struct OldContents {
    plan::ValueId source;
    WeakStorage original;
    ValueTable::Borrowed borrowed;
    bool was_saved;
  };
  struct BorrowedSource {
    plan::ValueId source;
    bool was_readable = true;
  };

  [[nodiscard]] bool reads_in_place(const at::Tensor& tensor, bool is_weight) const;
  [[nodiscard]] const Copy* equal_copy(const at::Tensor& tensor) const;
  void watch(c10::StorageImpl& storage, Entry& entry, plan::ValueId source);
  plan::ValueId read_in_place(const at::Tensor& tensor, bool is_weight);
  static bool is_parameter(Entry& entry);
  TensorArgument copy(const at::Tensor& tensor);
  [[nodiscard]] bool has_original_memory(c10::StorageImpl& storage, const Entry& entry) const;
  void stop_reading(c10::StorageImpl* storage, Entry& entry, bool has_old_contents, c10::Storage snapshot);
  bool has_just_been_freed(BorrowedSource& checked);

  ValueTable& values_;
  plan::Scheduler& scheduler_;
  c10::Device device_;
  std::weak_ptr<WriteListener> listener_;
  ska::flat_hash_map<c10::StorageImpl*, Entry> entries_;
  ska::flat_hash_map<const void*, Copy> copies_;  // by address, which is only a hint: the bytes are compared
  std::vector<c10::StorageImpl*> unsaved_;
  std::vector<plan::ValueId> new_sources_;
  std::vector<OldContents> old_contents_;
  int64_t old_contents_bytes_ = 0;
  std::vector<BorrowedSource> borrowed_sources_;
  size_t next_to_check_ = 0;
};

}  // namespace slimgrad::detail
