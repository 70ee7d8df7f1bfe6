#include "tiles/convolution.h"

#include <ATen/native/ConvUtils.h>
#include <ATen/ops/convolution.h>
#include <ATen/ops/convolution_backward.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/zeros.h>
#include <ATen/ops/zeros_like.h>

#include "kernels/geometry.h"
#include "ops/operator.h"
#include "rules/node_rules.h"
#include "torch/deferred_tensor.h"
#include "torch/kernel_state.h"

namespace slimgrad::detail::tiles {
namespace {

constexpr size_t kConvolutionArguments = 9;
constexpr int64_t kFirstSpatialDim = 2;
constexpr int64_t kWorkspacesInBudget = 24;
constexpr int64_t kMostPieces = 32;
constexpr int64_t kLeastSlab = 4;  // thinner ones are mostly overlap

/// The arguments of `aten::convolution`, with one number for each spatial dimension.
struct Convolution {
  explicit Convolution(Arguments arguments)
      : input(Geometry::of(arguments[0].toTensor())),
        weight(Geometry::of(arguments[1].toTensor())),
        transposed(arguments[6].toBool()),
        groups(arguments[8].toInt()) {
    const auto spatial = [&](size_t position) {
      at::DimVector numbers = arguments[position].toDimVector();
      if (numbers.size() == 1 && input.sizes.size() > kFirstSpatialDim) numbers.resize(spatial_dims(), numbers[0]);
      return numbers;
    };
    stride = spatial(3);
    padding = spatial(4);
    dilation = spatial(5);
    output_padding = spatial(7);
  }

  [[nodiscard]] size_t spatial_dims() const { return input.sizes.size() - kFirstSpatialDim; }

  [[nodiscard]] bool is_valid() const {
    const auto fits = [&](const at::DimVector* numbers) { return numbers->size() == spatial_dims(); };
    return input.sizes.size() > kFirstSpatialDim && weight.sizes.size() == input.sizes.size() &&
           is_kernel_type(input.dtype()) && std::ranges::all_of(std::array{&stride, &padding, &dilation, &output_padding}, fits) &&
           std::ranges::min(stride) > 0 && std::ranges::min(padding) >= 0 && std::ranges::min(result_sizes(input.sizes)) > 0;
  }

  [[nodiscard]] std::vector<int64_t> result_sizes(at::IntArrayRef sizes) const {
    return transposed ? at::native::conv_input_size(sizes, weight.sizes, padding, output_padding, stride, dilation, groups)
                      : at::native::conv_output_size(sizes, weight.sizes, padding, stride, dilation);
  }

  [[nodiscard]] int64_t bytes(at::IntArrayRef sizes) const {
    return c10::multiply_integers(sizes) * static_cast<int64_t>(c10::elementSize(input.dtype()));
  }

  /// In backward, for an input of `sizes`. On the CPU, small inputs get a kernel that unfolds them.
  [[nodiscard]] int64_t workspace_bytes(at::IntArrayRef sizes) const {
    using enum at::native::ConvBackend;
    const auto stand_in = [&](at::IntArrayRef of) { return stand_in_without_memory(of, input.dtype(), input.options.device()); };
    const OwnOperatorsGuard own;
    const at::native::ConvBackend backend = at::native::select_conv_backend(
        stand_in(sizes), stand_in(weight.sizes), std::nullopt, c10::fromIntArrayRefSlow(stride),
        c10::fromIntArrayRefSlow(padding), c10::fromIntArrayRefSlow(dilation), transposed,
        c10::fromIntArrayRefSlow(output_padding), groups, std::nullopt);
    const std::vector<int64_t> result = result_sizes(sizes);
    const int64_t unfolded_bytes =
        backend == Slow2d || backend == Slow3d ? bytes(result) / result[1] * (weight.numel() / weight.sizes[0]) : 0;
    return unfolded_bytes + 2 * bytes(sizes) + bytes(result);
  }

