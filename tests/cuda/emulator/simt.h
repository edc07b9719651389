// Implements csrc/cuda/gpu/simt.h on fibers, so that the kernels compile and run as plain C++.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstring>
#include <type_traits>

#include "api.h"
#include "machine.h"

#define DEVICE inline
#define ANYWHERE inline
#define __global__
#define __launch_bounds__(...)
#define __syncthreads() emulator::barrier({__FILE__, __LINE__})
#define CALLER emulator::Site site = {__builtin_FILE(), __builtin_LINE()}

namespace appliance {

using emulator::blockDim;
using emulator::blockIdx;
using emulator::dim3;
using emulator::gridDim;
using emulator::threadIdx;
using std::max;
using std::min;

struct alignas(16) float4 {
  float x, y, z, w;
};

using emulator::wait_for_earlier_kernels;
inline void let_next_kernel_start() {}
inline void follow_earlier_kernels() { wait_for_earlier_kernels(); }

// A GPU would not fault, but an address outside any allocation is a mistake all the same.
inline void prefetch_to_l2(const void* global) {
  static_cast<void>(*static_cast<const volatile char*>(global));
}

inline void prefetch_run_to_l2(const void* global, uint32_t size_bytes) {
  if (size_bytes == 0 || (reinterpret_cast<uintptr_t>(global) | size_bytes) % 16) {
    emulator::fail("a prefetch of no whole, aligned 16 bytes");
  }
  prefetch_to_l2(global);
  prefetch_to_l2(static_cast<const char*>(global) + size_bytes - 1);
}

template <class T>
T load(const void* global) {
  emulator::check_access(global, alignof(T));
  return *static_cast<const T*>(global);
}

template <class T>
void store(void* global, const T& value) {
  emulator::check_access(global, alignof(T));
  *static_cast<T*>(global) = value;
}

template <class T>
T load_once(const void* global) {
  return load<T>(global);
}

template <class T>
T load_streamed(const void* global) {
  return load<T>(global);
}

inline float4 load_from_l2(const float4* global) { return load<float4>(global); }

template <class T>
T& shared_memory() {
  return *static_cast<T*>(emulator::shared_memory(sizeof(T)));
}

template <class T>
T load_shared(const T& cell, CALLER) {
  emulator::note_shared_access(site, &cell, sizeof(T));
  return cell;
}

template <class T>
void store_shared(T& cell, const T& value, CALLER) {
  emulator::note_shared_access(site, &cell, sizeof(T));
  cell = value;
}

inline void copy_async(void* shared, const void* global, CALLER) {
  emulator::note_shared_access(site, shared, 16);
  emulator::copy_async(shared, global, 16);
}

inline void copy_async_or_clear(void* shared, const void* global, bool valid, CALLER) {
  constexpr int kBytes = 16;
  alignas(16) static const char kZeros[kBytes] = {};
  emulator::check_access(global, kBytes);
  emulator::note_shared_access(site, shared, kBytes);
  emulator::copy_async(shared, valid ? global : kZeros, kBytes);
}

using emulator::commit_copies;

template <int kGroupsInFlight>
void wait_for_copies(CALLER) {
  emulator::wait_for_copies(site, kGroupsInFlight);
}

template <class T>
T shuffle(T value, int source_lane, CALLER) {
  static_assert(std::is_arithmetic_v<T> && sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  bits = emulator::shuffle(site, bits, source_lane);
  std::memcpy(&value, &bits, sizeof(T));
  return value;
}

template <class T>
T shuffle_xor(T value, int lane_mask, CALLER) {
  return shuffle(value, threadIdx.x % 32 ^ lane_mask, site);
}

inline bool warp_any(bool condition, CALLER) { return emulator::warp_total(site, condition); }
inline int warp_total(int value, CALLER) { return emulator::warp_total(site, value); }

template <bool kTransposed>
void load_matrices(uint32_t (&words)[4], const void* shared_row, CALLER) {
  emulator::note_shared_access(site, shared_row, 16);
  emulator::load_matrices(site, kTransposed, words, shared_row);
}

template <Type kType>
void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
         uint32_t b1, CALLER) {
  emulator::mma(site, kType == Type::kBfloat16, c, {a0, a1, a2, a3, b0, b1});
}

template <Type kType>
uint32_t pack_pair(float first, float second) {
  constexpr bool kBfloat = kType == Type::kBfloat16;
  return emulator::narrow(kBfloat, first) | uint32_t{emulator::narrow(kBfloat, second)} << 16;
}

template <Type kType>
uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  const auto half = [&](int shift) {
    const auto of = [&](uint32_t pair) {
      return emulator::widen(kType == Type::kBfloat16, pair >> shift);
    };
    return of(a) * of(b) + of(c);  // the product of two 16-bit floats is exact
  };
  return pack_pair<kType>(half(0), half(16));
}

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t{a} * b >> 32; }

inline uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  return (value & mask) | bits;
}

inline float half_to_float(uint16_t bits) { return emulator::widen(false, bits); }

inline uint32_t pack_fp8_pair(float first, float second) {
  return emulator::narrow_to_fp8(first) | emulator::narrow_to_fp8(second) << 8;
}

inline float fast_exp2(float x) { return x < -126 ? 0 : std::exp2(x); }

template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), const Context& context, dim3 grid,
            int threads, size_t shared_bytes, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  emulator::submit(
      {name, context.stream, grid, threads, shared_bytes, [=] { kernel(arguments...); }});
}

// CUDA's own intrinsics. Only one fiber runs at a time, so everything is atomic and in order.

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float value) { return __builtin_bit_cast(uint32_t, value); }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fdividef(float a, float b) { return std::fabs(b) > 0x1p126f ? 0 * a : a / b; }
inline float rsqrtf(float x) { return 1 / std::sqrt(x); }
inline int __clz(uint32_t x) { return x ? __builtin_clz(x) : 32; }
inline void __threadfence() {}

inline uint32_t __byte_perm(uint32_t low, uint32_t high, uint32_t selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline int atomicAdd(int* cell, int value) { return (*cell += value) - value; }
inline void atomicOr(int* cell, int value) { *cell |= value; }

}  // namespace appliance
