// The tensors that autograd saved, and the form in which each waits for backward.
#pragma once

#include <deque>

#include "tape/external_inputs.h"
#include "tape/value_table.h"
#include "torch/autograd_state.h"

namespace slimgrad::detail {

struct SavedRecord {
  enum class Form {
    kAsItIs,   ///< In the program's own memory, as plain PyTorch has it.
    kDropped,  ///< Only its shape.
    kValue,    ///< A view of `value`, which the scheduler may evict.
    kBits,     ///< Zeros and ones, from the bits in `value`.
  };

  Form form = Form::kAsItIs;
  Need need = Need::kValues;
  plan::OpId by = plan::kNone;  ///< The operator whose backward reads it.
  plan::ValueId value = plan::kNone;
  View view;
  /// Our cross-entropy saves its logits, which PyTorch's doesn't. So the program may still change them, and we may
  /// write their gradient over them.
  bool backward_overwrites_it = false;
  /// A custom backward reads it, and may write over it.
  bool is_for_opaque_code = false;
  bool is_waiting = true;  ///< Autograd hasn't let go of it.

  /// Plain PyTorch saves an input as the very tensor, and so sees a `.data` that is assigned to it later.
  std::optional<WeakTensor> input;
  /// For kAsItIs: its storage, and the tensor itself unless the PackedTensor holds it.
  c10::StorageImpl* storage = nullptr;
  at::Tensor tensor;
  /// For kDropped: the memory that it was in, which stands in for it if the program holds that anyway.
  std::optional<WeakStorage> original;
  /// For kDropped and kBits: the last backward that was given a stand-in.
  BackwardId stood_in_for = BackwardId::kNone;

  /// For reports. The value that it was saved as, and what plain PyTorch would have held for it: nothing for a weight.
  plan::ValueId origin = plan::kNone;
  int64_t plain_bytes = 0;
  /// It stands for a larger tensor that PyTorch's own operator would have saved.
  bool is_compact = false;
};

/// Part of a Tape.
class SavedRecords {
 public:
  SavedRecords(ValueTable& values, plan::Scheduler& scheduler, ExternalInputs& inputs, c10::Device device);

  /// `storage` is the tensor's, or null where it has none to speak of.
  SavedId add(SavedRecord&& record, const c10::Storage& storage);
  void on_autograd_release(SavedId id);

  /// The tensor, or nothing if the PackedTensor holds it. `is_last` says that nobody will ask again.
  at::Tensor unpack(SavedId id, bool is_last);

  /// The same without a replay or any other effect: ones stand in for a tensor that isn't in memory. Also returns the
  /// bytes that they took. If the caller `takes_zeros`, indices and masks get those. Otherwise it throws for indices.
  [[nodiscard]] std::pair<at::Tensor, int64_t> peek(SavedId id, bool takes_zeros);

  /// Backward reads a saved tensor as it is by then, so records follow their storage through a write: these take them
  /// off the old value, and put them on the new one or, where there is none, on the storage itself.
  c10::SmallVector<SavedId, 2> detach(plan::ValueId value);
  void attach(c10::ArrayRef<SavedId> ids, plan::ValueId value, const c10::Storage& storage);

  /// Whether something has saved `value` whose backward reads all of it.
  [[nodiscard]] bool needs_values_of(plan::ValueId value) const;
  /// What unpacking `record` would allocate now, apart from a replay.
  [[nodiscard]] int64_t stand_in_bytes(const SavedRecord& record) const;

  /// Whether backward needs only the sign of each element of `value`, and if so, replaces it with bits.
  [[nodiscard]] bool can_pack_signs(plan::ValueId value) const;
  void pack_signs(plan::ValueId value);

  [[nodiscard]] const std::deque<SavedRecord>& all() const { return records_; }
  [[nodiscard]] int64_t packed_bytes() const { return packed_bytes_; }

 private:
  void bind(SavedId id, plan::ValueId value);
  void unbind(SavedRecord& record);
  void check_stand_in_is_for_its_node(SavedRecord& record);
  [[nodiscard]] c10::Storage original_of(const SavedRecord& record) const;
  at::Tensor stand_in_for(const SavedRecord& record);
  int64_t& stood_in_bytes(plan::OpId by);

  ValueTable& values_;
  plan::Scheduler& scheduler_;
  ExternalInputs& inputs_;
  c10::Device device_;
  std::deque<SavedRecord> records_;
  ska::flat_hash_map<plan::ValueId, c10::SmallVector<SavedId, 2>> by_value_;
  int64_t packed_bytes_ = 0;
  std::pair<BackwardId, plan::OpId> running_node_{BackwardId::kNone, plan::kNone};
  std::optional<std::pair<plan::ValueId, WeakStorage>> last_peeked_;  // and its stand-in
  int64_t stood_in_bytes_ = 0;  // by which the stand-ins of that node have raised the baseline
};

}  // namespace slimgrad::detail