  Geometry input;
  Geometry weight;
  at::DimVector stride, padding, dilation, output_padding;
  bool transposed;
  int64_t groups;
};

/// A piece has at most `samples` samples, and `length` positions of the result along `dim`.
struct Cuts {
  int64_t samples;
  int64_t dim;
  int64_t length;
};

struct Piece {
  Box input;
  Box result;
  /// The zeros before and after a slab. It is convolved without padding of the kernel's along that dimension.
  int64_t before = 0;
  int64_t after = 0;
};

bool has_slabs(const Convolution& conv, const Cuts& cuts) {
  return cuts.length < conv.result_sizes(conv.input.sizes)[cuts.dim];
}

/// What each piece runs.
Convolution for_pieces(Convolution conv, const Cuts& cuts) {
  if (has_slabs(conv, cuts)) conv.padding[cuts.dim - kFirstSpatialDim] = 0;
  return conv;
}

std::vector<Piece> pieces_of(const Convolution& conv, const Cuts& cuts) {
  const Box input = Box::whole(conv.input.sizes);
  const Box result = Box::whole(conv.result_sizes(conv.input.sizes));
  const int64_t spatial = cuts.dim - kFirstSpatialDim;
  const int64_t reach = conv.dilation[spatial] * (conv.weight.sizes[cuts.dim] - 1) + 1;
  std::vector<Piece> pieces;
  for (int64_t sample = 0; sample < input.size[0]; sample += cuts.samples) {
    const int64_t samples = std::min(cuts.samples, input.size[0] - sample);
    for (int64_t start = 0; start < result.size[cuts.dim]; start += cuts.length) {
      Piece& piece = pieces.emplace_back(Piece{input.narrow(0, sample, samples), result.narrow(0, sample, samples)});
      if (!has_slabs(conv, cuts)) continue;
      const int64_t length = std::min(cuts.length, result.size[cuts.dim] - start);
      const int64_t first = start * conv.stride[spatial] - conv.padding[spatial];
      const int64_t end = first + (length - 1) * conv.stride[spatial] + reach;
      piece.before = std::max<int64_t>(-first, 0);
      piece.after = std::max<int64_t>(end - input.size[cuts.dim], 0);
      piece.input = piece.input.narrow(cuts.dim, first + piece.before, end - piece.after - first - piece.before);
      piece.result = piece.result.narrow(cuts.dim, start, length);
    }
  }
  return pieces;
}

at::DimVector padded_sizes(const Piece& piece, const Cuts& cuts) {
  at::DimVector sizes = piece.input.size;
  sizes[cuts.dim] += piece.before + piece.after;
  return sizes;
}

at::Tensor padded_input(const at::Tensor& input, const Piece& piece, const Cuts& cuts) {
  if (piece.before + piece.after == 0) return piece.input.of(input);
  at::Tensor padded = at::empty(padded_sizes(piece, cuts), input.options(), input.suggest_memory_format()).zero_();
  padded.narrow(cuts.dim, piece.before, piece.input.size[cuts.dim]).copy_(piece.input.of(input));
  return padded;
}

// Kernels begin by copying a slab.
int64_t workspace_bytes(const Convolution& conv, const Cuts& cuts) {
  int64_t most_bytes = 0;
  for (const Piece& piece : pieces_of(conv, cuts)) {
    if (piece.input.begin[0] > 0) break;
    const at::DimVector sizes = padded_sizes(piece, cuts);
    const int64_t copy_bytes = conv.bytes(sizes) + conv.bytes(piece.result.size);
    most_bytes = std::max(most_bytes, for_pieces(conv, cuts).workspace_bytes(sizes) + copy_bytes);
  }
  return most_bytes;
}

// Samples come first, since they don't overlap. Where slabs are needed too, the dimension decides on the kernel.
Cuts choose_cuts(const Convolution& conv, int64_t piece_count) {
  const std::vector<int64_t> result = conv.result_sizes(conv.input.sizes);
  Cuts best{std::max<int64_t>(result[0] / piece_count, 1), kFirstSpatialDim, result[kFirstSpatialDim]};
  const int64_t slabs = piece_count / result[0];
  for (int64_t dim = kFirstSpatialDim; dim < std::ssize(result) && slabs > 1 && !conv.transposed; ++dim) {
    if (conv.padding[dim - kFirstSpatialDim] >= conv.weight.sizes[dim]) continue;  // a slab could be all padding
    const int64_t count = std::clamp<int64_t>(result[dim] / kLeastSlab, 1, slabs);
    const Cuts cuts{1, dim, (result[dim] + count - 1) / count};
    if (workspace_bytes(conv, cuts) < workspace_bytes(conv, best)) best = cuts;
  }
  return best;
}

class ConvolutionBackward final : public BackwardNode, public SelfDescribedNode {
 public:
  ConvolutionBackward(Convolution conv, const Cuts& cuts) : conv_(std::move(conv)), cuts_(cuts) {}

  [[nodiscard]] std::string name() const override { return "SlimTiledConvolutionBackward"; }
  [[nodiscard]] Memory memory() const override {
    return {NodeRule::Result::kNew, num_outputs(), workspace_bytes(conv_, cuts_) + 2 * conv_.bytes(conv_.weight.sizes)};
  }

