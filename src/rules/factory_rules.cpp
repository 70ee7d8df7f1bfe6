// Operators that make a tensor from sizes alone.
#include "rules/tables.h"

namespace slimgrad::detail {

std::span<const OpRow> factory_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      {"arange full full_like new_full new_ones new_zeros ones ones_like scalar_tensor zeros zeros_like",
       {kAll, Work::kTraffic}},
      {"empty empty_like empty_permuted empty_strided new_empty new_empty_strided", {kAll, Work::kAllocation}},
      {"resize_", {.repeats_on = kNone, .result_size = ResultSize::kResized}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
