// What autograd holds in place of a tensor that an operator in a scope saved.
#pragma once

#include "tape/tape.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail {

class Step;

class PackedTensor final : public SavedTensor {
 public:
  explicit PackedTensor(const at::Tensor& tensor) : entry{tensor}, version_(tensor) {}
  ~PackedTensor() override;
  PackedTensor(const PackedTensor&) = delete;
  PackedTensor& operator=(const PackedTensor&) = delete;

  /// The tape has taken `entry` in as `save`. An input that stays as it is stays the very tensor, as in plain PyTorch,
  /// so that backward sees a `.data` that was assigned meanwhile.
  /// Returns how much it counts towards the step's being alive.
  int64_t bind(std::shared_ptr<Step> step, const SavedRecord& save, bool is_input);

  /// The operator has failed, so this may be a result of the node that owns us.
  void abandon() { entry.tensor = entry.tensor.tensor_data(); }

  at::Tensor unpack() override;

  Tape::Saved entry;

 private:
  std::optional<VersionCheck> version_;
  std::shared_ptr<Step> step_;
  int64_t weight_bytes_ = 0;
  std::optional<bool> required_grad_;  // of a leaf
};

/// Collects what one operator saves. Nothing is done with it until the operator returns: RReLU fills its noise after
/// autograd has saved it.
class SaveCollector {
 public:
  SaveCollector();
  ~SaveCollector();
  SaveCollector(const SaveCollector&) = delete;
  SaveCollector& operator=(const SaveCollector&) = delete;

  /// Hands what it packs to its thread's collector. There is only one, so that a HookStack can prepare it once.
  static const std::shared_ptr<SavedTensorHook>& hook();

  c10::SmallVector<std::shared_ptr<PackedTensor>, 4> saved;

 private:
  SaveCollector* outer_;
};

}  // namespace slimgrad::detail
