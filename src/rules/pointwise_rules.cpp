// Operators that work element by element, copies and simple reductions.
#include "rules/tables.h"

namespace slimgrad::detail {
namespace {

Need sign_of_result(Arguments /*arguments*/, const at::Tensor& /*saved*/) {
  return Need::kSign;
}

}  // namespace

std::span<const OpRow> pointwise_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      {"abs abs_ add add_ addcdiv addcdiv_ addcmul addcmul_ amax amin bitwise_and bitwise_not bitwise_or ceil "
       "clamp clamp_ clamp_max clamp_min clamp_min_ clone complex constant_pad_nd div div_ eq flip floor ge gt "
       "hardshrink hardsigmoid hardswish hardtanh le leaky_relu leaky_relu_ lerp logical_and logical_not logical_or lt "
       "masked_fill masked_fill_ maximum mean minimum mul mul_ nan_to_num ne neg pow _prelu_kernel reciprocal repeat "
       "roll round rsqrt rsub sign softshrink sqrt stack sub sub_ sum threshold threshold_ tril triu where "
       "slimgrad::relu slimgrad::relu_",
       {kAll, Work::kTraffic}},
      {"acos asin atan atan2 celu cos cosh elu elu_ erf erfc exp exp_ exp2 expm1 gelu glu log log10 log1p log2 "
       "logaddexp logit log_sigmoid_forward mish polar sigmoid sigmoid_ silu sin sinh softplus tan tanh tanh_",
       {kAll, Work::kTranscendental}},
      // Autograd saves what these overwrite, so a replay has to leave it as it is.
      {"hardsigmoid_ hardswish_ hardtanh_", {.repeats_on = kAll, .work = Work::kTraffic, .has_out_form = true}},
      {"mish_ silu_", {.repeats_on = kAll, .work = Work::kTranscendental, .has_out_form = true}},
      {"copy_", {.repeats_on = kAll, .work = Work::kTraffic, .fills = true, .copies = true}},
      {"_to_copy", {.repeats_on = kAll, .work = Work::kTraffic, .weight = 0, .casts = true}},
      {"fill_ zero_", {.repeats_on = kAll, .work = Work::kTraffic, .fills = true}},
      {"cat", {.repeats_on = kAll, .work = Work::kTraffic, .result_size = ResultSize::kConcatenated}},
      {"relu",
       {.repeats_on = kAll,
        .work = Work::kTraffic,
        .need = sign_of_result,
        .explicit_substitute = with_options<substitute_relu, /*in_place=*/false>}},
      {"relu_",
       {.repeats_on = kAll,
        .work = Work::kTraffic,
        .need = sign_of_result,
        .explicit_substitute = with_options<substitute_relu, /*in_place=*/true>}},
      {"_unsafe_view unsafe_split unsafe_split_with_sizes", {.is_undeclared_view = true}},
  };
  return kRows;
}

}  // namespace slimgrad::detail
