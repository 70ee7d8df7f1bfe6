// An operator gets onto this list by passing tests/python/scope/test_operator_sweep.py, which fails for any name here
// that it didn't see replayed. Left out on purpose:
//  - those that race, such as index_put_, index_add and scatter with repeated indices;
//  - those whose result has a size that depends on the data, or that wait for the device;
//  - random operators that take no generator, so that a replay couldn't use a private one;
//  - factorisations and FFTs, whose libraries promise nothing and whose replays are dear.
#include "tape/replay_list.h"

#include <string>
#include <unordered_map>

namespace slimgrad::detail {
namespace {

struct ReplayGroup {
  Work work;
  std::string_view names;  // in aten:: unless they say otherwise
};

constexpr ReplayGroup kReplayGroups[] = {
    {Work::kTraffic,
     "_to_copy abs abs_ add add_ addcdiv addcdiv_ addcmul addcmul_ amax amin arange bitwise_and bitwise_not "
     "bitwise_or cat ceil clamp clamp_ clamp_max clamp_min clamp_min_ clone constant_pad_nd copy_ div div_ eq fill_ "
     "flip floor full full_like ge gt hardshrink hardsigmoid hardsigmoid_ hardswish hardswish_ hardtanh hardtanh_ "
     "le leaky_relu leaky_relu_ lerp logical_and logical_not logical_or lt masked_fill masked_fill_ maximum mean "
     "minimum mul mul_ nan_to_num ne neg new_full new_ones new_zeros ones ones_like _prelu_kernel reciprocal relu "
     "relu_ repeat roll round rsqrt rsub scalar_tensor sign softshrink sqrt stack sub sub_ sum threshold "
     "threshold_ tril triu where zero_ zeros zeros_like pow slimgrad::apply_mask slimgrad::apply_mask_ slimgrad::relu "
     "slimgrad::relu_"},
    {Work::kTranscendental,
     "acos asin atan atan2 celu cos cosh elu elu_ erf erfc exp exp_ exp2 expm1 gelu glu log log10 log1p log2 "
     "logaddexp logit mish mish_ sigmoid sigmoid_ silu silu_ sin sinh softplus tan tanh tanh_"},
    {Work::kNormalization,
     "_log_softmax _safe_softmax _softmax linalg_vector_norm logsumexp native_batch_norm native_group_norm "
     "native_layer_norm std var var_mean _weight_norm_interface slimgrad::eval_batch_norm"},
    {Work::kWindow,
     "_adaptive_avg_pool2d _adaptive_avg_pool3d avg_pool2d avg_pool3d channel_shuffle cumsum embedding gather "
     "im2col index index_select max_pool2d_with_indices max_pool3d_with_indices pixel_shuffle pixel_unshuffle "
     "reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d upsample_bicubic2d upsample_bilinear2d "
     "upsample_linear1d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d "
     "slimgrad::max_pool"},
    {Work::kProduct, "addmm baddbmm bmm mm mv"},
    {Work::kConvolution, "convolution slimgrad::convolution"},
    {Work::kAttention, "_scaled_dot_product_flash_attention_for_cpu"},
    {Work::kRecurrent, "mkldnn_rnn_layer"},
    {Work::kRandom, "bernoulli_ normal_ uniform_ slimgrad::dropout_mask"},
    {Work::kAllocation, "empty empty_like empty_strided new_empty"},
};

const std::unordered_map<std::string, Work>& replay_table() {
  static const auto* const table = [] {
    auto* result = new std::unordered_map<std::string, Work>;
    for (auto [work, names] : kReplayGroups) {
      while (!names.empty()) {
        const std::string name(names.substr(0, names.find(' ')));
        result->emplace(name.find("::") == std::string::npos ? "aten::" + name : name, work);
        names.remove_prefix(std::min(names.size(), name.size() + 1));
      }
    }
    return result;
  }();
  return *table;
}

}  // namespace

std::optional<Work> replayable_work(std::string_view name) {
  const auto found = replay_table().find(std::string(name));
  return found == replay_table().end() ? std::nullopt : std::optional(found->second);
}

std::vector<std::string_view> replayable_operators() {
  std::vector<std::string_view> names;
  for (const auto& [name, work] : replay_table()) names.emplace_back(name);
  return names;
}

}  // namespace slimgrad::detail
