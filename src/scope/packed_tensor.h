// What autograd holds in place of a tensor that was saved in a scope.
#pragma once

#include "tape/tape.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

class Step;

/// Owned by the autograd node that saved the tensor. It keeps its step alive.
class PackedTensor final : public SavedTensor {
 public:
  explicit PackedTensor(const at::Tensor& tensor) : entry{tensor}, version_(tensor) {}
  ~PackedTensor() override;
  PackedTensor(const PackedTensor&) = delete;
  PackedTensor& operator=(const PackedTensor&) = delete;

  /// The tape has made `record` of `entry`, so the tensor is let go of, unless it is to stay as it is. An input then
  /// stays the very tensor, as in plain PyTorch, so that backward sees a `.data` that was assigned meanwhile.
  /// Returns the bytes that it counts for in the StepLifetime.
  int64_t bind(std::shared_ptr<Step> step, const SavedRecord& record, bool is_input);

  /// The operator has failed. The tensor is detached, since it may be a result of the node that owns us.
  void abandon() { entry.tensor = entry.tensor.tensor_data(); }

  at::Tensor unpack() override;

  Tape::Saved entry;

 private:
  std::optional<VersionCheck> version_;
  std::shared_ptr<Step> step_;
  int64_t counted_bytes_ = 0;
  std::optional<bool> required_grad_;  // of a leaf
};

/// Packs and collects what one call saves. Nothing more is done with it until the call returns, since RReLU fills its
/// noise after autograd has saved it.
struct SaveCollector final : SavedTensorHook {
  std::shared_ptr<SavedTensor> pack(const at::Tensor& tensor) override {
    return saved.emplace_back(std::make_shared<PackedTensor>(tensor));
  }

  void note_packed_by_other(const at::Tensor& tensor) override {
    if (is_plain(tensor)) saved_elsewhere.push_back(storage_of(tensor));
  }

  c10::SmallVector<std::shared_ptr<PackedTensor>, 4> saved;
  c10::SmallVector<c10::StorageImpl*, 2> saved_elsewhere;
};

}  // namespace slimgrad::detail
