// The tensors that autograd saved, and the form in which each waits for backward.
#pragma once

#include <deque>

#include "ops/needs.h"
#include "tape/external_inputs.h"
#include "tape/value_table.h"

namespace slimgrad::detail {

using SaveId = int32_t;

struct SavedRecord {
  enum class Form {
    kAsItIs,   ///< In the program's own memory, as plain PyTorch has it.
    kDropped,  ///< Only its shape.
    kValue,    ///< A view of `value`, which the scheduler may evict.
    kBits,     ///< Zeros and ones, from the bits in `value`.
  };

  Form form = Form::kAsItIs;
  Need need = Need::kValues;
  plan::OpId by = plan::kNone;
  plan::ValueId value = plan::kNone;
  View view;
  /// The loss saves its logits, which plain PyTorch doesn't: the program may change them, and we may use them up.
  bool borrowed = false;
  bool waiting = true;

  /// Plain PyTorch saves an input as the very tensor, and so sees a `.data` that is assigned to it later.
  std::optional<WeakTensor> input;
  /// For kAsItIs: the storage.
  c10::StorageImpl* storage = nullptr;
  /// The tensor, once it is out of the scheduler's hands, unless the caller holds it.
  at::Tensor whole;

  /// For reports. The value that it was saved as, and what plain PyTorch would have held for it: nothing for a weight.
  plan::ValueId origin = plan::kNone;
  int64_t plain_bytes = 0;
  /// It stands for a larger tensor that PyTorch's own operator would have saved.
  bool compact = false;
};

/// Part of a Tape.
class SavedRecords {
 public:
  SavedRecords(ValueTable& values, ExternalInputs& sources, c10::Device device);

  /// `storage` is the tensor's, or null where it has none to speak of.
  SaveId add(SavedRecord&& save, const c10::Storage& storage);
  void release(SaveId id);

  /// The tensor, or nothing if it is in the form kAsItIs and the caller holds it. `last` says that nobody will ask
  /// again.
  at::Tensor unpack(SaveId id, bool last);

  /// Backward reads a saved tensor as it is by then, so saves follow their storage through a write: these take them off
  /// the old value, and put them on the new one or, where there is none, on the storage itself.
  c10::SmallVector<SaveId, 2> detach(plan::ValueId value);
  void attach(c10::ArrayRef<SaveId> ids, plan::ValueId value, const c10::Storage& storage);

  /// Whether backward needs only the sign of each element of `value`, and if so, replaces it with bits.
  [[nodiscard]] bool can_pack(plan::ValueId value) const;
  void pack(plan::ValueId value);

  [[nodiscard]] const std::deque<SavedRecord>& all() const { return saves_; }
  [[nodiscard]] int64_t packed_bytes() const { return packed_bytes_; }

 private:
  void bind(SaveId id, plan::ValueId value);
  void unbind(SavedRecord& save);

  ValueTable& values_;
  ExternalInputs& sources_;
  c10::Device device_;
  std::deque<SavedRecord> saves_;
  ska::flat_hash_map<plan::ValueId, c10::SmallVector<SaveId, 2>> by_value_;
  int64_t packed_bytes_ = 0;
};

}  // namespace slimgrad::detail
