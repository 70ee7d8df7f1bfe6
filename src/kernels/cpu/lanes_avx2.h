// See Note [Lanes].
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <immintrin.h>

#include <cstdint>

#define SLIMGRAD_AVX2 __attribute__((target("avx2,f16c")))

namespace slimgrad::detail::cpu::avx2 {

/// Eight 32-bit integers as 16-bit ones.
SLIMGRAD_AVX2 inline __m128i narrow(__m256i v) {
  return _mm_packus_epi32(_mm256_castsi256_si128(v), _mm256_extracti128_si256(v, 1));
}

/// In the sign bit of each of sixteen.
SLIMGRAD_AVX2 inline __m256i halves_above(__m256i v, int16_t zero, int16_t minus_infinity) {
  const __m256i negative_nan = _mm256_and_si256(v, _mm256_cmpgt_epi16(v, _mm256_set1_epi16(minus_infinity)));
  return _mm256_or_si256(_mm256_cmpgt_epi16(v, _mm256_set1_epi16(zero)), negative_nan);
}

/// See `pack_halves`.
SLIMGRAD_AVX2 inline uint32_t halves_above(const void* x, int16_t zero, int16_t minus_infinity) {
  const auto* const registers = static_cast<const __m256i*>(x);
  const __m256i bytes = _mm256_packs_epi16(halves_above(_mm256_loadu_si256(registers), zero, minus_infinity),
                                           halves_above(_mm256_loadu_si256(registers + 1), zero, minus_infinity));
  return _mm256_movemask_epi8(_mm256_permute4x64_epi64(bytes, _MM_SHUFFLE(3, 1, 2, 0)));
}

/// The types that are computed as floats.
template <typename T>
struct Lanes {
  using Vector = __m256;
  static constexpr int kWidth = 8;

  SLIMGRAD_AVX2 static Vector load(const float* x) { return _mm256_loadu_ps(x); }
  SLIMGRAD_AVX2 static Vector load(const c10::Half* x) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(x)));
  }
  SLIMGRAD_AVX2 static Vector load(const c10::BFloat16* x) {
    const __m256i words = _mm256_cvtepu16_epi32(_mm_loadu_si128(reinterpret_cast<const __m128i*>(x)));
    return _mm256_castsi256_ps(_mm256_slli_epi32(words, 16));
  }
  SLIMGRAD_AVX2 static Vector load(const uint8_t* x) {
    return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_loadu_si64(x)));
  }

  SLIMGRAD_AVX2 static void store(float* y, Vector v) { _mm256_storeu_ps(y, v); }
  SLIMGRAD_AVX2 static void store(c10::Half* y, Vector v) {
    _mm_storeu_si128(reinterpret_cast<__m128i*>(y), _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
  }
  SLIMGRAD_AVX2 static void store(c10::BFloat16* y, Vector v) {
    const __m256i word = _mm256_castps_si256(v);
    const __m256i odd = _mm256_and_si256(_mm256_srli_epi32(word, 16), _mm256_set1_epi32(1));
    const __m256i to_nearest_even = _mm256_add_epi32(odd, _mm256_set1_epi32(0x7fff));
    const __m256i unless_nan = _mm256_and_si256(to_nearest_even, _mm256_castps_si256(_mm256_cmp_ps(v, v, _CMP_ORD_Q)));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(y), narrow(_mm256_srli_epi32(_mm256_add_epi32(word, unless_nan), 16)));
  }
  SLIMGRAD_AVX2 static void store_bytes(uint8_t* y, Vector v) {
    const __m128i words = narrow(_mm256_cvttps_epi32(v));
    _mm_storeu_si64(y, _mm_packus_epi16(words, words));
  }

  SLIMGRAD_AVX2 static Vector broadcast(float value) { return _mm256_set1_ps(value); }
  SLIMGRAD_AVX2 static Vector relu(Vector v) { return _mm256_max_ps(broadcast(0), v); }
  SLIMGRAD_AVX2 static uint32_t positive(Vector v) {
    return _mm256_movemask_ps(_mm256_cmp_ps(v, broadcast(0), _CMP_NLE_UQ));
  }
  SLIMGRAD_AVX2 static Vector select(uint32_t mask, Vector v) {
    const __m256i own_bit = _mm256_setr_epi32(1, 2, 4, 8, 16, 32, 64, 128);
    const __m256i bit = _mm256_and_si256(_mm256_set1_epi32(static_cast<int>(mask)), own_bit);
    return _mm256_and_ps(v, _mm256_castsi256_ps(_mm256_cmpeq_epi32(bit, own_bit)));
  }
  SLIMGRAD_AVX2 static void challenge(Vector& best, Vector& where, Vector v, Vector position) {
    const Vector wins = _mm256_or_ps(_mm256_cmp_ps(v, best, _CMP_GT_OQ), _mm256_cmp_ps(v, v, _CMP_UNORD_Q));
    best = _mm256_blendv_ps(best, v, wins);
    where = _mm256_blendv_ps(where, position, wins);
  }
};

template <>
struct Lanes<double> {
  using Vector = __m256d;
  static constexpr int kWidth = 4;

  SLIMGRAD_AVX2 static Vector load(const double* x) { return _mm256_loadu_pd(x); }
  SLIMGRAD_AVX2 static void store(double* y, Vector v) { _mm256_storeu_pd(y, v); }
  SLIMGRAD_AVX2 static void store_bytes(uint8_t* y, Vector v) {
    _mm_storeu_si32(y, _mm_shuffle_epi8(_mm256_cvttpd_epi32(v), _mm_set1_epi32(0x0c080400)));
  }

  SLIMGRAD_AVX2 static Vector broadcast(double value) { return _mm256_set1_pd(value); }
  SLIMGRAD_AVX2 static Vector relu(Vector v) { return _mm256_max_pd(broadcast(0), v); }
  SLIMGRAD_AVX2 static uint32_t positive(Vector v) {
    return _mm256_movemask_pd(_mm256_cmp_pd(v, broadcast(0), _CMP_NLE_UQ));
  }
  SLIMGRAD_AVX2 static Vector select(uint32_t mask, Vector v) {
    const __m256i own_bit = _mm256_setr_epi64x(1, 2, 4, 8);
    const __m256i bit = _mm256_and_si256(_mm256_set1_epi64x(mask), own_bit);
    return _mm256_and_pd(v, _mm256_castsi256_pd(_mm256_cmpeq_epi64(bit, own_bit)));
  }
  SLIMGRAD_AVX2 static void challenge(Vector& best, Vector& where, Vector v, Vector position) {
    const Vector wins = _mm256_or_pd(_mm256_cmp_pd(v, best, _CMP_GT_OQ), _mm256_cmp_pd(v, v, _CMP_UNORD_Q));
    best = _mm256_blendv_pd(best, v, wins);
    where = _mm256_blendv_pd(where, position, wins);
  }
};

}  // namespace slimgrad::detail::cpu::avx2
