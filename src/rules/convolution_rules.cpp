// Convolutions, pooling, padding and resampling.
#include "rules/saved_checks.h"
#include "rules/tables.h"

namespace slimgrad::detail {
namespace {

// Each of the two factors is read for the gradient of the other.
Need need_of_convolution(Arguments arguments, const at::Tensor& saved) {
  const c10::IValue& input = arguments[0];
  const c10::IValue& weight = arguments[1];
  if (is_that_tensor(input, saved) && !is_differentiated(weight)) return Need::kShape;
  if (is_that_tensor(weight, saved) && !is_differentiated(input)) return Need::kShape;
  return Need::kValues;
}

void check_pooled_input(Arguments arguments, const at::Tensor& result) {
  check_version_before_backward(arguments[0].toTensor(), result);
}

template <size_t kDims>
constexpr OpFacts kMaxPool{.substitute = with_options<substitute_max_pool, kDims, /*with_indices=*/false>,
                           .check_as_original = check_pooled_input};

template <size_t kDims>
constexpr OpFacts kMaxPoolWithIndices{
    .repeats_on = Devices::kAll,
    .work = Work::kWindow,
    .need = shape_of_input,
    .explicit_substitute = with_options<substitute_max_pool, kDims, /*with_indices=*/true>};

}  // namespace

std::span<const OpRow> convolution_rows() {
  using enum Devices;
  static constexpr OpRow kRows[] = {
      {"convolution",
       {.repeats_on = kAll,
        .work = Work::kConvolution,
        .weight = 1,
        .need = need_of_convolution,
        .explicit_substitute = substitute_convolution,
        .result_size = ResultSize::kConvolved}},
      {"slimgrad::convolution slimgrad::convolution_in_tiles",
       {.repeats_on = kAll, .work = Work::kConvolution, .weight = 1, .result_size = ResultSize::kConvolved}},
      {"_convolution", {.need = need_of_convolution, .result_size = ResultSize::kConvolved}},
      {"max_pool1d", kMaxPool<1>},
      {"max_pool2d", kMaxPool<2>},
      {"max_pool3d", kMaxPool<3>},
      {"max_pool2d_with_indices", kMaxPoolWithIndices<2>},
      {"max_pool3d_with_indices", kMaxPoolWithIndices<3>},
      {"slimgrad::max_pool", {.repeats_on = kAll, .work = Work::kWindow, .compacts = Compacts::kIndices}},
      {"_adaptive_avg_pool2d _adaptive_avg_pool3d adaptive_max_pool2d adaptive_max_pool3d avg_pool2d avg_pool3d "
       "reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d",
       {.repeats_on = kAll, .work = Work::kWindow, .need = shape_of_input}},
      {"fractional_max_pool2d fractional_max_pool3d", {.need = shape_of_input}},
      {"channel_shuffle pixel_shuffle pixel_unshuffle upsample_bicubic2d upsample_bilinear2d upsample_linear1d "
       "upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_trilinear3d",
       {kAll, Work::kWindow}},
      {"im2col", {.repeats_on = kAll, .work = Work::kWindow, .result_size = ResultSize::kUnfolded}},
      {"max_unpool2d max_unpool3d", {kNone}},  // threads race where indices repeat
  };
  return kRows;
}

}  // namespace slimgrad::detail
