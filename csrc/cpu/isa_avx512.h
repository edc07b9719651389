// The intrinsics behind vec.h for AVX-512 with VNNI, and with BF16 where the build has it.
#pragma once

// GCC 12 warns of the undefined values that its own intrinsics pass on purpose.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

namespace cpu {

constexpr int kAccumulators = 24;     // vectors that a float tile may keep in registers
constexpr int kIntAccumulators = 16;  // vectors that an integer tile may keep in registers
constexpr int kInt8Bias = 128;        // added to stored int8 weights: VNNI takes them unsigned

INLINE Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }

template <class V>
INLINE V permute(V value, Ints indices) {
  return V(_mm512_permutexvar_ps(__m512i(indices), __m512(value)));
}

INLINE Vec load_half(const void* source) { return _mm512_cvtph_ps(load<__m256i>(source)); }

INLINE void store_half(Half* target, Vec value) {
  store(target, _mm512_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

// Loads E4M3 values divided by 256, which is what their bits mean when shifted into a float16.
INLINE Vec load_fp8(const void* source) {
  const __m256i moved = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load<__m128i>(source)), 7);
  return _mm512_cvtph_ps(_mm256_and_si256(moved, _mm256_set1_epi16(~0x4000)));
}

INLINE Words load_bytes(const void* source) {
  return Words(_mm512_cvtepu8_epi32(load<__m128i>(source)));
}

INLINE void store_bytes(int8_t* target, Ints value) {
  store(target, _mm512_cvtepi32_epi8(__m512i(value)));
}

INLINE Words repeat_16_bytes(const void* source) {
  return Words(_mm512_broadcast_i32x4(load<__m128i>(source)));
}

// Replaces each byte of `indices`, which is below 16, with that entry of a `repeat_16_bytes` table.
INLINE Words look_up_bytes(Words table, Words indices) {
  return Words(_mm512_shuffle_epi8(__m512i(table), __m512i(indices)));
}

// Within every 16 bytes, interleaves the first or the second eight of both arguments.
template <int kHalf>
INLINE Words zip_bytes(Words even, Words odd) {
  const __m512i a = __m512i(even), b = __m512i(odd);
  return Words(kHalf ? _mm512_unpackhi_epi8(a, b) : _mm512_unpacklo_epi8(a, b));
}

// Adds to each lane the products of its four stored int8 weights and four signed bytes.
INLINE Ints dot_int8(Ints sum, Words weights, Ints bytes) {
  return Ints(_mm512_dpbusd_epi32(__m512i(sum), __m512i(weights), __m512i(bytes)));
}

// Does what `dot_int8` does, for weights below 32. A build may keep two 16-bit partial sums in each
// lane, which `widen_int4` adds up. They may wrap around on the way, as long as the final ones fit.
INLINE Ints dot_int4(Ints sum, Words weights, Ints bytes) { return dot_int8(sum, weights, bytes); }
INLINE Ints widen_int4(Ints sum) { return sum; }
INLINE Ints negate_int4(Ints sum) { return -sum; }

#if defined(__AVX512BF16__)
#define CPU_HAS_BF16_DOT

// Adds to each lane the products of its two pairs of bfloat16.
INLINE Vec dot_bf16(Vec sum, Words a, Ints b) {
  return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
}

INLINE void store_bf16(uint16_t* target, Vec value) { store(target, _mm512_cvtneps_pbh(value)); }
#endif

// The build with BF16 and without AMX runs on AMD's processors from Zen 4 on, and is tuned for
// them.
#if defined(__AVX512BF16__) && !defined(__AMX_BF16__)
#define CPU_IS_ZEN

// A table of 128 bytes in registers. A lookup ignores the highest bit of each index.
class ByteTable {
 public:
  INLINE explicit ByteTable(const uint8_t* bytes)
      : first_(load<__m512i>(bytes)), second_(load<__m512i>(bytes + sizeof(__m512i))) {}
  INLINE Words operator[](Words indices) const {
    return Words(_mm512_permutex2var_epi8(first_, __m512i(indices), second_));
  }

 private:
  const __m512i first_, second_;
};
#endif

INLINE void relax() { _mm_pause(); }

}  // namespace cpu
