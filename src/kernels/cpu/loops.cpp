#include "kernels/cpu/loops.h"

#include <ATen/Version.h>

#include <algorithm>
#include <bit>
#include <cstring>
#include <limits>
#include <type_traits>

#include "kernels/cpu/lanes_portable.h"

#ifdef __x86_64__
// GCC 12 warns about the deliberately undefined registers inside its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include "kernels/cpu/lanes_avx2.h"
#include "kernels/cpu/lanes_avx512.h"
#pragma GCC diagnostic pop
#endif

namespace slimgrad::detail::cpu {

// Bits are read and written a word at a time.
using Word = uint32_t;
constexpr int kWordBits = 32;
static_assert(std::endian::native == std::endian::little);

constexpr unsigned bit_in_byte(int64_t i) {
  return static_cast<unsigned>(i % 8);
}

namespace portable {
#define SLIMGRAD_TARGET
#include "kernels/cpu/loops_body.h"
#undef SLIMGRAD_TARGET
}  // namespace portable

#ifdef __x86_64__
namespace avx2 {
#define SLIMGRAD_TARGET SLIMGRAD_AVX2
#include "kernels/cpu/loops_body.h"
#undef SLIMGRAD_TARGET
}  // namespace avx2

namespace avx512 {
#define SLIMGRAD_TARGET SLIMGRAD_AVX512
#include "kernels/cpu/loops_body.h"
#undef SLIMGRAD_TARGET
}  // namespace avx512
#endif

Simd simd_level() {
  static const Simd level = [] {
    const auto name = at::get_cpu_capability();
    return name == "AVX512" ? Simd::kAvx512 : name == "AVX2" ? Simd::kAvx2 : Simd::kPortable;
  }();
  return level;
}

template <typename T>
Loops<T> loops([[maybe_unused]] Simd level) {
#ifdef __x86_64__
  if (level == Simd::kAvx512) return avx512::make_loops<T>();
  if (level == Simd::kAvx2) return avx2::make_loops<T>();
#endif
  return portable::make_loops<T>();
}

template Loops<float> loops(Simd);
template Loops<double> loops(Simd);
template Loops<c10::BFloat16> loops(Simd);
template Loops<c10::Half> loops(Simd);
template Loops<uint8_t> loops(Simd);

}  // namespace slimgrad::detail::cpu
