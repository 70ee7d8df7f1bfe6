#include "torch/table_lookups.h"

#include <ATen/ops/empty.h>
#include <ATen/ops/index_select_ops.h>
#include <slimgrad/bytes.h>
#include <torch/library.h>

#include <atomic>

#include "torch/intercept.h"
#include "torch/view.h"

namespace slimgrad::detail {
namespace {

constexpr int64_t kTableSlabBytes = 8_MiB;
constexpr int64_t kLeastSplitTableBytes = 4 * kTableSlabBytes;

std::atomic<int> lookups_in_parts = 0;

// A table that is no larger than what is taken from it gains nothing.
bool is_lookup_in_large_table(const at::Tensor& table, int64_t dim, const at::Tensor& index) {
  return is_plain(table) && is_plain(index) && table.is_cpu() && index.is_cpu() && dim == 0 && table.dim() == 2 &&
         table.is_floating_point() && table.is_contiguous() && bytes_of(table) >= kLeastSplitTableBytes &&
         index.dim() == 1 && index.numel() > 0 && index.numel() < table.size(0) &&
         (index.scalar_type() == at::kLong || index.scalar_type() == at::kInt);
}

at::Tensor look_up(c10::DispatchKeySet keys, const at::Tensor& table, int64_t dim, const at::Tensor& index) {
  const auto below = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  const auto whole = [&] { return at::_ops::index_select::redispatch(below, table, dim, index); };
  if (lookups_in_parts == 0 || !is_lookup_in_large_table(table, dim, index)) return whole();
  const KernelGuard below_autograd;
  const int64_t rows = table.size(0);
  const int64_t slab_rows = std::max<int64_t>(kTableSlabBytes / (bytes_of(table) / rows), 1);
  const bool is_in_range = index.min().item<int64_t>() >= 0 && index.max().item<int64_t>() < rows;
  if (!is_in_range) return whole();  // which has an error for it

  at::Tensor result = at::empty({index.numel(), table.size(1)}, table.options());
  for (int64_t first = 0; first < rows; first += slab_rows) {
    const at::Tensor positions = index.ge(first).logical_and_(index.lt(first + slab_rows)).nonzero().flatten();
    if (positions.numel() == 0) continue;
    const at::Tensor slab = table.slice(0, first, first + slab_rows);
    result.index_copy_(0, positions, slab.index_select(0, index.index_select(0, positions).sub(first)));
  }
  return result;
}

// Not on loading, so that a program that never pages doesn't pay for this call.
bool register_lookup_kernel() {
  static auto* const library =
      new torch::Library(torch::Library::IMPL, "aten", c10::DispatchKey::BackendSelect, __FILE__, __LINE__);
  library->impl("index_select", TORCH_FN(look_up));
  return true;
}

}  // namespace

LookupsInParts::LookupsInParts() {
  [[maybe_unused]] static const bool registered = register_lookup_kernel();
  ++lookups_in_parts;
}

LookupsInParts::~LookupsInParts() {
  --lookups_in_parts;
}

}  // namespace slimgrad::detail
