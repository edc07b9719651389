// The intrinsics behind vec.h for AVX2 with FMA and F16C. isa_avx512.h says what each one does.
#pragma once

#include <immintrin.h>

namespace cpu {

constexpr int kAccumulators = 12;
constexpr int kIntAccumulators = 8;
constexpr int kInt8Bias = 0;

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }

template <class V>
INLINE V permute(V value, Ints indices) {
  return V(_mm256_permutevar8x32_ps(__m256(value), __m256i(indices)));
}

INLINE Vec load_half(const void* source) { return _mm256_cvtph_ps(load<__m128i>(source)); }

INLINE void store_half(Half* target, Vec value) {
  store(target, _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

INLINE Vec load_fp8(const void* source) {
  const __m128i moved = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(source)), 7);
  return _mm256_cvtph_ps(_mm_and_si128(moved, _mm_set1_epi16(~0x4000)));
}

INLINE Words load_bytes(const void* source) {
  return Words(_mm256_cvtepu8_epi32(_mm_loadu_si64(source)));
}

INLINE void store_bytes(int8_t* target, Ints value) {
  const __m256i wide = __m256i(value);
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128(wide), _mm256_extracti128_si256(wide, 1));
  _mm_storeu_si64(target, _mm_packs_epi16(shorts, shorts));
}

INLINE Words repeat_16_bytes(const void* source) {
  return Words(_mm256_broadcastsi128_si256(load<__m128i>(source)));
}

INLINE Words look_up_bytes(Words table, Words indices) {
  return Words(_mm256_shuffle_epi8(__m256i(table), __m256i(indices)));
}

template <int kHalf>
INLINE Words zip_bytes(Words even, Words odd) {
  const __m256i a = __m256i(even), b = __m256i(odd);
  return Words(kHalf ? _mm256_unpackhi_epi8(a, b) : _mm256_unpacklo_epi8(a, b));
}

INLINE Ints widen_int4(Ints sum) {
  return Ints(_mm256_madd_epi16(__m256i(sum), _mm256_set1_epi16(1)));
}

INLINE Ints negate_int4(Ints sum) { return Ints(_mm256_sub_epi16(__m256i{}, __m256i(sum))); }

// The multiply wants one side unsigned and saturates at 16 bits. Moving the weights' signs to the
// other side keeps a pair of products within 2 * 128 * 127.
INLINE Ints dot_int8(Ints sum, Words weights, Ints bytes) {
  const __m256i magnitudes = _mm256_abs_epi8(__m256i(weights));
  const __m256i flipped = _mm256_sign_epi8(__m256i(bytes), __m256i(weights));
  return sum + widen_int4(Ints(_mm256_maddubs_epi16(magnitudes, flipped)));
}

// The partial sums stay in 16 bits. Those of one chunk are at most 8 * 2 * 15 * 127, which fits.
INLINE Ints dot_int4(Ints sum, Words weights, Ints bytes) {
  const __m256i products = _mm256_maddubs_epi16(__m256i(weights), __m256i(bytes));
  return Ints(_mm256_add_epi16(__m256i(sum), products));
}

INLINE void relax() { _mm_pause(); }

}  // namespace cpu