 private:
  variable_list backward(const variable_list& grads) override {
    const std::array mask{task_should_compute_output(0), task_should_compute_output(1), task_should_compute_output(2)};
    const at::Tensor input = saved(0);
    const at::Tensor weight = saved(1);
    const auto differentiate = [&](const Convolution& conv, const at::Tensor& grad, const at::Tensor& part) {
      const auto [to_input, to_weight, to_bias] =
          at::convolution_backward(grad, part, weight, at::IntArrayRef(grad.sizes()[1]), conv.stride, conv.padding,
                                   conv.dilation, conv.transposed, conv.output_padding, conv.groups, mask);
      return variable_list{to_input, to_weight, to_bias};
    };
    // Only a weight's gradient reads the input.
    const auto stand_in = [&](at::IntArrayRef sizes) { return at::empty(sizes, conv_.input.options); };
    if (!allows_fast_backward(grads[0])) {
      return differentiate(conv_, grads[0], input.defined() ? input : stand_in(conv_.input.sizes));
    }

    const Convolution each = for_pieces(conv_, cuts_);
    variable_list sums(mask.size());
    if (mask[0]) sums[0] = at::empty(conv_.input.sizes, conv_.input.options, grads[0].suggest_memory_format()).zero_();
    for (const Piece& piece : pieces_of(conv_, cuts_)) {
      const variable_list parts =
          differentiate(each, piece.result.of(grads[0]),
                        input.defined() ? padded_input(input, piece, cuts_) : stand_in(padded_sizes(piece, cuts_)));
      if (mask[0]) piece.input.of(sums[0]).add_(parts[0].narrow(cuts_.dim, piece.before, piece.input.size[cuts_.dim]));
      for (size_t i = 1; i < mask.size(); ++i) {
        if (mask[i]) sums[i] = sums[i].defined() ? sums[i].add_(parts[i]) : parts[i].to(sum_type(parts[i].scalar_type()));
      }
    }
    return sums;  // autograd casts them
  }

  const Convolution conv_;
  const Cuts cuts_;
};

void convolution_in_tiles(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const Arguments arguments = torch::jit::last(*stack, op.schema().arguments().size());
  const Convolution conv(arguments);
  const Cuts cuts{arguments[kConvolutionArguments].toInt(), arguments[kConvolutionArguments + 1].toInt(),
                  arguments[kConvolutionArguments + 2].toInt()};
  const at::Tensor& input = arguments[0].toTensor();
  const at::Tensor& weight = arguments[1].toTensor();
  const at::Tensor bias = tensor_or_undefined(arguments[2]);
  const auto node = make_backward<ConvolutionBackward>({input, weight, bias}, conv, cuts);
  if (node) {
    node->save(weight.requires_grad() ? input : at::Tensor());
    node->save(weight);
  }
  at::Tensor result;
  {
    const KernelGuard guard;
    const Convolution each = for_pieces(conv, cuts);
    for (const Piece& piece : pieces_of(conv, cuts)) {
      const at::Tensor part = at::convolution(padded_input(input, piece, cuts), weight, bias, conv.stride, each.padding, conv.dilation,
                                              conv.transposed, conv.output_padding, conv.groups);
      if (!result.defined()) result = at::empty(conv.result_sizes(input.sizes()), part.options(), part.suggest_memory_format());
      piece.result.of(result).copy_(part);
    }
  }
  set_backward(result, node);
  replace_arguments(*stack, arguments.size(), std::move(result));
}

}  // namespace

TORCH_LIBRARY_FRAGMENT(slimgrad, library) {
  library.def(
      "convolution_in_tiles(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, "
      "bool transposed, int[] output_padding, int groups, int samples, int dim, int length) -> Tensor");
  for (const auto key : {c10::DispatchKey::CompositeExplicitAutograd, c10::DispatchKey::Autograd}) {
    library.impl("convolution_in_tiles", torch::dispatch(key, torch::CppFunction::makeFromBoxedFunction<&convolution_in_tiles>()));
  }
}

int64_t convolution_bytes(Arguments arguments) {
  if (!is_plain(arguments[0].toTensor()) || !is_plain(arguments[1].toTensor())) return 0;
  const Convolution conv(arguments);
  return conv.is_valid() ? conv.bytes(conv.input.sizes) + conv.bytes(conv.result_sizes(conv.input.sizes)) : 0;
}

bool try_convolution_in_tiles(torch::jit::Stack& stack, const Room& room) {
  static const auto op = operator_named("slimgrad::convolution_in_tiles");
  const Arguments arguments = torch::jit::last(stack, kConvolutionArguments);
  const Convolution conv(arguments);
  const int64_t whole_bytes = conv.workspace_bytes(conv.input.sizes);
  if (room.suffices_for(whole_bytes + convolution_bytes(arguments) + conv.bytes(conv.input.sizes))) return false;
  const int64_t allowed_bytes = std::max<int64_t>(room.budget_bytes / kWorkspacesInBudget, 1);
  const Cuts cuts = choose_cuts(conv, std::min((whole_bytes + allowed_bytes - 1) / allowed_bytes, kMostPieces));
  if (workspace_bytes(conv, cuts) >= whole_bytes) return false;
  torch::jit::push(stack, cuts.samples, cuts.dim, cuts.length);
  op.callBoxed(stack);
  *room.tiled_bytes += whole_bytes;
  return true;
}

}  // namespace slimgrad::detail::tiles
