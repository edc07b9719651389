// Normalizes and rotates a token's heads and writes its KV to the cache, all in one pass.
#include "attention.h"
#include "rowwise.h"

namespace cpu {
namespace {

void prepare_head(float* head, const Attention& layer, Norm norm, int rope_row) {
  if (norm.weight) rms_norm(head, head, layer.head_size, norm);
  if (!layer.rope) return;
  const int half = layer.rope.width / 2;
  const float *cosines = layer.rope[rope_row], *sines = cosines + half;
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Vec a = load_first(head + i, count, 0), b = load_first(head + half + i, count, 0);
    const Vec cosine = load_first(cosines + i, count, 0), sine = load_first(sines + i, count, 0);
    store_first(head + i, fma(a, cosine, -b * sine), count);
    store_first(head + half + i, fma(b, cosine, a * sine), count);
  }
}

// Divides a head by its scale, and returns that.
float fit_to_fp8(float* head, int size, float least_scale) {
  Vec largest = splat(1e-20f);
  for (int i = 0; i < size; i += kLanes) largest = vmax(vabs(load(head + i)), largest);
  const float scale = std::max(lane_max(largest) / kMaxFp8, least_scale), inverse = 1 / scale;
  for (int i = 0; i < size; i += kLanes) store(head + i, load(head + i) * inverse);
  return scale;
}

INLINE void narrow(Half* target, Vec value) { store_half_saturated(target, value); }
INLINE void narrow(Fp8* target, Vec value) { store_fp8(target, value); }

template <class Cell>
INLINE void write_head(Cell* keys, const float* key, const float* value, int size, int slot) {
  Cell* values = keys + (kBlockTokens + slot) * size;
  for (int i = 0; i < size; i += kLanes) {
    Cell cells[kLanes];
    narrow(cells, load(key + i));
    UNROLL for (int lane = 0; lane < kLanes; ++lane) keys[(i + lane) * kBlockTokens + slot] =
        cells[lane];
    narrow(values + i, load(value + i));
  }
}

}  // namespace

void add_rope_store(Program& program, Rows qkv, const Attention& layer, const LayerCache& cache,
                    const Batch& batch) {
  add_rowwise(program, qkv.count, qkv.width, [=](int token) {
    const int row = batch.token_rows[token], position = batch.positions[token];
    if (row < 0) return;
    const int rope_row = batch.rope_rows ? batch.rope_rows[token] : position;
    const int size = layer.head_size, slot = position % kBlockTokens;
    for (int head = 0; head < layer.heads; ++head) {
      prepare_head(qkv[token] + head * size, layer, layer.q_norm, rope_row);
    }
    if (layer.query_scales) {
      const float scale = layer.query_scales.data[position];
      for (int i = 0; i < layer.heads * size; i += kLanes)
        store(qkv[token] + i, load(qkv[token] + i) * scale);
    }
    if (!layer.stores) return;
    for (int head = 0; head < layer.kv_heads; ++head) {
      float key[kMaxHeadSize], value[kMaxHeadSize];
      std::copy_n(qkv[token] + (layer.heads + head) * size, size, key);
      std::copy_n(qkv[token] + (layer.heads + layer.kv_heads + head) * size, size, value);
      prepare_head(key, layer, layer.k_norm, rope_row);
      if (layer.v_norm.weight) rms_norm(value, value, size, layer.v_norm);

      char* keys = keys_of(layer, cache, row, position / kBlockTokens, head);
      if (layer.is_fp8) {
        float* scales = scales_of(keys, size) + slot;
        scales[0] = fit_to_fp8(key, size, layer.least_key_scale);
        scales[kBlockTokens] = fit_to_fp8(value, size, layer.least_value_scale);
        write_head(reinterpret_cast<Fp8*>(keys), key, value, size, slot);
      } else {
        write_head(reinterpret_cast<Half*>(keys), key, value, size, slot);
      }
    }
  });
}

}  // namespace cpu
