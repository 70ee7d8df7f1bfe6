#include "kernels/pooling.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/full.h>
#include <ATen/ops/max_pool2d_with_indices.h>
#include <ATen/ops/max_pool3d_with_indices.h>

#include <algorithm>
#include <limits>

namespace slimgrad::detail {
namespace {

// Note [An index outside the window]
// Where a window holds only minus infinity, some of PyTorch's kernels leave an index that lies outside it, and the
// gradient follows that index. The CPU's 3-D channels-last kernel forgets the depth, so there we keep its indices. An
// accelerator's may leave 0, for which the position after the window's last stands.

constexpr int64_t kBytePositions = 256;

std::optional<PoolAxis> make_pool_axis(int64_t input, const PoolOptions& options, size_t d) {
  PoolAxis axis{input, 0, options.kernel[d], options.stride[d], options.padding[d], options.dilation[d]};
  if (std::min({axis.kernel, axis.stride, axis.dilation}) < 1) return std::nullopt;
  if (std::max({axis.kernel, axis.stride, axis.dilation}) > std::numeric_limits<int>::max()) return std::nullopt;
  if (axis.padding < 0 || axis.padding > axis.kernel / 2) return std::nullopt;

  const int64_t slack = input + 2 * axis.padding - axis.span() + (options.ceil_mode ? axis.stride - 1 : 0);
  if (slack < 0) return std::nullopt;
  axis.output = slack / axis.stride + 1;
  if (options.ceil_mode && axis.at(axis.output - 1, 0) >= input) --axis.output;

  // Only a window that starts in the padding can step over the whole input.
  for (int64_t o = 0; o < axis.output && axis.at(o, 0) < 0; ++o) {
    if (axis.first(o) >= axis.last(o)) return std::nullopt;
  }
  return axis;
}

// The flat index in a plane of the input of each point in a grid, given the points' coordinates along an axis.
template <typename Coordinates>
at::Tensor flat_grid(const Pool& pool, const Coordinates& along) {
  const at::Tensor rows = along(pool.depth).view({-1, 1, 1}) * pool.height.input + along(pool.height).view({-1, 1});
  const at::Tensor grid = rows * pool.width.input + along(pool.width);
  return pool.options.kernel.size() == 2 ? grid.squeeze(0) : grid;
}

at::Tensor window_origins(const Pool& pool, at::Device device) {
  return flat_grid(pool, [&](const PoolAxis& axis) {
    return at::arange(axis.at(0, 0), axis.at(axis.output, 0), axis.stride, at::device(device).dtype(at::kLong));
  });
}

at::Tensor window_offsets(const Pool& pool, at::Device device) {
  const auto along = [&](const PoolAxis& axis) {
    return at::arange(0, axis.span(), axis.dilation, at::device(device).dtype(at::kLong));
  };
  return flat_grid(pool, along).flatten();
}

std::pair<at::Tensor, at::Tensor> pool_with_indices(const Pool& pool, const at::Tensor& input) {
  const auto& [kernel, stride, padding, dilation, ceil_mode] = pool.options;
  const auto max_pool = kernel.size() == 2 ? at::max_pool2d_with_indices : at::max_pool3d_with_indices;
  const auto [output, indices] = max_pool(input, kernel, stride, padding, dilation, ceil_mode);
  return {output, indices};
}

std::pair<at::Tensor, at::Tensor> pool_with_narrow_indices(const Pool& pool, const at::Tensor& input) {
  const auto [output, indices] = pool_with_indices(pool, input);
  const bool fits = pool.depth.input * pool.height.input * pool.width.input <= std::numeric_limits<int32_t>::max();
  return {output, fits ? indices.to(at::kInt) : indices};
}

}  // namespace

bool has_special_layout(const at::Tensor& volume) {
  if (volume.dim() != 4) return false;
  if (volume.suggest_memory_format() != at::MemoryFormat::Contiguous) return true;
  return !volume.is_contiguous() && volume.detach().unsqueeze(0).is_contiguous(at::MemoryFormat::ChannelsLast3d);
}

std::optional<Pool> Pool::of(const at::Tensor& input, const PoolOptions& options) {
  const size_t dims = options.kernel.size();
  const size_t rank = input.dim();
  if ((dims != 2 && dims != 3) || (rank != dims + 1 && rank != dims + 2) || input.numel() == 0) return std::nullopt;
  if (options.stride.size() != dims || options.padding.size() != dims || options.dilation.size() != dims) {
    return std::nullopt;
  }
  Pool pool{options, at::DimVector(input.sizes()), input.suggest_memory_format()};
  if (dims == 3 && has_special_layout(input)) return std::nullopt;

  PoolAxis* const axes[] = {&pool.depth, &pool.height, &pool.width};
  for (size_t d = 0; d < dims; ++d) {
    const auto axis = make_pool_axis(pool.input_sizes[rank - dims + d], options, d);
    if (!axis) return std::nullopt;
    *axes[3 - dims + d] = *axis;
  }
  return pool;
}

at::DimVector Pool::output_sizes() const {
  at::DimVector sizes = input_sizes;
  sizes.end()[-1] = width.output;
  sizes.end()[-2] = height.output;
  if (options.kernel.size() == 3) sizes.end()[-3] = depth.output;
  return sizes;
}

std::pair<at::Tensor, at::Tensor> pool_maxima(const Pool& pool, const at::Tensor& input) {
  if (!input.is_cpu()) {
    return pool.window_size() < kBytePositions ? pool_maxima_aten(pool, input) : pool_with_narrow_indices(pool, input);
  }
  if (pool.window_size() > kBytePositions) return pool_with_narrow_indices(pool, input);
  auto result = pool_maxima_cpu(pool, input);
  // See Note [An index outside the window].
  const bool may_stray = pool.format == at::MemoryFormat::ChannelsLast3d && result.first.isneginf().any().item<bool>();
  return may_stray ? pool_with_narrow_indices(pool, input) : result;
}

std::pair<at::Tensor, at::Tensor> pool_maxima_aten(const Pool& pool, const at::Tensor& input) {
  const auto [output, indices] = pool_with_indices(pool, input);
  const int64_t outside = pool.window_size();  // see Note [An index outside the window]
  const int64_t extent =
      ((pool.depth.span() - 1) * pool.height.input + pool.height.span() - 1) * pool.width.input + pool.width.span();
  const auto bytes = input.options().dtype(at::kByte);
  const at::Tensor position_at = at::full({extent + 1}, outside, bytes);
  position_at.scatter_reduce_(0, window_offsets(pool, input.device()), at::arange(outside, bytes), "amin");
  const at::Tensor offsets = indices.sub_(window_origins(pool, input.device())).clamp_(-1, extent);
  return {output, position_at.take(offsets).contiguous(pool.format)};
}

at::Tensor pool_indices(const Pool& pool, const at::Tensor& positions) {
  at::Tensor indices = at::empty_like(positions, at::kLong, pool.format).copy_(positions);
  if (positions.scalar_type() != at::kByte) return indices;
  indices.copy_(window_offsets(pool, positions.device()).take(indices.clamp_max_(pool.window_size() - 1)));
  indices.add_(window_origins(pool, positions.device()));
  // See Note [An index outside the window].
  return pool.window_size() < kBytePositions ? indices.masked_fill_(positions == pool.window_size(), 0) : indices;
}

}  // namespace slimgrad::detail
