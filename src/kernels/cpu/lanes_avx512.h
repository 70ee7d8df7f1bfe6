// See Note [Lanes].
#pragma once

#include <c10/util/BFloat16.h>
#include <c10/util/Half.h>
#include <immintrin.h>

#include <cstdint>

#define SLIMGRAD_AVX512 __attribute__((target("avx512f,avx512bw,avx512dq,avx512vl")))

namespace slimgrad::detail::cpu::avx512 {

/// See `pack_halves`.
SLIMGRAD_AVX512 inline uint32_t halves_above(const void* x, int16_t zero, int16_t minus_infinity) {
  const __m512i v = _mm512_loadu_si512(x);
  return _kor_mask32(_mm512_cmpgt_epi16_mask(v, _mm512_set1_epi16(zero)),
                     _mm512_cmpgt_epu16_mask(v, _mm512_set1_epi16(minus_infinity)));
}

/// The types that are computed as floats.
template <typename T>
struct Lanes {
  using Vector = __m512;
  static constexpr int kWidth = 16;

  SLIMGRAD_AVX512 static Vector load(const float* x) { return _mm512_loadu_ps(x); }
  SLIMGRAD_AVX512 static Vector load(const c10::Half* x) { return _mm512_cvtph_ps(_mm256_loadu_epi16(x)); }
  SLIMGRAD_AVX512 static Vector load(const c10::BFloat16* x) {
    return _mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(_mm256_loadu_epi16(x)), 16));
  }
  SLIMGRAD_AVX512 static Vector load(const uint8_t* x) {
    return _mm512_cvtepi32_ps(_mm512_cvtepu8_epi32(_mm_loadu_epi8(x)));
  }

  SLIMGRAD_AVX512 static void store(float* y, Vector v) { _mm512_storeu_ps(y, v); }
  SLIMGRAD_AVX512 static void store(c10::Half* y, Vector v) {
    _mm256_storeu_epi16(y, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC));
  }
  // Rounds to the nearest even by hand: the instruction for it flushes denormals, which PyTorch doesn't.
  SLIMGRAD_AVX512 static void store(c10::BFloat16* y, Vector v) {
    const __m512i word = _mm512_castps_si512(v);
    const __m512i odd = _mm512_and_si512(_mm512_srli_epi32(word, 16), _mm512_set1_epi32(1));
    const __m512i rounded = _mm512_add_epi32(word, _mm512_add_epi32(odd, _mm512_set1_epi32(0x7fff)));
    const __m512i unless_nan = _mm512_mask_mov_epi32(word, _mm512_cmp_ps_mask(v, v, _CMP_ORD_Q), rounded);
    _mm256_storeu_epi16(y, _mm512_cvtepi32_epi16(_mm512_srli_epi32(unless_nan, 16)));
  }
  SLIMGRAD_AVX512 static void store_bytes(uint8_t* y, Vector v) {
    _mm_storeu_epi8(y, _mm512_cvtepi32_epi8(_mm512_cvttps_epi32(v)));
  }

  SLIMGRAD_AVX512 static Vector broadcast(float value) { return _mm512_set1_ps(value); }
  SLIMGRAD_AVX512 static Vector relu(Vector v) { return _mm512_max_ps(broadcast(0), v); }
  SLIMGRAD_AVX512 static uint32_t positive(Vector v) { return _mm512_cmp_ps_mask(v, broadcast(0), _CMP_NLE_UQ); }
  SLIMGRAD_AVX512 static Vector select(uint32_t mask, Vector v) { return _mm512_maskz_mov_ps(mask, v); }
  SLIMGRAD_AVX512 static void challenge(Vector& best, Vector& where, Vector v, Vector position) {
    const __mmask16 wins = _kor_mask16(_mm512_cmp_ps_mask(v, best, _CMP_GT_OQ), _mm512_cmp_ps_mask(v, v, _CMP_UNORD_Q));
    best = _mm512_mask_mov_ps(best, wins, v);
    where = _mm512_mask_mov_ps(where, wins, position);
  }
};

template <>
struct Lanes<double> {
  using Vector = __m512d;
  static constexpr int kWidth = 8;

  SLIMGRAD_AVX512 static Vector load(const double* x) { return _mm512_loadu_pd(x); }
  SLIMGRAD_AVX512 static void store(double* y, Vector v) { _mm512_storeu_pd(y, v); }
  SLIMGRAD_AVX512 static void store_bytes(uint8_t* y, Vector v) {
    _mm_storeu_si64(y, _mm256_cvtepi32_epi8(_mm512_cvttpd_epi32(v)));
  }

  SLIMGRAD_AVX512 static Vector broadcast(double value) { return _mm512_set1_pd(value); }
  SLIMGRAD_AVX512 static Vector relu(Vector v) { return _mm512_max_pd(broadcast(0), v); }
  SLIMGRAD_AVX512 static uint32_t positive(Vector v) { return _mm512_cmp_pd_mask(v, broadcast(0), _CMP_NLE_UQ); }
  SLIMGRAD_AVX512 static Vector select(uint32_t mask, Vector v) { return _mm512_maskz_mov_pd(mask, v); }
  SLIMGRAD_AVX512 static void challenge(Vector& best, Vector& where, Vector v, Vector position) {
    const __mmask8 wins = _kor_mask8(_mm512_cmp_pd_mask(v, best, _CMP_GT_OQ), _mm512_cmp_pd_mask(v, v, _CMP_UNORD_Q));
    best = _mm512_mask_mov_pd(best, wins, v);
    where = _mm512_mask_mov_pd(where, wins, position);
  }
};

}  // namespace slimgrad::detail::cpu::avx512
