// Wraps all inline PTX, and the launch, for the kernels. tests/cuda/emulator/simt.h implements the
// same functions on the CPU.
#pragma once

#include <cuda_fp8.h>
#include <cuda_runtime.h>

#include <cstdint>

#include "api.h"

#define DEVICE __device__ __forceinline__
#define ANYWHERE __host__ __device__ __forceinline__

namespace appliance {

// From compute capability 9.0 on, a kernel may start while those before it in the stream still run.
// Every thread must wait for them before it touches memory or ends. This returns when they have all
// ended and their writes can be seen.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// A kernel that fills the GPU for long calls this only near its end, or the next one's blocks would
// pile up on the few multiprocessors that have room.
DEVICE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

DEVICE void follow_earlier_kernels() {
  wait_for_earlier_kernels();
  let_next_kernel_start();
}

// A prefetch is only a hint, so it is allowed before the wait for earlier kernels.
DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Prefetches an aligned multiple of 16 bytes. It does nothing before compute capability 9.0.
DEVICE void prefetch_run_to_l2(const void* global, uint32_t size_bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(__cvta_generic_to_global(global)),
               "r"(size_bytes));
#endif
}

// These access global memory. Every access is as wide as T, and must be aligned to it.

template <class T>
DEVICE T load(const void* global) {
  return *static_cast<const T*>(global);
}

template <class T>
DEVICE void store(void* global, const T& value) {
  *static_cast<T*>(global) = value;
}

// Loads 16 bytes that will not be read again soon, without allocating them in L1.
template <class T>
DEVICE T load_once(const void* global) {
  static_assert(sizeof(T) == sizeof(uint4));
  T value;
  auto& words = reinterpret_cast<uint4&>(value);
  asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(__cvta_generic_to_global(global))
               : "memory");
  return value;
}

// Does the same as `load_once`, and also marks the bytes as the first to evict from L2.
template <class T>
DEVICE T load_streamed(const void* global) {
  static_assert(sizeof(T) == sizeof(uint4));
  uint64_t policy;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  T value;
  auto& words = reinterpret_cast<uint4&>(value);
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(words.x), "=r"(words.y), "=r"(words.z), "=r"(words.w)
               : "l"(__cvta_generic_to_global(global)), "l"(policy)
               : "memory");
  return value;
}

// Loads 16 bytes that another block of this launch wrote. It bypasses L1, which is not coherent.
DEVICE float4 load_from_l2(const float4* global) { return __ldcg(global); }

template <class T>
DEVICE T& shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// These are plain accesses, spelled out so that the emulator can count bank conflicts.
template <class T>
DEVICE T load_shared(const T& cell) {
  return cell;
}

template <class T>
DEVICE void store_shared(T& cell, const T& value) {
  cell = value;
}

// Starts a copy of 16 bytes. It has arrived, for this thread, after a wait that covers its group.
DEVICE void copy_async(void* shared, const void* global) {
  const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target),
               "l"(__cvta_generic_to_global(global))
               : "memory");
}

// Starts a copy of 16 bytes if `valid`. Otherwise nothing is read, and zeros arrive.
DEVICE void copy_async_or_clear(void* shared, const void* global, bool valid) {
  const auto target = static_cast<uint32_t>(__cvta_generic_to_shared(shared));
  asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(target),
               "l"(__cvta_generic_to_global(global)), "r"(valid ? 16 : 0)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsInFlight>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsInFlight) : "memory");
}

// These are warp collectives, in which all 32 lanes must take part.

constexpr unsigned kAllLanes = 0xffffffff;

template <class T>
DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(kAllLanes, value, source_lane);
}

template <class T>
DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

DEVICE bool warp_any(bool condition) { return __any_sync(kAllLanes, condition); }
DEVICE int warp_total(int value) { return __reduce_add_sync(kAllLanes, value); }

// Reads four 8 x 8 matrices of 16-bit values. Lane 8m + r names row r of matrix m. With g = lane /
// 4 and t = lane % 4, words[m] becomes [g][2t, 2t + 1] of that matrix, or of its transpose.
template <bool kTransposed>
DEVICE void load_matrices(uint32_t (&words)[4], const void* shared_row) {
  const auto row = static_cast<uint32_t>(__cvta_generic_to_shared(shared_row));
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                 : "r"(row)
                 : "memory");
  }
}

// c[16 x 8] += a[16 x 16] * b[16 x 8]. With g = lane / 4 and t = lane % 4, a lane holds
//   a0 = a[g][2t, 2t + 1]   a1 = a[g + 8][2t, 2t + 1]   a2, a3 = the same, 8 columns on
//   b0 = b[2t, 2t + 1][g]   b1 = the same, 8 rows on
//   c0, c1 = c[g][2t, 2t + 1]   c2, c3 = the same, 8 rows on
template <Type kType>
DEVICE void mma(float (&c)[4], uint32_t a0, uint32_t a1, uint32_t a2, uint32_t a3, uint32_t b0,
                uint32_t b1) {
  if constexpr (kType == Type::kBfloat16) {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  } else {
    asm volatile(
        "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
  }
}

// These work on pairs of 16-bit floats in a word, with the first in the low half.

template <Type kType>
DEVICE uint32_t pack_pair(float first, float second) {
  uint32_t pair;
  if constexpr (kType == Type::kBfloat16) {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  } else {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  }
  return pair;
}

template <Type kType>
DEVICE uint32_t fma_pair(uint32_t a, uint32_t b, uint32_t c) {
  uint32_t pair;
  if constexpr (kType == Type::kBfloat16) {
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  } else {
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(a), "r"(b), "r"(c));
  }
  return pair;
}

// Returns (value & mask) | bits in one instruction. The compiler would use two for constants.
DEVICE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

DEVICE float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Returns the nearest two E4M3 codes, with the first in the low byte. They saturate at 448.
DEVICE uint32_t pack_fp8_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2(float2{first, second}, __NV_SATFINITE, __NV_E4M3);
}

#if __CUDA_ARCH__ >= 890
// Returns the two E4M3 codes in one half of a word as a pair of float16 values.
template <bool kHighHalf>
DEVICE uint32_t unpack_fp8_pair(uint32_t codes) {
  uint16_t low, high;
  asm("mov.b32 {%0, %1}, %2;" : "=h"(low), "=h"(high) : "r"(codes));
  uint32_t pair;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(pair) : "h"(kHighHalf ? high : low));
  return pair;
}
#endif

// This is one instruction. A result too small to be a normal float becomes 0.
DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Throws if `status` is an error, naming `what`.
void check(cudaError_t status, const char* what);

template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), const Context& context, dim3 grid,
            int threads, size_t shared_bytes, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  if (shared_bytes > 48 << 10) {  // Every target gives up to 99 KiB to a kernel that asks.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(shared_bytes)),
          name);
  }
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const auto stream = reinterpret_cast<cudaStream_t>(context.stream);
  const cudaLaunchConfig_t config{grid,   dim3(threads), shared_bytes,
                                  stream, &early,        kernels_follow()};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace appliance
