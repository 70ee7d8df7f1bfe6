// Max-pooling that remembers each maximum by its position in the window, where PyTorch keeps an 8-byte index.
// Nothing here is differentiable.
#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <utility>

namespace slimgrad::detail {

/// Each list has an entry for each of the two or three pooled dimensions.
struct PoolOptions {
  at::DimVector kernel;
  at::DimVector stride;
  at::DimVector padding;
  at::DimVector dilation;
  bool ceil_mode = false;
};

/// One pooled dimension.
struct PoolAxis {
  int64_t input = 1;
  int64_t output = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t padding = 0;
  int64_t dilation = 1;

  /// Where element `k` of window `o` lies in the input. It is out of range in the padding.
  [[nodiscard]] int64_t at(int64_t o, int64_t k) const { return o * stride - padding + k * dilation; }
  [[nodiscard]] int64_t span() const { return (kernel - 1) * dilation + 1; }
  /// The elements `[first(o), last(o))` of window `o` aren't padding.
  [[nodiscard]] int64_t first(int64_t o) const { return at(o, 0) >= 0 ? 0 : (dilation - 1 - at(o, 0)) / dilation; }
  [[nodiscard]] int64_t last(int64_t o) const {
    return at(o, kernel - 1) < input ? kernel : (input - at(o, 0) + dilation - 1) / dilation;
  }
};

/// Whether `volume` is unbatched and channels-last in either sense, for which PyTorch's 3-D pooling has special cases.
bool has_special_layout(const at::Tensor& volume);

/// A max-pool of one input's shape. A 2-D pool has a depth of 1.
struct Pool {
  /// Nothing if PyTorch would refuse the arguments, if the input is empty or `has_special_layout`, or if a window holds
  /// only padding.
  static std::optional<Pool> of(const at::Tensor& input, const PoolOptions& options);

  [[nodiscard]] int64_t window_size() const { return depth.kernel * height.kernel * width.kernel; }
  [[nodiscard]] at::DimVector output_sizes() const;

  PoolOptions options;
  at::DimVector input_sizes;
  at::MemoryFormat format;
  PoolAxis depth;
  PoolAxis height;
  PoolAxis width;
};

/// The maxima and their positions: bytes that count through the window, or where a byte can't tell, PyTorch's
/// indices in a narrower type.
std::pair<at::Tensor, at::Tensor> pool_maxima(const Pool& pool, const at::Tensor& input);

/// `pool_maxima` in ATen operators, for any device and a window of up to 255.
std::pair<at::Tensor, at::Tensor> pool_maxima_aten(const Pool& pool, const at::Tensor& input);

/// PyTorch's indices for `positions`.
at::Tensor pool_indices(const Pool& pool, const at::Tensor& positions);

/// The gradient of the input, for positions that are bytes on the CPU.
at::Tensor pool_gradient_cpu(const Pool& pool, const at::Tensor& grad, const at::Tensor& positions);

/// `pool_maxima` for a CPU input and a window of up to 256.
std::pair<at::Tensor, at::Tensor> pool_maxima_cpu(const Pool& pool, const at::Tensor& input);

}  // namespace slimgrad::detail
