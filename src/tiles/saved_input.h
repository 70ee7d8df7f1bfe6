// An input of a chain, from forward until backward computes the tiles again.
//
// Plain PyTorch wouldn't have saved every such input, so the program is free to write it meanwhile. One from outside
// the step stays a HeldInput, which is copied before any write. One that the step has made is left to the scope to
// evict, and is copied before an operator in the scope writes it. Any other change fails a checksum, and is an error.
#pragma once

#include <atomic>
#include <unordered_map>

#include "tiles/held_input.h"
#include "torch/saved_tensor_hook.h"

namespace slimgrad::detail::tiles {

class SavedInput {
 public:
  /// For the node of a deferred tensor, while no result's node has saved the input.
  explicit SavedInput(std::shared_ptr<HeldInput> held) : held_(std::move(held)) {}
  /// Saves `tensor`, which `held` has just returned, under the thread's hooks.
  SavedInput(std::shared_ptr<HeldInput> held, const at::Tensor& tensor, bool is_evictable, bool is_weight);

  /// On an accelerator, the verdict on its checksum waits in `comparisons`.
  at::Tensor unpack(DeviceComparisons& comparisons);

  /// If it is in `storage`, it moves to a copy.
  void before_write(const c10::Storage& storage);

  static constexpr std::string_view kChanged =
      "slimgrad: with exact=False, backward computes wide tensors again, and one of their inputs has been changed "
      "since forward. Change it after backward, or change a clone.";

 private:
  std::shared_ptr<HeldInput> held_;
  torch::autograd::SavedVariable variable_;
  std::optional<Checksum> checksum_;

  // Of one that is evictable.
  std::optional<WeakStorage> storage_;
  std::optional<VersionCheck> version_;
  View view_;
  GraphEdge edge_;
};

/// What the chains of one step share. Only the step's thread adds to it.
struct StepTiles {
  /// Of the tensors that were never whole.
  std::atomic<int64_t> tiled_bytes = 0;
  std::unordered_multimap<const c10::StorageImpl*, std::weak_ptr<SavedInput>> evictable_inputs;

  void before_write(const c10::Storage& storage);
};

}  // namespace slimgrad::detail::tiles
