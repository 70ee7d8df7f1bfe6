// Gathering, scattering, sorting and scans.

#include "rules/tables.h"
#include "torch/kernel_state.h"
#include "torch/stack.h"

namespace slimgrad::detail {
namespace {

constexpr std::string_view kRaces = "its indices may repeat, and then threads race even in plain PyTorch";

// Negative indices wrap around, so they could repeat a position without repeating a number. It takes a bit for each
// position, since a tensor's memory here would come on top of plain PyTorch's peak.
bool are_distinct(const at::Tensor& indices) {
  if (indices.scalar_type() == at::kBool || indices.numel() <= 1) return true;
  const OwnOperatorsGuard own;
  const at::Tensor numbers = indices.to(at::kLong).contiguous();
  const std::span positions(numbers.const_data_ptr<int64_t>(), static_cast<size_t>(numbers.numel()));
  const int64_t least = std::ranges::min(positions);
  if (least < 0) return false;
  std::vector<bool> is_taken(std::ranges::max(positions) - least + 1);
  return std::ranges::none_of(positions, [&](int64_t position) {
    const bool was_taken = is_taken[position - least];
    is_taken[position - least] = true;
    return was_taken;
  });
}

/// For an operator that writes at the positions which argument `kIndex` holds. With several index tensors, the
/// positions are distinct if they all have one shape and one of them has no repeats.
template <size_t kIndex>
std::string_view unless_indices_repeat(Arguments arguments, c10::Device /*device*/) {
  c10::SmallVector<at::Tensor, 2> indices;
  for_each_tensor(arguments[kIndex], [&](const at::Tensor& index) { indices.push_back(index); });
  const auto has_one_shape = [&](const at::Tensor& index) { return index.sizes() == indices[0].sizes(); };
  return std::ranges::all_of(indices, has_one_shape) && std::ranges::any_of(indices, are_distinct) ? "" : kRaces;
}

// With as many distinct indices as there are slices, as when a permutation is undone.

bool copies_every_slice(Arguments arguments) {
  const at::Tensor& self = arguments[0].toTensor();
  return self.dim() > 0 && arguments[1].isInt() && arguments[2].toTensor().numel() == self.size(arguments[1].toInt());
}

bool puts_every_row(Arguments arguments) {
  const auto indices = arguments[1].toListRef();
  if (indices.size() != 1 || !indices[0].isTensor() || arguments[3].toBool()) return false;
  const at::Tensor& index = indices[0].toTensor();
  return index.defined() && index.scalar_type() == at::kLong && index.numel() == arguments[0].toTensor().size(0);
}

}  // namespace

std::span<const OpRow> indexing_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      {"embedding", {.repeats_on = kAll, .work = Work::kWindow, .weight = 0, .gathers = true}},
      {"embedding_dense_backward", {.result_size = ResultSize::kEmbeddingTable}},
      {"gather",
       {.repeats_on = kAll, .work = Work::kWindow, .need = shape_of_input, .result_size = ResultSize::kLikeIndex}},
      {"take", {.need = shape_of_input, .result_size = ResultSize::kLikeIndex}},
      {"masked_select", {.need = shape_of_input}},
      {"index", {.repeats_on = kAll, .work = Work::kWindow, .gathers = true, .result_size = ResultSize::kIndexed}},
      {"index_select",
       {.repeats_on = kAll, .work = Work::kWindow, .gathers = true, .result_size = ResultSize::kSelectedSlices}},
      {"sort topk", {kAll, Work::kSorting}},
      // On the CPU one thread takes each line. An accelerator sums in whichever order its threads arrive.
      {"cumsum index_add index_add_ scatter scatter_ scatter_add scatter_add_", {kCpu, Work::kWindow}},
      {"index_put", {kCpu, Work::kWindow, unless_indices_repeat<1>}},
      {"index_put_",
       {.work = Work::kWindow, .why_not_repeatable = unless_indices_repeat<1>, .fills_in = puts_every_row}},
      {"_index_put_impl_ _unsafe_index_put put put_", {.why_not_repeatable = unless_indices_repeat<1>}},
      {"index_copy", {kCpu, Work::kWindow, unless_indices_repeat<2>}},
      {"index_copy_",
       {.work = Work::kWindow, .why_not_repeatable = unless_indices_repeat<2>, .fills_in = copies_every_slice}},
      {"_unsafe_masked_index_put_accumulate", {kNone}},
      // Which of the results after the first are filled depends on the mode.
      {"_embedding_bag _embedding_bag_forward_only", {.weight = 0, .undefined_results = 0b1110}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
