// Stores keys and values in the paged cache after their norms and RoPE, and gathers them from it
// for flash attention.
#include "cache.cuh"
#include "fp8.cuh"

namespace appliance {
namespace {

constexpr int kThreads = 256;

struct Rotation {
  Matrix table;  // It is null for a layer without RoPE.
  const float* query_scales;
  Norm q_norm;
  Norm k_norm;
  Norm v_norm;
};

// Returns a power of two, so two lanes are idle at a head size of 96.
int lanes_of_head(const Attention& layer) {
  return ceil_div(layer.head_size, 64) * 64 / (2 * kVector);
}

// The grid is [token][part of its heads]. A head takes `lanes` neighbouring lanes. Each lane takes
// two vectors: either a pair that RoPE rotates together, or two from the part that it leaves alone.
__global__ void __launch_bounds__(kThreads)
    rope_store_kernel(Matrix qkv, Attention layer, Rotation rotation, int all_heads, int lanes,
                      Cache cache, Batch batch) {
  follow_earlier_kernels();
  const int token = blockIdx.x;
  const int thread = blockIdx.y * kThreads + threadIdx.x;
  const int head = thread / lanes;
  const int row = batch.token_rows[token];
  const int position = batch.positions[token];
  const bool is_query = head < layer.heads;
  const bool is_value = head >= layer.heads + layer.kv_heads;
  const int start = thread % lanes * kVector;
  const bool active = head < all_heads && 2 * start < layer.head_size && (is_query || row >= 0);

  const int half_rotary = rotation.table.width / 2;
  const bool in_rotary = start < half_rotary;
  const int low_column = in_rotary ? start : 2 * start;
  const int high_column = low_column + (in_rotary ? half_rotary : kVector);
  uint16_t* source = row_of<uint16_t>(qkv, token) + head * layer.head_size;
  Floats8 low = {}, high = {};
  if (active) {
    low = unpack(qkv.type, load<Words>(source + low_column));
    high = unpack(qkv.type, load<Words>(source + high_column));
  }
  const float squares = warp_reduce(sum_of_squares(low) + sum_of_squares(high), Sum{}, lanes);

  Norm norm = rotation.k_norm;
  if (is_query) norm = rotation.q_norm;
  if (is_value) norm = rotation.v_norm;
  if (active && norm.weight) {
    const float factor = norm_factor(norm, squares, layer.head_size);
    low = normalized(low, norm, low_column, factor);
    high = normalized(high, norm, high_column, factor);
  }
  if (active && in_rotary && !is_value) {
    const float* angles = row_of<float>(rotation.table, batch.rope_rows[token]);
    const auto cosines = load<Floats8>(angles + low_column);
    const auto sines = load<Floats8>(angles + high_column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) {
      const float turned = low[i] * cosines[i] - high[i] * sines[i];
      high[i] = high[i] * cosines[i] + low[i] * sines[i];
      low[i] = turned;
    }
  }
  if (is_query && rotation.query_scales) {
    const float factor = rotation.query_scales[position];
#pragma unroll
    for (int i = 0; i < kVector; ++i) low[i] *= factor, high[i] *= factor;
  }
  float largest = 0;
  if (layer.is_fp8)
    largest = warp_reduce(fmaxf(largest_size(low), largest_size(high)), Max{}, lanes);
  if (!active) return;

  const int slot = is_query ? 0 : position % kBlockTokens;
  const Page page = is_query ? Page{reinterpret_cast<char*>(source), layer.head_size, false}
                             : Page::in(block_of(cache, row, position / kBlockTokens),
                                        head - layer.heads, layer.head_size, layer.is_fp8);
  if (page.is_fp8) {
    const float scale =
        fmaxf(scale_for(largest), is_value ? layer.least_value_scale : layer.least_key_scale);
    store(page.at(slot, low_column), to_codes(low, scale));
    store(page.at(slot, high_column), to_codes(high, scale));
    if (start == 0) page.scales()[slot] = scale;
  } else {
    store(page.at(slot, low_column), pack(qkv.type, low));
    store(page.at(slot, high_column), pack(qkv.type, high));
  }
}

struct Gathered {
  Matrix keys;  // [key of any sequence][head, from `first_head` on][head size]
  Matrix values;
  int* query_offsets;  // [sequences + 1], counted from `first_sequence`
  int* key_offsets;
  int first_sequence;
  int first_head;
};

DEVICE int keys_seen(const Attention& layer, const Batch& batch, int sequence) {
  const int count = batch.offsets[sequence + 1] - batch.offsets[sequence];
  return batch.lengths[sequence] - first_seen(layer, batch.lengths[sequence] - count);
}

// The grid is [8 of a sequence's keys][sequence], and a warp copies one key and its value.
__global__ void __launch_bounds__(kThreads)
    gather_kernel(Gathered out, Attention layer, Cache cache, Batch batch) {
  follow_earlier_kernels();
  const int sequence = out.first_sequence + blockIdx.y;
  int earlier = 0;
  for (int s = out.first_sequence + lane_index(); s < sequence; s += kLanes) {
    earlier += keys_seen(layer, batch, s);
  }
  earlier = warp_total(earlier);
  const int keys = keys_seen(layer, batch, sequence);
  if (thread_in_grid() == 0) {
    if (blockIdx.y == 0) out.query_offsets[0] = out.key_offsets[0] = 0;
    out.key_offsets[blockIdx.y + 1] = earlier + keys;
    out.query_offsets[blockIdx.y + 1] =
        batch.offsets[sequence + 1] - batch.offsets[out.first_sequence];
  }

  const int key = warp_in_grid();
  if (key >= keys) return;
  const int position = batch.lengths[sequence] - keys + key;
  char* block = block_of(cache, batch.rows[sequence], position / kBlockTokens);
  for (int column = lane_index() * kVector; column < out.keys.width; column += kLanes * kVector) {
    const int head = out.first_head + column / layer.head_size;
    const auto read = [&](int which) {
      const Page page = Page::in(block, which, layer.head_size, layer.is_fp8);
      const char* cells = page.at(position % kBlockTokens, column % layer.head_size);
      if (!layer.is_fp8) return load<Words>(cells);
      return from_codes(out.keys.type, load<Codes>(cells), page.scales()[position % kBlockTokens]);
    };
    const Words key_part = read(head), value_part = read(layer.kv_heads + head);
    store(row_of<uint16_t>(out.keys, earlier + key) + column, key_part);
    store(row_of<uint16_t>(out.values, earlier + key) + column, value_part);
  }
}

}  // namespace

void rope_store(const Context& context, Matrix qkv, Attention layer, Matrix rope,
                Pointer<const float> query_scales, Norm q_norm, Norm k_norm, Norm v_norm,
                bool stores, Cache cache, Batch batch) {
  require_attention(layer, cache);
  require_vectors(qkv, rope);
  const int all_heads = layer.heads + (stores ? 2 * layer.kv_heads : 0);
  require(is_16_bit(qkv) && qkv.width >= all_heads * layer.head_size,
          "rope_store: qkv is not 16-bit or lacks heads");
  require(rope.width % (2 * kVector) == 0 && rope.width <= layer.head_size,
          "rope_store: the rotary size must be a multiple of 16 within the head");
  const int lanes = lanes_of_head(layer);
  const dim3 grid(qkv.rows, ceil_div(all_heads * lanes, kThreads));
  launch("rope_store", rope_store_kernel, context, grid, kThreads, 0, qkv, layer,
         Rotation{rope, query_scales, q_norm, k_norm, v_norm}, all_heads, lanes, cache, batch);
}

// Takes the sequences from `first_sequence` to the batch's last. None sees over `most_keys` keys.
void gather(const Context& context, Matrix keys, Matrix values, Pointer<int> query_offsets,
            Pointer<int> key_offsets, Attention layer, Cache cache, Batch batch, int first_sequence,
            int first_head, int most_keys) {
  require_attention(layer, cache);
  require_vectors(keys, values);
  require(same_shape(keys, values) && first_head + keys.width / layer.head_size <= layer.kv_heads,
          "gather: the shapes do not fit the layer");
  const dim3 grid(ceil_div(most_keys, kThreads / kLanes), batch.sequences - first_sequence);
  launch("gather", gather_kernel, context, grid, kThreads, 0,
         Gathered{keys, values, query_offsets, key_offsets, first_sequence, first_head}, layer,
         cache, batch);
}

}  // namespace appliance
