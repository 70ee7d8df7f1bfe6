#include "kernels/pooling.h"

#include <ATen/ops/empty.h>

#include <algorithm>
#include <array>
#include <limits>
#include <vector>

#include "kernels/cpu/loops.h"
#include "kernels/geometry.h"
#include "torch/parallel.h"

namespace slimgrad::detail {
namespace {

// The input as images of pixels of adjacent channels. Unless it is channels-last, each channel is an image of its own.
struct PoolImages {
  explicit PoolImages(const Pool& pool)
      : channels(pool.format == at::MemoryFormat::Contiguous ? 1 : pool.input_sizes[1]),
        input_size(pool.depth.input * pool.height.input * pool.width.input * channels),
        count(c10::multiply_integers(pool.input_sizes) / input_size),
        output_rows(pool.depth.output * pool.height.output),
        output_row_size(pool.width.output * channels) {}

  int64_t channels;
  int64_t input_size;
  int64_t count;
  int64_t output_rows;
  int64_t output_row_size;
};

int64_t pool_grain(int64_t elements_per_item) {
  constexpr int64_t kElementsPerThread = 16384;
  return std::max<int64_t>(1, kElementsPerThread / elements_per_item);
}

// A row of the input that the windows of a row of the output cross.
struct WindowRow {
  int64_t row;       ///< Counted through the image.
  int64_t slot;      ///< Differs between the rows of one window.
  int64_t position;  ///< Of its first element, in the window.
};

void find_window_rows(const Pool& pool, int64_t output_row, std::vector<WindowRow>& rows) {
  const int64_t od = output_row / pool.height.output;
  const int64_t oh = output_row % pool.height.output;
  rows.clear();
  for (int64_t kd = pool.depth.first(od); kd < pool.depth.last(od); ++kd) {
    for (int64_t kh = pool.height.first(oh); kh < pool.height.last(oh); ++kh) {
      const int64_t h = pool.height.at(oh, kh);
      rows.push_back({pool.depth.at(od, kd) * pool.height.input + h, kd * pool.height.span() + h % pool.height.span(),
                      (kd * pool.height.kernel + kh) * pool.width.kernel});
    }
  }
}

// Pools a row with a lane for each channel.
template <typename T>
class ChannelsLastPooler {
 public:
  explicit ChannelsLastPooler(const Pool& pool) : width_(pool.width), channels_(pool.input_sizes[1]) {}

  void pool_row(const T* image, std::span<const WindowRow> rows, T* output, uint8_t* positions) {
    std::pair<int64_t, int64_t> columns{0, 0};
    for (int64_t o = 0; o < width_.output; ++o) {
      // The taps change only near the borders.
      if (const std::pair inside{width_.first(o), width_.last(o)}; inside != columns) {
        columns = inside;
        find_taps(rows, columns.first, columns.second);
      }
      const T* window = image + width_.at(o, columns.first) * channels_;
      loops_.window_max(window, taps_, output + o * channels_, positions + o * channels_, channels_);
    }
  }

 private:
  void find_taps(std::span<const WindowRow> rows, int64_t first, int64_t last) {
    taps_.clear();
    for (const WindowRow& row : rows) {
      for (int64_t k = first; k < last; ++k) {
        const int64_t pixel = row.row * width_.input + (k - first) * width_.dilation;
        taps_.push_back({pixel * channels_, static_cast<int>(row.position + k)});
      }
    }
  }

