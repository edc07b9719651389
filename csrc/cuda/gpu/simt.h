// The GPU as the kernels see it: all inline PTX and the launch. The emulator has a twin of this
// file.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "api.h"

#define DEVICE __device__ __forceinline__
#define ANYWHERE __host__ __device__ __forceinline__

namespace appliance {

// From compute capability 9.0 on, a kernel may start while those before it in the stream still run.
// Every thread must call one of these two before it touches memory or ends. They return when the
// earlier kernels have all ended and their writes can be seen.
DEVICE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// This one also lets the next kernel start. It is not for a kernel that fills the GPU for long:
// the next one's blocks would pile up on the few multiprocessors that have room.
DEVICE void follow_earlier_kernels() {
  wait_for_earlier_kernels();
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Only a hint, and so allowed before the wait.
DEVICE void prefetch_to_l2(const void* global) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(global)));
}

// Memory. Every access is as wide as T, and must be aligned to it.

template <class T>
DEVICE T load(const void* global) {
  return *static_cast<const T*>(global);
}

template <class T>
DEVICE void store(void* global, const T& value) {
  *static_cast<T*>(global) = value;
}

// Sixteen bytes that no one will read again soon, and that should not push others out of L1.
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

// Sixteen bytes that another block of this launch wrote: L1 is not coherent, so it is bypassed.
DEVICE float4 load_from_l2(const float4* global) { return __ldcg(global); }

template <class T>
DEVICE T& shared_memory() {
  extern __shared__ __align__(128) char bytes[];
  return *reinterpret_cast<T*>(bytes);
}

// Plain accesses, spelled out so that the emulator can count bank conflicts.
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

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int kGroupsInFlight>
DEVICE void wait_for_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kGroupsInFlight) : "memory");
}

// Warp collectives. All 32 lanes must take part.

constexpr unsigned kAllLanes = 0xffffffff;

template <class T>
DEVICE T shuffle(T value, int source_lane) {
  return __shfl_sync(kAllLanes, value, source_lane);
}

template <class T>
DEVICE T shuffle_xor(T value, int lane_mask) {
  return __shfl_xor_sync(kAllLanes, value, lane_mask);
}

DEVICE int warp_total(int value) { return __reduce_add_sync(kAllLanes, value); }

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

// Pairs of 16-bit floats in a word, the first in its low half.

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

// (value & mask) | bits. Given two constants, the compiler would take two instructions.
DEVICE uint32_t mask_and_set(uint32_t value, uint32_t mask, uint32_t bits) {
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(value) : "r"(mask), "r"(bits));
  return value;
}

DEVICE float half_to_float(uint16_t bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

// Throws if `status` is an error, naming `what`.
void check(cudaError_t status, const char* what);

// Whether the code that this GPU runs was compiled with the wait for earlier kernels.
bool kernels_follow();

// No kernel asks for more shared memory than every launch may have without opting in.
template <class... Parameters, class... Arguments>
void launch(const char* name, void (*kernel)(Parameters...), const Context& context, dim3 grid,
            int threads, size_t shared_bytes, const Arguments&... arguments) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  cudaLaunchAttribute early{cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const auto stream = reinterpret_cast<cudaStream_t>(context.stream);
  const cudaLaunchConfig_t config{grid,   dim3(threads), shared_bytes,
                                  stream, &early,        kernels_follow()};
  check(cudaLaunchKernelEx(&config, kernel, arguments...), name);
}

}  // namespace appliance
