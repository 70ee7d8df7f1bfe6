#include "tiles/saved_input.h"

#include "torch/graph.h"

namespace slimgrad::detail::tiles {

// One that stays held is saved all the same, so that the scope's replays may read it in place.
SavedInput::SavedInput(std::shared_ptr<HeldInput> held, const at::Tensor& tensor, bool is_evictable, bool is_weight)
    : variable_(tensor, /*is_output=*/false), view_(tensor), edge_(held->edge()) {
  if (is_evictable || !is_weight) checksum_.emplace(tensor);
  if (is_evictable) {
    storage_ = tensor.storage().getWeakStorageImpl();
    version_.emplace(tensor);
  } else {
    held_ = std::move(held);
  }
}

void SavedInput::before_write(const c10::Storage& storage) {
  if (held_ || storage_of(*storage_) != storage_of(storage)) return;
  const c10::Storage copy = copy_storage(storage, view_.begin_byte(), view_.span_bytes());
  held_ = HeldInput::hold(with_history(view_.shifted(view_.begin_byte()).of(copy), edge_), bytes_of(copy));
  variable_.reset_data();
}

at::Tensor SavedInput::unpack(DeviceComparisons& comparisons) {
  TORCH_CHECK(held_ || version_->passes(), kChanged);
  at::Tensor tensor = held_ ? held_->tensor() : variable_.unpack();
  if (!checksum_) return tensor;
  if (const Checksum found(tensor); found.is_on_device()) {
    comparisons.add(*checksum_, found, 0);
  } else {
    TORCH_CHECK(*checksum_ == found, kChanged);
  }
  return tensor;
}

void StepTiles::before_write(const c10::Storage& storage) {
  const auto [first, last] = evictable_inputs.equal_range(storage_of(storage));
  for (auto each = first; each != last; ++each) {
    if (const auto input = each->second.lock()) input->before_write(storage);
  }
  evictable_inputs.erase(first, last);
}

}  // namespace slimgrad::detail::tiles
