// Matrix products, attention and recurrent layers.
#include "rules/tables.h"

namespace slimgrad::detail {

std::span<const OpRow> product_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      {"_grouped_mm bmm mm",
       {.repeats_on = kAll, .work = Work::kProduct, .weight = 1, .result_size = ResultSize::kProduct}},
      {"mv", {.repeats_on = kAll, .work = Work::kProduct, .weight = 1}},
      {"addmm baddbmm", {.repeats_on = kAll, .work = Work::kProduct, .weight = 2, .result_size = ResultSize::kProduct}},
      {"_scaled_dot_product_flash_attention_for_cpu", {kAll, Work::kAttention}},
      // The fourth result is a workspace with uninitialised padding.
      {"mkldnn_rnn_layer", {.repeats_on = kAll, .work = Work::kRecurrent, .undefined_results = 0b1000}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
