// Head norms, RoPE and the cache write, in one pass over a token.
#include "attention.h"
#include "rowwise.h"

namespace cpu {
namespace {

void prepare_head(float* head, const Attention& layer, Norm norm, int position) {
  if (norm.weight) rms_norm(head, head, layer.head_size, norm);
  if (!layer.rope) return;
  const int half = layer.rope.width / 2;
  const float *cosines = layer.rope[position], *sines = cosines + half;
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec a = load_first(head + i, count, 0), b = load_first(head + half + i, count, 0);
    const Vec cosine = load_first(cosines + i, count, 0), sine = load_first(sines + i, count, 0);
    store_first(head + i, fma(a, cosine, -b * sine), count);
    store_first(head + half + i, fma(b, cosine, a * sine), count);
  }
}

}  // namespace

void add_rope_store(Program& program, Rows qkv, const Attention& layer, const LayerCache& cache,
                    const Batch& batch) {
  add_rowwise(program, qkv.count, qkv.width, [=](int token) {
    const int row = batch.token_rows[token], position = batch.positions[token];
    if (row < 0) return;
    const int size = layer.head_size, slot = position % kBlockTokens;
    for (int head = 0; head < layer.heads; ++head) {
      prepare_head(qkv[token] + head * size, layer, layer.q_norm, position);
    }
    if (!layer.stores) return;
    for (int head = 0; head < layer.kv_heads; ++head) {
      float key[kMaxHeadSize], value[kMaxHeadSize];
      std::copy_n(qkv[token] + (layer.heads + head) * size, size, key);
      std::copy_n(qkv[token] + (layer.heads + layer.kv_heads + head) * size, size, value);
      prepare_head(key, layer, layer.k_norm, position);
      if (layer.v_norm.weight) rms_norm(value, value, size, layer.v_norm);

      Half* keys = keys_of(layer, cache, row, position / kBlockTokens, head);
      Half* values = keys + layer.tile_halves() + slot * size;
      for (int i = 0; i < size; i += kLanes) {
        Half halves[kLanes];
        store_half_saturated(halves, load(key + i));
        UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          keys[(i + lane) * kBlockTokens + slot] = halves[lane];
        }
        store_half_saturated(values + i, load(value + i));
      }
    }
  });
}

}  // namespace cpu
