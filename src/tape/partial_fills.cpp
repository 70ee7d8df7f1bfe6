#include "tape/partial_fills.h"

#include <algorithm>
#include <cstring>

#include "tape/recipe_writer.h"
#include "torch/kernel_state.h"

namespace slimgrad::detail {
namespace {

// The pieces may overlap, so each marks its elements in a mask. That is geometry, and is done on the host.
bool cover_storage(const std::vector<View>& views, int64_t element_count) {
  const OwnOperatorsGuard own;
  const c10::Storage mask = allocate_record_storage(element_count);
  std::memset(mask.mutable_data(), 0, element_count);
  for (const View& view : views) view.with_dtype(at::kByte).of(mask).fill_(1);
  return std::memchr(mask.data(), 0, element_count) == nullptr;
}

}  // namespace

bool PartialFills::add(plan::ValueId before, plan::ValueId after, const at::Tensor& piece) {
  auto earlier = pieces_.extract(before);
  if (covers_storage(piece)) return true;
  Pieces pieces = earlier ? std::move(earlier.mapped()) : Pieces();
  pieces.views.emplace_back(piece);
  pieces.bytes += bytes_of(piece);
  const int64_t storage_bytes = bytes_of(piece.storage());
  const auto has_its_dtype = [&](const View& view) { return view.dtype() == piece.scalar_type(); };
  if (pieces.bytes == storage_bytes && std::ranges::all_of(pieces.views, has_its_dtype) &&
      cover_storage(pieces.views, storage_bytes / piece.element_size())) {
    return true;
  }
  pieces_.emplace(after, std::move(pieces));
  return false;
}

}  // namespace slimgrad::detail