  const cpu::Loops<T> loops_ = cpu::loops<T>();
  const PoolAxis width_;
  const int64_t channels_;
  std::vector<cpu::Tap> taps_;
};

// Pools a row with a lane for each output. For that, each input row is staged: padded with minus infinity, and dealt
// into `stride` phases, so that the same element of consecutive windows lies side by side. Staged rows stay in their
// slots for the next row of the output.
template <typename T>
class PlanarPooler {
 public:
  explicit PlanarPooler(const Pool& pool)
      : width_(pool.width),
        lanes_(std::max(width_.output, cpu::kMostLanes)),
        phase_size_(lanes_ + (width_.span() - 1) / width_.stride),
        slot_size_(std::min(width_.stride, width_.span()) * phase_size_),
        staged_from_(pool.depth.kernel * pool.height.span()),
        staged_(staged_from_.size() * slot_size_, -std::numeric_limits<T>::infinity()) {
    for (int64_t x = 0; x < width_.span(); x += width_.dilation) {
      column_offsets_.push_back(x % width_.stride * phase_size_ + x / width_.stride);
    }
    for (int64_t phase = 0; phase * phase_size_ < slot_size_; ++phase) {
      const auto count_before = [&](int64_t x) { return (x + width_.stride - 1 - phase) / width_.stride; };
      const int64_t begin = count_before(width_.padding);
      const int64_t end = std::min(count_before(width_.padding + width_.input), phase_size_);
      if (begin < end) phases_.push_back({width_.at(begin, 0) + phase, phase * phase_size_ + begin, end - begin});
    }
  }

  void pool_row(const T* image, std::span<const WindowRow> rows, T* output, uint8_t* positions) {
    taps_.resize(rows.size() * width_.kernel);
    cpu::Tap* tap = taps_.data();
    for (const WindowRow& row : rows) {
      stage(image + row.row * width_.input, row.slot);
      for (int64_t k = 0; k < width_.kernel; ++k) {
        *tap++ = {row.slot * slot_size_ + column_offsets_[k], static_cast<int>(row.position + k)};
      }
    }
    if (width_.output == lanes_) {
      loops_.window_max(staged_.data(), taps_, output, positions, lanes_);
    } else {
      std::array<T, cpu::kMostLanes> wide_output;
      std::array<uint8_t, cpu::kMostLanes> wide_positions;
      loops_.window_max(staged_.data(), taps_, wide_output.data(), wide_positions.data(), lanes_);
      std::copy_n(wide_output.begin(), width_.output, output);
      std::copy_n(wide_positions.begin(), width_.output, positions);
    }
    // In a window of minus infinities the first tap wins, which mustn't be padding.
    for (int64_t o = 0; o < width_.output && width_.at(o, 0) < 0; ++o) {
      positions[o] = std::max(positions[o], static_cast<uint8_t>(rows[0].position + width_.first(o)));
    }
  }

 private:
  struct Phase {
    int64_t from;
    int64_t to;
    int64_t count;
  };

  void stage(const T* row, int64_t slot) {
    if (std::exchange(staged_from_[slot], row) == row) return;
    const int64_t stride = width_.stride;
    for (const auto [from, to, count] : phases_) {
      T* staged = staged_.data() + slot * slot_size_ + to;
      if (stride == 1) {
        std::copy_n(row + from, count, staged);
      } else {
#pragma GCC unroll 4
        for (int64_t i = 0; i < count; ++i) staged[i] = row[from + i * stride];
      }
    }
  }

