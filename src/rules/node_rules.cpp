#include "rules/node_rules.h"

#include <ATen/Parallel.h>
#include <c10/util/StringUtil.h>
#include <c10/util/accumulate.h>

#include <algorithm>
#include <unordered_map>

#include "torch/graph.h"

namespace slimgrad::detail {
namespace {

using enum NodeRule::Result;

struct NodeRow {
  std::string_view names;  // without "Backward" and the overload's number
  NodeRule rule;
};

constexpr NodeRow kNodeRows[] = {
    {"Add Alias Clone Squeeze Unsqueeze Expand Frac ViewAsReal ViewAsComplex Conj", {kSame}},
    {"View UnsafeView ReshapeAlias", {kReshaped}},
    {"T Transpose Permute", {kPermuted}},
    {"Cat Stack Sum Complex", {kPart}},
    {"IndexAdd ScatterAdd", {kSameAndNew}},
    {"Mul", {kBroadcast}},
    {"Mm Addmm Bmm Baddbmm Mv GroupedMm", {.shares_forward_kernels = true}},
    {"Relu Tanh Sigmoid Gelu Silu Exp Log Logit Neg Sub Rsub Mean "
     "Softmax SafeSoftmax LogSoftmax NllLoss NllLoss2D MseLoss HuberLoss SmoothL1Loss "
     "NativeGroupNorm WeightNormInterface ToCopy Slice Select Unbind Diagonal "
     "Flip Roll Tril Triu ConstantPadNd ReflectionPad1D ReplicationPad1D FftC2C FftC2R "
     "Hardtanh Hardswish Hardsigmoid Hardshrink Softshrink Threshold LeakyRelu Elu Celu Softplus Mish LogSigmoid Glu "
     "RreluWithNoise Ceil Floor Round Trunc Sign AvgPool2D AdaptiveAvgPool2D MaxPool2DWithIndices "
     "UpsampleNearest2D UpsampleBilinear2D PixelShuffle SlimDropout SlimMaxPool SlimRelu SlimCrossEntropy",
     {kNew}},
    {"NativeLayerNorm", {.shares_forward_kernels = true}},  // both copy an input that is permuted
    {"Split SplitWithSizes", {kNew, -1, 1}},                // zeros for the parts that got no gradient
    // Their gradients may be sparse, or are scattered, which the CPU does in float32 for narrower types.
    {"Embedding Index IndexSelect IndexCopy IndexPut Gather Scatter MaskedSelect Sort Topk Cummax Cummin Max Min "
     "Median Nanmedian Kthvalue Mode",
     {.is_rough = true, .saves_positions = true}},
    {"EmbeddingBag Repeat Lerp PreluKernel BinaryCrossEntropyWithLogits", {.is_rough = true}},
    {"SlimNativeDropout", {kNew}},
    {"Convolution SlimConvolution", {kConvolved}},
    {"CudnnBatchNorm FusedRmsNorm NativeBatchNorm SlimBatchNorm Abs Sin Sinh Cosh Sqrt Exp2 Expm1 Log2 Log10 Log1P "
     "MaskedFill Where NanToNum "
     "Addcmul NativeDropout Maximum Minimum",
     {kNew, 1}},
    {"Cos Tan Atan Reciprocal Rsqrt Pow Cumsum FftR2C Polar", {kNew, 2}},
    {"Acosh Asinh Atanh Cumprod Logaddexp", {kNew, 3}},
    {"Asin Acos Erf Erfc Erfinv Atan2 Addcdiv", {kNew, 4}},
    {"Sinc Logcumsumexp", {kNew, 7}},
    {"ScatterReduce", {.incoming = 3, .outgoing = 4, .saves_positions = true}},
    {"Amax Amin Var Std VarMean LinalgVectorNorm Prod", {kNew, 0, 1}},
    {"Logsumexp", {kNew, 0, 2}},
    {"ScaledDotProductFlashAttentionForCpu", {kNew, 1, 0, 2}},  // each thread has two blocks of scores, not one
    // They sum the query's gradient in float32.
    {"ScaledDotProductCudnnAttention ScaledDotProductEfficientAttention ScaledDotProductFlashAttention", {kNew, 2}},
    {"LinalgMatrixExp", {.incoming = 1, .workspaces = 4, .base_factor = 4}},  // forward again, at twice the side
    {"MkldnnRnnLayer", {kNew, 4, 2}},
};

/// An x86 processor without AVX-512, for which oneDNN has other kernels.
bool has_narrow_vectors() {
#ifdef __x86_64__
  return !__builtin_cpu_supports("avx512bw");
#else
  return false;
#endif
}

/// What oneDNN adds to a gradient by rounding its channels up to a vector's width.
int64_t padding_bytes(const GradientShape& gradient) {
  if (gradient.bytes == 0 || !gradient.is_cpu || gradient.sizes.size() < 2) return 0;
  const int64_t lanes = has_narrow_vectors() ? 8 : 16;
  const int64_t channels = gradient.sizes[1];
  return gradient.bytes / channels * ((lanes - channels % lanes) % lanes);
}

/// A grouped kernel that is wider than its image makes oneDNN pad each group's weights to a block of 16 by 16, or with
/// narrow vectors, give each thread four copies of them.
int64_t fallback_bytes(const GradientShape& result, const GradientShape& weight) {
  if (result.bytes == 0 || weight.bytes == 0 || !result.is_cpu) return 0;
  const int64_t copies = has_narrow_vectors() ? int64_t{4} * at::get_num_threads() : 256;
  return weight.sizes[1] == 1 && weight.sizes.back() > result.sizes.back() ? copies * weight.bytes : 0;
}

/// With a stride, oneDNN spreads the input's gradient out from a copy of its own, unless the kernel is depthwise.
bool scatters_gradient(const GradientShape& result, const GradientShape& input, const GradientShape& weight) {
  if (input.bytes == 0 || result.bytes == 0) return true;
  return (weight.bytes == 0 || weight.sizes[1] != 1) && input.sizes.back() != result.sizes.back();
}

/// Views are no operators of the tape, so their nodes are never probed. These two index their windows in 64 bits.
int64_t window_index_bytes(const GraphNode& node, bool is_unfold) {
  const GradientShape windows = incoming_gradient(node, 0);
  const GradientShape base = outgoing_gradient(node, 0);
  constexpr int64_t kIndexBytes = sizeof(int64_t);
  if (is_unfold) {
    const auto unfolded = std::ranges::mismatch(base.sizes, windows.sizes).in1;
    return windows.bytes > base.bytes && unfolded != base.sizes.end() ? kIndexBytes * *unfolded : 0;
  }
  // Only windows that overlap need them, as more elements than the base's surely do.
  return windows.bytes > base.bytes
             ? kIndexBytes * (c10::multiply_integers(windows.sizes) + c10::multiply_integers(base.sizes))
             : 0;
}

}  // namespace

int base_factor_of(const GraphNode& node, const NodeRule& rule, size_t index) {
  const GradientShape incoming = node.num_inputs() > 0 ? incoming_gradient(node, 0) : GradientShape{};
  if (!incoming.is_complex) return rule.base_factor;
  // A real input gets the real part of a complex gradient, except from view_as_complex, which keeps the size.
  const GradientShape outgoing = outgoing_gradient(node, index);
  return !outgoing.is_complex && outgoing.bytes != incoming.bytes ? 2 : rule.base_factor;
}

bool has_16_bits_on_cpu(const GraphNode& node) {
  const GradientShape gradient = incoming_gradient(node, 0);
  return gradient.is_cpu && gradient.has_16_bits;
}

NodeRule rule_of(const GraphNode& node, Caution caution) {
  static const auto* const rules = [] {
    auto* table = new std::unordered_map<std::string_view, NodeRule>;
    for (const NodeRow& row : kNodeRows) {
      for (const std::string_view name : c10::split(row.names, ' ')) table->emplace(name, row.rule);
    }
    return table;
  }();
  const std::string kind = kind_of(node);
  if (caution != Caution::kNone && kind == "SlimMaxPool" && !incoming_gradient(node, 0).is_cpu) {
    return {kNew, 3, 1};  // PyTorch's kernel takes 64-bit indices, and a stand-in for the input
  }
  if (kind == "AsStrided" || kind == "Unfold") return {.bytes = window_index_bytes(node, kind == "Unfold")};
  // CUDA's kernel first multiplies the gradient by the result.
  if ((kind == "Softmax" || kind == "SafeSoftmax") && !incoming_gradient(node, 0).is_cpu) {
    return {.incoming = caution == Caution::kNone ? 0 : 1, .is_rough = true};
  }
  if (const auto found = rules->find(kind); found != rules->end()) {
    NodeRule rule = found->second;
    if (rule.is_rough && caution == Caution::kHigh && has_16_bits_on_cpu(node)) rule.outgoing = 2;  // in float32
    return rule;
  }
  if (caution == Caution::kNone) return {.is_rough = true};
  return caution == Caution::kHigh ? NodeRule{kNew, 3, 3, 2} : NodeRule{kNew, 1, 1};
}

int64_t convolution_backward_bytes(const GraphNode& node, int64_t incoming_bytes, int64_t new_bytes,
                                   int64_t forward_workspace_bytes, bool cautious) {
  const GradientShape result = incoming_gradient(node, 0);
  if (!result.is_cpu) return forward_workspace_bytes * (cautious ? 2 : 1);  // cuDNN reorders as much as in forward
  const GradientShape input = outgoing_gradient(node, 0);
  const GradientShape weight = outgoing_gradient(node, 1);
  // The input is reordered even if it gets no gradient, and then forward's workspace tells its size.
  const int64_t input_bytes = (input.bytes > 0 ? padding_bytes(input) : forward_workspace_bytes) + new_bytes;
  const int64_t scattered_bytes = cautious || scatters_gradient(result, input, weight) ? new_bytes : 0;
  const int64_t reordered_bytes = input_bytes + std::max(incoming_bytes + padding_bytes(result), scattered_bytes);
  // With narrow vectors the fallback reorders nothing.
  return has_narrow_vectors() ? std::max(reordered_bytes, fallback_bytes(result, weight))
                              : reordered_bytes + fallback_bytes(result, weight);
}

}  // namespace slimgrad::detail
