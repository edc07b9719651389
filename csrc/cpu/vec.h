// The vector type that every kernel is written against, as wide as one register of this build.
//
// Arithmetic, shifts, comparisons and ?: come from the compiler's vector extension. An isa_*.h adds
// the few operations that need an intrinsic. Nothing here is contracted or reordered (the build
// sets -ffp-contract=off), so a value depends only on the operations that a kernel spells out.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace cpu {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Half = uint16_t;  // the bits of an IEEE float16

constexpr int kCacheLine = 64;
constexpr float kInfinity = std::numeric_limits<float>::infinity();
constexpr float kMaxHalf = 65504.0f;
constexpr float kMaxFp8 = 448;
constexpr float kFp8Factor = 256;  // load_fp8 gives values that are too small by this factor

template <class T = Vec>
INLINE T load(const void* source) {
  T value;
  std::memcpy(&value, source, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* target, T value) {
  std::memcpy(target, &value, sizeof value);
}

INLINE Vec splat(float value) { return value - Vec{}; }
INLINE Ints splat_int(int32_t value) { return value - Ints{}; }
INLINE Vec to_float(Ints value) { return __builtin_convertvector(value, Vec); }

}  // namespace cpu

#if defined(__AVX512F__)
#include "isa_avx512.h"
#elif defined(__AVX2__)
#include "isa_avx2.h"
#elif defined(__ARM_FEATURE_DOTPROD)
#include "isa_neon.h"
#else
#error "The CPU kernels need AVX2, AVX-512, or NEON with the dot product extension."
#endif

namespace cpu {

#ifdef CPU_HAS_BF16_DOT
constexpr bool kHasBf16Dot = true;
#else
constexpr bool kHasBf16Dot = false;
#endif
#ifdef CPU_IS_ZEN
constexpr bool kIsZen = true;
#else
constexpr bool kIsZen = false;
#endif

// The compiler may not move a memory access across this, or keep memory in registers over it.
INLINE void memory_barrier() { asm volatile("" ::: "memory"); }

INLINE Vec vmax(Vec a, Vec b) { return a > b ? a : b; }  // b if either is NaN
INLINE Vec vmin(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec vabs(Vec a) { return Vec(Words(a) & 0x7fffffffu); }

// Returns its argument, but keeps the compiler from reordering an unrolled loop, which can spill.
template <class V>
INLINE V pinned(V value) {
#if defined(__aarch64__)
  asm volatile("" : "+w"(value));
#else
  asm volatile("" : "+v"(value));
#endif
  return value;
}

// Computes `sum += a * b` in place. With a plain FMA, GCC copies sums between registers on x86.
INLINE void accumulate(Vec& sum, Vec a, Vec b) {
#if defined(__AVX2__)
  Vec result = sum;
  asm volatile("vfmadd231ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
  sum = result;
#else
  sum = fma(a, b, sum);
#endif
}

// Returns `value & kMask`. AVX2 has no register to spare for a mask, so there it stays in memory.
template <uint32_t kMask>
INLINE Words masked(Words value) {
#if defined(__AVX2__) && !defined(__AVX512F__)
  static constexpr Words kLanesOfMask = Words{} + kMask;
  Words result;
  asm("vpand %2, %1, %0" : "=x"(result) : "x"(value), "m"(kLanesOfMask));
  return result;
#else
  return value & kMask;
#endif
}

// Returns 0, 1, 2 and so on.
INLINE Ints lane_indices() {
  Ints indices;
  UNROLL for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Reduces the lanes to one value, always in the same order.
template <class V, class Combine>
INLINE auto fold(V value, Combine combine) {
  UNROLL for (int distance = kLanes / 2; distance > 0; distance /= 2) {
    value = combine(value, permute(value, lane_indices() ^ distance));
  }
  return value[0];
}

template <class V>
INLINE auto lane_sum(V value) {
  return fold(value, [](V a, V b) { return a + b; });
}

INLINE float lane_max(Vec value) {
  return fold(value, [](Vec a, Vec b) { return vmax(a, b); });
}

// Loads at most `count` floats, and sets the other lanes to `fill`.
INLINE Vec load_first(const float* source, int count, float fill) {
  if (count >= kLanes) return load(source);
  Vec value = splat(fill);
  std::memcpy(&value, source, count * sizeof(float));
  return value;
}

INLINE void store_first(float* target, Vec value, int count) {
  if (count >= kLanes) return store(target, value);
  std::memcpy(target, &value, count * sizeof(float));
}

// Beyond float16's range a value saturates. NaN stays NaN.
INLINE void store_half_saturated(Half* target, Vec value) {
  store_half(target, vmin(splat(kMaxHalf), vmax(splat(-kMaxHalf), value)));
}

// Adding this to a small float rounds it, and leaves that integer in the sum's lowest bits.
constexpr float kRounder = 12582912.0f;  // 1.5 * 2^23

INLINE Ints round_to_int(Vec value) { return Ints(value + kRounder) - Ints(splat(kRounder)); }

// Stores the nearest E4M3 codes, with ties to even. Beyond their range a value saturates.
INLINE void store_fp8(int8_t* target, Vec value) {
  const Vec size = vmin(vabs(value), splat(kMaxFp8));
  const Ints bits = Ints(size);
  const Ints normal = ((bits + 0x7ffff + (bits >> 20 & 1)) >> 20) - ((127 - 7) << 3);
  const Ints code = size < 0x1p-6f ? round_to_int(size * 0x1p9f) : normal;
  store_bytes(target, value < 0 ? code - 128 : code);
}

// Returns e^x to about two units in the last place. It is exactly 1 at 0, and 0 below -87.
INLINE Vec vexp(Vec x) {
  constexpr float kLog2E = 1.44269504f, kLn2High = 0.693359375f, kLn2Low = -2.12194440e-4f;
  const Vec clamped = vmin(splat(88.0f), x);
  const Vec rounded = fma(clamped, splat(kLog2E), splat(kRounder));
  const Vec power = rounded - kRounder;
  const Vec rest = fma(power, splat(-kLn2Low), fma(power, splat(-kLn2High), clamped));
  Vec series = splat(1.0f / 720);
  UNROLL for (float term : {1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) {
    series = fma(series, rest, splat(term));
  }
  const Vec scale = Vec((Words(rounded) + 127) << 23);
  return x < -87.0f ? Vec{} : series * scale;
}

INLINE Vec relu(Vec x) { return vmax(Vec{}, x); }
INLINE Vec sigmoid(Vec x) { return 1.0f / (1.0f + vexp(-x)); }
INLINE Vec silu(Vec x) { return x / (1.0f + vexp(-x)); }

// 0.5 * (1 + tanh(y)) is sigmoid(2 * y).
INLINE Vec gelu_tanh(Vec x) {
  constexpr float kTwoSqrt2OverPi = 1.59576912f;
  return x * sigmoid(kTwoSqrt2OverPi * fma(0.044715f * x * x, x, x));
}

}  // namespace cpu
