// Paged attention and the writes to its cache.
//
// A block holds, for each KV head, its keys as [head_size][16 tokens] and then its values as
// [16 tokens][head_size], in float16. So in both products the lanes of a vector are separate sums.
#pragma once

#include "pool.h"
#include "tensors.h"
#include "vec.h"

namespace cpu {

constexpr int kMaxHeadSize = 512;

struct Attention {
  int heads, kv_heads, head_size;
  float scale;
  int window;
  Rows rope;
  Norm q_norm, k_norm, v_norm;
  bool stores;

  // The keys or the values of one head in one block.
  int tile_halves() const { return kBlockTokens * head_size; }
};

inline Half* keys_of(const Attention& layer, const LayerCache& cache, int row, int entry,
                     int head) {
  Half* block = reinterpret_cast<Half*>(cache.blocks[cache.table[row][entry]]);
  return block + 2 * head * layer.tile_halves();
}

void add_rope_store(Program& program, Rows qkv, const Attention& layer, const LayerCache& cache,
                    const Batch& batch);
void add_attend(Program& program, Rows out, Rows qkv, const Attention& layer,
                const LayerCache& cache, const Batch& batch);

}  // namespace cpu
