// The operators that can be computed in tiles, apart from those that PyTorch tags as pointwise.
#include <c10/util/StringUtil.h>

#include "rules/tables.h"

namespace slimgrad::detail {

Tiles tiles_of(std::string_view name) {
  using enum Tiles;
  static constexpr std::pair<std::string_view, Tiles> kRows[] = {
      {"_to_copy clone elu elu_ gelu gelu_ hardsigmoid hardsigmoid_ hardswish hardswish_ hardtanh hardtanh_ leaky_relu "
       "leaky_relu_ masked_fill masked_fill_ mish mish_ relu relu_ silu silu_ softplus threshold threshold_",
       kPointwise},
      {"_log_softmax _safe_softmax _softmax all amax amin any argmax argmin cumsum linalg_vector_norm logsumexp max min "
       "std topk var",
       kAlongDims},
      {"sum", kSum},
      {"mean", kMean},
      {"addmm baddbmm bmm mm", kProduct},
      {"_unsafe_view", kReshape},
      {"cat", kConcatenation},
      {"index_select", kSelect},
      {"index", kIndex},
      {"gather", kGather},
      {"scatter_add scatter_add_", kScatterAdd},
      {"index_add index_add_", kIndexAdd},
      {"binary_cross_entropy_with_logits huber_loss mse_loss smooth_l1_loss", kElementLoss},
      {"cross_entropy_loss nll_loss nll_loss_nd", kClassLoss},
      {"dropout", kDropout},
      {"convolution", kConvolution},
  };
  if (!name.starts_with("aten::")) return kNever;
  name.remove_prefix(std::string_view("aten::").size());
  for (const auto& [names, tiles] : kRows) {
    if (std::ranges::count(c10::split(names, ' '), name) > 0) return tiles;
  }
  return kNever;
}

}  // namespace slimgrad::detail
