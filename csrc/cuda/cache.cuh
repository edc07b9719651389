// Defines the layout of the KV cache. A layer's share of a block is [key or value][kv head][token]
// [head size]. In FP8, each head's 16 tokens are followed by their 16 float32 scales.
#pragma once

#include "vectors.cuh"

namespace appliance {

DEVICE char* block_of(const Cache& cache, int row, int entry) {
  return cache.blocks + row_of<int>(cache.table, row)[entry] * cache.block_stride;
}

// A page holds one head's keys or values in one block.
struct Page {
  char* cells;
  int head_size;
  bool is_fp8;

  static DEVICE int bytes(int head_size, bool is_fp8) {
    return kBlockTokens * (is_fp8 ? head_size + sizeof(float) : head_size * sizeof(uint16_t));
  }

  // `head` counts the keys' heads, then the values'.
  static DEVICE Page in(char* block, int head, int head_size, bool is_fp8) {
    return {block + head * bytes(head_size, is_fp8), head_size, is_fp8};
  }

  DEVICE char* at(int token, int dimension) const {
    return cells + (token * head_size + dimension) * (is_fp8 ? 1 : 2);
  }

  DEVICE float* scales() const {
    return reinterpret_cast<float*>(cells + kBlockTokens * head_size);
  }
};

// Returns the earliest position that the token at `position` attends to.
DEVICE int first_seen(const Attention& layer, int position) {
  return layer.window > 0 ? max(0, position - layer.window + 1) : 0;
}

// Returns the bytes kFirst and kFirst + 1 of `codes`, which are E4M3, as a pair of float16 values.
// These are exact, but must still be multiplied by kWidenedFp8Factor.
#if __CUDA_ARCH__ >= 890
constexpr float kWidenedFp8Factor = 1;

template <int kFirst>
DEVICE uint32_t widen_fp8_pair(uint32_t codes) {
  return unpack_fp8_pair<kFirst == 2>(codes);
}
#else
constexpr float kWidenedFp8Factor = 256;  // This is the difference between the exponents' biases.

// The code's bits move to the low end of the exponent, and the addition carries the sign up.
template <int kFirst>
DEVICE uint32_t widen_fp8_pair(uint32_t codes) {
  return (__byte_perm(codes, 0, 0x4140 + 0x0101 * kFirst) * 128 + 0x40004000) & 0xbf80bf80;
}
#endif

inline void require_attention(const Attention& layer, const Cache& cache) {
  const int size = layer.head_size;
  require(size == 64 || size == 96 || size == 128 || size == 256 || size == 512,
          "attention on CUDA needs a head size of 64, 96, 128, 256 or 512");
  require(layer.heads % layer.kv_heads == 0, "the query heads are no multiple of the KV heads");
  require(is_aligned(cache.blocks) && cache.block_stride % 16 == 0, "the cache is not aligned");
}

// Calls `run` with the type, the head size and whether the cache is FP8 as constants.
template <class Run>
void specialize(Type type, const Attention& layer, Run run) {
  specialize(type, [&](auto constant) {
    const auto with_size = [&](auto size) {
      if (layer.head_size != size) return;
      layer.is_fp8 ? run(constant, size, std::true_type{}) : run(constant, size, std::false_type{});
    };
    with_size(std::integral_constant<int, 64>{});
    with_size(std::integral_constant<int, 96>{});
    with_size(std::integral_constant<int, 128>{});
    with_size(std::integral_constant<int, 256>{});
    with_size(std::integral_constant<int, 512>{});
  });
}

}  // namespace appliance