  const cpu::Loops<T> loops_ = cpu::loops<T>();
  const PoolAxis width_;
  const int64_t lanes_;
  const int64_t phase_size_;
  const int64_t slot_size_;
  std::vector<const T*> staged_from_;
  std::vector<T> staged_;
  std::vector<int64_t> column_offsets_;
  std::vector<Phase> phases_;
  std::vector<cpu::Tap> taps_;
};

template <template <typename> class Pooler, typename T>
void pool_images(const Pool& pool, const T* input, T* output, uint8_t* positions) {
  const PoolImages images(pool);
  const int64_t grain = pool_grain(images.output_row_size * pool.window_size());
  parallel_for(images.count * images.output_rows, grain, [&](int64_t begin, int64_t end) {
    Pooler<T> pooler(pool);
    std::vector<WindowRow> rows;
    for (int64_t i = begin; i < end; ++i) {
      find_window_rows(pool, i % images.output_rows, rows);
      pooler.pool_row(input + i / images.output_rows * images.input_size, rows, output + i * images.output_row_size,
                      positions + i * images.output_row_size);
    }
  });
}

// Overlapping windows add up in the order of the outputs and in `T`, as in PyTorch, so a thread takes whole images.
template <typename T>
void scatter_pool_gradient(const Pool& pool, const T* grad, const uint8_t* positions, T* result) {
  const PoolImages images(pool);
  const auto index_of = [&](int64_t d, int64_t h, int64_t w) {
    return ((d * pool.height.input + h) * pool.width.input + w) * images.channels;
  };
  std::array<int64_t, 256> offsets{};
  for (int64_t k = 0; k < pool.window_size(); ++k) {
    const int64_t row = k / pool.width.kernel;
    offsets[k] = index_of(row / pool.height.kernel * pool.depth.dilation,
                          row % pool.height.kernel * pool.height.dilation, k % pool.width.kernel * pool.width.dilation);
  }
  parallel_for(images.count, pool_grain(images.input_size), [&](int64_t begin, int64_t end) {
    const int64_t channels = images.channels;
    const int64_t step = pool.width.stride * channels;
    for (int64_t n = begin; n < end; ++n) {
      T* image = result + n * images.input_size;
      std::fill_n(image, images.input_size, T(0));
      int64_t i = n * images.output_rows * images.output_row_size;
      for (int64_t row = 0; row < images.output_rows; ++row) {
        int64_t origin = index_of(pool.depth.at(row / pool.height.output, 0),
                                  pool.height.at(row % pool.height.output, 0), pool.width.at(0, 0));
        const int64_t row_end = i + images.output_row_size;
        if (channels == 1) {
          for (; i < row_end; ++i, origin += step) image[origin + offsets[positions[i]]] += grad[i];
        }
        for (; i < row_end; origin += step) {
          for (int64_t c = 0; c < channels; ++c, ++i) image[origin + offsets[positions[i]] + c] += grad[i];
        }
      }
    }
  });
}

}  // namespace

std::pair<at::Tensor, at::Tensor> pool_maxima_cpu(const Pool& pool, const at::Tensor& input) {
  const at::Tensor dense = input.contiguous(pool.format);
  const at::Tensor output = at::empty(pool.output_sizes(), input.options(), pool.format);
  const at::Tensor positions = at::empty(output.sizes(), input.options().dtype(at::kByte), pool.format);
  SLIMGRAD_DISPATCH(input.scalar_type(), [&] {
    const auto run = PoolImages(pool).channels == 1 ? pool_images<PlanarPooler, scalar_t>
                                                    : pool_images<ChannelsLastPooler, scalar_t>;
    run(pool, dense.const_data_ptr<scalar_t>(), output.mutable_data_ptr<scalar_t>(),
        positions.mutable_data_ptr<uint8_t>());
  });
  return {output, positions};
}

at::Tensor pool_gradient_cpu(const Pool& pool, const at::Tensor& grad, const at::Tensor& positions) {
  TORCH_CHECK(positions.sizes().equals(grad.sizes()), "slimgrad: max-pooling saved positions of size ", grad.sizes(),
              ", but got ", positions.sizes(), ". A saved-tensor hook must give back what it was given.");
  const at::Tensor dense_grad = grad.contiguous(pool.format);
  const at::Tensor dense_positions = positions.contiguous(pool.format);
  at::Tensor result = at::empty(pool.input_sizes, grad.options(), pool.format);
  SLIMGRAD_DISPATCH(grad.scalar_type(), [&] {
    scatter_pool_gradient(pool, dense_grad.const_data_ptr<scalar_t>(), dense_positions.const_data_ptr<uint8_t>(),
                          result.mutable_data_ptr<scalar_t>());
  });
  return result;
}

}  // namespace slimgrad::detail
