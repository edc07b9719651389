// Paged attention and the writes to its cache.
//
// A block holds, for each KV head, its keys as [head_size][16 tokens] and then its values as
// [16 tokens][head_size], in float16 or FP8. So in both products the lanes of a vector are separate
// sums. In FP8 the 16 keys' float32 scales follow, and then the values'.
#pragma once

#include "pool.h"
#include "tensors.h"
#include "vec.h"

namespace cpu {

constexpr int kMaxHeadSize = 512;

using Fp8 = int8_t;  // the bits of an E4M3

struct Attention {
  int heads, kv_heads, head_size;
  float scale;
  int window;
  Rows rope;
  Norm q_norm, k_norm, v_norm;
  bool stores;
  bool is_fp8 = false;
  float least_key_scale = 0, least_value_scale = 0;
  Rows sinks = {}, query_scales = {};
  bool bidirectional = false;  // whether it honours the batch's `visible_ends`

  // Returns the size of the keys, or of the values, of one head in one block.
  int tile_bytes() const {
    return kBlockTokens * head_size * (is_fp8 ? sizeof(Fp8) : sizeof(Half));
  }
  int head_bytes() const {
    return 2 * (tile_bytes() + (is_fp8 ? kBlockTokens * sizeof(float) : 0));
  }
};

inline char* keys_of(const Attention& layer, const LayerCache& cache, int row, int entry,
                     int head) {
  return reinterpret_cast<char*>(cache.blocks[cache.table[row][entry]]) + head * layer.head_bytes();
}

// Returns an FP8 block's scales: those of the keys, and then those of the values.
inline float* scales_of(char* keys, int head_size) {
  return reinterpret_cast<float*>(keys + 2 * kBlockTokens * head_size);
}

void add_rope_store(Program& program, Rows qkv, const Attention& layer, const LayerCache& cache,
                    const Batch& batch);
void add_attend(Program& program, Rows out, Rows qkv, const Attention& layer,
                const LayerCache& cache, const Batch& batch);

}  // namespace cpu
