// The innermost loops of the CPU kernels, on raw memory and one thread, for each instruction set.
#pragma once

#include <cstdint>
#include <span>

namespace slimgrad::detail::cpu {

/// In rising order: a machine that has one level has those before it.
enum class Simd { kPortable, kAvx2, kAvx512 };

/// The level that PyTorch's own kernels use, so ATEN_CPU_CAPABILITY lowers ours too.
Simd simd_level();

/// No level has more lanes than this.
inline constexpr int64_t kMostLanes = 16;

/// One element of a pooling window: where it lies in memory, and its number in the window.
struct Tap {
  int64_t offset;
  int position;
};

/// Element `i` is bit `i % 8` of byte `i / 8`, and the last byte's spare bits are zero. `y` may be `x`.
template <typename T>
struct Loops {
  /// bit = !(x <= 0)
  void (*pack_positive)(const T* x, uint8_t* bits, int64_t count);
  /// y = x < 0 ? 0 : x, and bit = !(y <= 0)
  void (*relu)(const T* x, T* y, uint8_t* bits, int64_t count);
  /// y = bit ? value : 0
  void (*unpack)(const uint8_t* bits, T value, T* y, int64_t count);
  /// y = bit ? x : 0
  void (*select)(const T* x, const uint8_t* bits, T* y, int64_t count);
  /// y = x * (bit ? factor : 0)
  void (*multiply)(const T* x, const uint8_t* bits, T factor, T* y, int64_t count);
  /// y[i] = the greatest x[tap.offset + i], and positions[i] = that tap's. The first of equals wins, and the last NaN.
  void (*window_max)(const T* x, std::span<const Tap> taps, T* y, uint8_t* positions, int64_t count);
};

/// For float, double, c10::BFloat16 and c10::Half. For uint8_t there is only `pack_positive`.
template <typename T>
Loops<T> loops(Simd level = simd_level());

}  // namespace slimgrad::detail::cpu
