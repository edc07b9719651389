// Attention over the paged cache on tensor cores, with long contexts split between blocks.
//
// Keys and values go from global memory straight into mma operands, a vector of 8 for each lane.
// That works because a dot product does not depend on the order of the dimensions, as long as
// queries and keys agree, and because the output's columns can be put in order when they are
// stored. With g = lane / 4 and t = lane % 4, for a warp's slice of the head a lane holds
//
//   queries  rows g and g + 8           dimensions 32s + 8t ...  + 7, for each s
//   keys     tokens g and g + 8         the same
//   values   tokens 2t, 2t + 1, and + 8 dimensions 64c + 8g ...  + 7, for each c
//   output   rows g and g + 8           dimensions 64c + 16t ... + 15
//
// With an FP8 cache the products are in float16, to which the codes convert exactly and cheaply,
// so a query's elements must be within its range of 65,504. The codes' scales go to the scores and
// the weights, in float32.
//
// A block has four warps. Up to a head size of 128 each takes every fourth page. Wider heads would
// spill, so two or four warps share a page, a slice of 128 dimensions each, and add up their
// scores.
#include <algorithm>

#include "attention_plan.cuh"

namespace appliance {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kLanes;
constexpr int kTileRows = kPagedTileRows;
constexpr int kMinSplitPages = 8;  // Shorter splits cost more to merge than they save.
constexpr float kLog2E = 1.4426950409f;
constexpr float kNoScore = -1e30f;  // The base before any score. It is finite, so no NaN arises.
constexpr float kLargestWeight = 1 << 12;  // This is well within the range of float16.

template <int kHeadSize>
struct Shape {
  static constexpr int kSlice = kHeadSize < 128 ? kHeadSize : 128;
  static constexpr int kSliceWarps = kHeadSize / kSlice;
  static constexpr int kPageWarps = kWarps / kSliceWarps;
  static constexpr int kKeySteps = kSlice / 32;
  // At a head size of 96, the last step is half empty.
  static constexpr int kValueSteps = ceil_div(kSlice, 64);
  static constexpr int kOutputVectors = kValueSteps * 4;  // [c][row][half of the 16 dimensions]

  // The arrays are indexed by lane last, which cannot cause a bank conflict.
  struct Shared {
    Floats4 scores[2][kWarps][2][kLanes];  // Pages take turns, so one barrier a page is enough.
    Floats4 outputs[kWarps][kOutputVectors][2][kLanes];
    Pack<float, 2> softmax[kWarps][2][kLanes];
  };
};

// One warp's share of an item, with flash attention's running softmax for the lane's two rows.
//
// Weights count from a `base` that is raised only when one of them would grow too large, so most
// pages need neither a maximum over the lanes nor a rescaling of the output.
template <Type kType, int kHeadSize, bool kIsFp8>
struct Slice : Shape<kHeadSize> {
  using S = Shape<kHeadSize>;
  using Cells = Pack<uint32_t, kIsFp8 ? 2 : 4>;  // One vector as the cache holds it.
  using Scales = Pack<float, 2>[2];              // They belong to the tokens 2t, 2t + 1, and + 8.
  static constexpr float kCellFactor = kIsFp8 ? kWidenedFp8Factor : 1;

  Words queries[2][S::kKeySteps];
  Cells keys[2][S::kKeySteps];
  Cells values[4][S::kValueSteps];
  Scales key_scales, value_scales;
  float output[S::kValueSteps][kVector][4] = {};
  float base[2] = {kNoScore, kNoScore};
  float sums[2] = {0, 0};  // These cover only this lane's keys.

  static DEVICE int first_dimension() { return warp_index() % S::kSliceWarps * S::kSlice; }

  // The lane has the scores and the values of four tokens of a page.
  static DEVICE int own_token(int i) { return i / 2 * 8 + lane_index() % 4 * 2 + i % 2; }

  static DEVICE void load_scales(Scales& scales, const Page& page) {
#pragma unroll
    for (int half = 0; kIsFp8 && half < 2; ++half) {
      scales[half] = load<Pack<float, 2>>(page.scales() + own_token(2 * half));
    }
  }

  // Pages are read whole. `mask` later takes out what the rows do not see.
  DEVICE void load_keys(char* cells) {
    const Page page{cells, kHeadSize, kIsFp8};
    const char* source = page.at(lane_index() / 4, first_dimension() + lane_index() % 4 * kVector);
#pragma unroll
    for (int i = 0; i < 2 * S::kKeySteps; ++i) {
      const int half = i / S::kKeySteps, s = i % S::kKeySteps;
      keys[half][s] = load<Cells>(source + (half * kHeadSize + s * 4) * sizeof(Cells));
    }
    load_scales(key_scales, page);
  }

  DEVICE void load_values(char* cells) {
    const Page page{cells, kHeadSize, kIsFp8};
#pragma unroll
    for (int c = 0; c < S::kValueSteps; ++c) {
      // At a head size of 96 the spare lanes repeat the first dimensions, which are not stored.
      const int dimension = first_dimension() + c * 64 + lane_index() / 4 * kVector;
      const char* source = page.at(own_token(0), kHeadSize == 96 ? dimension % 96 : dimension);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        values[i][c] = load<Cells>(source + (i / 2 * 8 + i % 2) * kHeadSize / 8 * sizeof(Cells));
      }
    }
    load_scales(value_scales, page);
  }

  // scores[half][2 * row + i] belongs to the token 8 * half + 2t + i.
  DEVICE void score(Floats4 (&scores)[2]) const {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      scores[half] = {};
#pragma unroll
      for (int i = 0; i < 2 * S::kKeySteps; ++i) {
        const Words &upper = queries[0][i / 2], &lower = queries[1][i / 2];
        const Cells& key = keys[half][i / 2];
        const int word = i % 2 * 2;
        uint32_t first, second;
        if constexpr (kIsFp8) {
          first = widen_fp8_pair<0>(key[i % 2]), second = widen_fp8_pair<2>(key[i % 2]);
        } else {
          first = key[word], second = key[word + 1];
        }
        mma<kType>(scores[half].items, upper[word], lower[word], upper[word + 1], lower[word + 1],
                   first, second);
      }
#pragma unroll
      for (int i = 0; kIsFp8 && i < 4; ++i) scores[half][i] *= key_scales[half][i % 2];
    }
  }

  // A slot that no row sees may hold NaN, which a weight of 0 would not cancel.
  DEVICE void mask(Floats4 (&scores)[2], int page_start, Range tile, const Range (&rows)[2]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int position = page_start + own_token(i);
#pragma unroll
      for (int row = 0; row < 2; ++row) {
        if (!rows[row].holds(position)) scores[i / 2][2 * row + i % 2] = -INFINITY;
      }
      if (tile.holds(position)) continue;
      value_scales[i / 2][i % 2] = 1;
#pragma unroll
      for (int c = 0; c < S::kValueSteps; ++c) values[i][c] = {};
    }
  }

  // Turns scores into the weights of the values, and returns whether one of them is too large.
  // `factor` takes a score to base 2.
  DEVICE bool weigh(const Floats4 (&scores)[2], float factor, Floats4 (&weights)[2],
                    float (&added)[2]) const {
    float largest = 0;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int half = i / 4, row = i / 2 % 2;
      const float share = fast_exp2(fmaf(scores[half][i % 4], factor, -base[row]));
      added[row] = half == 0 && i % 2 == 0 ? share : added[row] + share;
      weights[half][i % 4] = kIsFp8 ? share * value_scales[half][i % 2] : share;
      largest = fmaxf(largest, weights[half][i % 4]);
    }
    return (kIsFp8 ? largest : fmaxf(added[0], added[1])) > kLargestWeight;
  }

  // Raises each row's base until its largest weight is at most 1.
  DEVICE void raise_base(const Floats4 (&scores)[2], float factor) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      float top = base[row];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float log_scale = kIsFp8 ? log2f(value_scales[i / 2][i % 2]) : 0;
        top = fmaxf(top, scores[i / 2][2 * row + i % 2] * factor + log_scale);
      }
      top = warp_reduce(top, Max{}, 4);
      const float shrink = fast_exp2(base[row] - top);
      base[row] = top;
      sums[row] *= shrink;
#pragma unroll
      for (int i = 0; i < S::kValueSteps * kVector; ++i) {
        output[i / kVector][i % kVector][2 * row] *= shrink;
        output[i / kVector][i % kVector][2 * row + 1] *= shrink;
      }
    }
  }

  // Returns one dimension of the lane's tokens `token` and `token + 1`, as a pair.
  DEVICE uint32_t value_pair(int token, int c, int dimension) const {
    const Cells &first = values[token][c], &second = values[token + 1][c];
    if constexpr (kIsFp8) {
      const int word = dimension / 4;
      const uint32_t codes =
          __byte_perm(first[word], second[word], dimension / 2 % 2 ? 0x7362 : 0x5140);
      return dimension % 2 ? widen_fp8_pair<2>(codes) : widen_fp8_pair<0>(codes);
    } else {
      const int word = dimension / 2;
      return __byte_perm(first[word], second[word], dimension % 2 ? 0x7632 : 0x5410);
    }
  }

  DEVICE void accumulate(const Floats4 (&scores)[2], float factor) {
    Floats4 weights[2];
    float added[2];
    if (warp_any(weigh(scores, factor, weights, added))) {
      raise_base(scores, factor);
      weigh(scores, factor, weights, added);
    }
    sums[0] += added[0], sums[1] += added[1];
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      pairs[i] = pack_pair<kType>(weights[i / 2][i % 2 * 2], weights[i / 2][i % 2 * 2 + 1]);
    }
#pragma unroll
    for (int i = 0; i < S::kValueSteps * kVector; ++i) {
      const int c = i / kVector, dimension = i % kVector;
      mma<kType>(output[c][dimension], pairs[0], pairs[1], pairs[2], pairs[3],
                 value_pair(0, c, dimension), value_pair(2, c, dimension));
    }
  }

  DEVICE void publish(typename S::Shared& shared) const {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      store_shared(shared.softmax[warp_index()][row][lane_index()],
                   {base[row], warp_reduce(sums[row], Sum{}, 4)});
    }
#pragma unroll
    for (int v = 0; v < S::kOutputVectors; ++v) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        Floats4 part;
#pragma unroll
        for (int i = 0; i < 4; ++i) part[i] = output[v / 4][half * 4 + i][v % 4] * kCellFactor;
        store_shared(shared.outputs[warp_index()][v][half][lane_index()], part);
      }
    }
  }
};

template <class S>
DEVICE void add_up_slices(Floats4 (&scores)[2], Floats4 (&cells)[kWarps][2][kLanes]) {
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    store_shared(cells[warp_index()][half][lane_index()], scores[half]);
    scores[half] = {};
  }
  __syncthreads();
  const int first_warp = warp_index() / S::kSliceWarps * S::kSliceWarps;
#pragma unroll
  for (int i = 0; i < S::kSliceWarps * 2; ++i) {
    const Floats4 part = load_shared(cells[first_warp + i / 2][i % 2][lane_index()]);
#pragma unroll
    for (int j = 0; j < 4; ++j) scores[i % 2][j] += part[j];
  }
}

struct Merged {
  Floats8 output;
  float log_sum;
};

// Returns output vector `v` of this warp's slice, summed over the warps that took its pages. `sink`
// is one more score in base 2, which has no value.
template <class S>
DEVICE Merged merge_warps(const typename S::Shared& shared, int v, float sink) {
  const int row = v / 2 % 2;
  float top = sink;
  for (int warp = warp_index() % S::kSliceWarps; warp < kWarps; warp += S::kSliceWarps) {
    top = fmaxf(top, load_shared(shared.softmax[warp][row][lane_index()])[0]);
  }
  Floats8 output = {};
  float sum = exp2f(sink - top);
  for (int warp = warp_index() % S::kSliceWarps; warp < kWarps; warp += S::kSliceWarps) {
    const auto softmax = load_shared(shared.softmax[warp][row][lane_index()]);
    const float weight = exp2f(softmax[0] - top);
    sum += weight * softmax[1];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const Floats4 part = load_shared(shared.outputs[warp][v][half][lane_index()]);
#pragma unroll
      for (int i = 0; i < 4; ++i) output[half * 4 + i] += weight * part[i];
    }
  }
  const float inverse = sum == 0 ? 0 : 1 / sum;
#pragma unroll
  for (int i = 0; i < kVector; ++i) output[i] *= inverse;
  return {output, top + log2f(sum)};
}

// The grid is [item][kv head]. Every warp works out the plan for itself, which is cheaper than a
// launch to do it once. `kType` is that of the products.
template <Type kType, int kHeadSize, bool kIsFp8>
__global__ void __launch_bounds__(kThreads, 2)
    attend_kernel(Matrix out, Matrix qkv, Attention layer, Cache cache, Batch batch, Plan plan,
                  Partials partials) {
  wait_for_earlier_kernels();
  using S = Shape<kHeadSize>;
  const int64_t all_pages = count_pages(plan, kTileRows, layer, batch);
  const int64_t even_share = min(ceil_div<int64_t>(all_pages, plan.target), int64_t{1} << 30);
  const int split_pages = max(kMinSplitPages, static_cast<int>(even_share));
  // Rounding the splits up gives items of more even size.
  const Item item = find_item(blockIdx.x, plan, kTileRows, layer, batch,
                              [&](int pages) { return ceil_div(pages, split_pages); });
  if (item.sequence < 0) return;
  auto& shared = shared_memory<typename S::Shared>();
  const int g = lane_index() / 4, t = lane_index() % 4;
  const int kv_head = blockIdx.y, group = layer.heads / layer.kv_heads;
  const int page_warp = warp_index() / S::kSliceWarps;
  const int slice_start = warp_index() % S::kSliceWarps * S::kSlice;

  const WorkItem work = work_of(item, kTileRows, kBlockTokens, layer, batch);
  const TileRows& rows = work.rows;
  if (item.split == 0 && kv_head == 0 && warp_index() == 0) {
    write_partitions(item, rows, kTileRows, layer, partials);
  }
  const int end = min(work.keys.end, work.split.end);
  const Range seen{work.keys.begin, end};
  const Range common{work.keys.common_begin, min(work.keys.common_end, end)};

  Slice<kType, kHeadSize, kIsFp8> slice;
  Range own_ranges[2];
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    const int row = rows.at(r * 8 + g);
    const uint16_t* query = row_of<uint16_t>(qkv, rows.first_token + row / group) +
                            (kv_head * group + row % group) * kHeadSize + slice_start;
#pragma unroll
    for (int s = 0; s < S::kKeySteps; ++s) {
      const Words words = load<Words>(query + s * 32 + t * kVector);
      slice.queries[r][s] = kIsFp8 ? pack(kType, unpack(qkv.type, words)) : words;
    }
    own_ranges[r] = range_of(rows, r * 8 + g, layer, batch);
    own_ranges[r].end = min(own_ranges[r].end, end);
  }

  // The next page's keys and values are asked for as soon as their registers are free, and its
  // address a page earlier still. Past the end, the last page is read again and masked.
  constexpr int kStride = S::kPageWarps * kBlockTokens;
  const int* table = row_of<int>(cache.table, work.split.table_row);
  const auto keys_at = [&](int start) {
    const int block = table[static_cast<uint32_t>(min(start, end - 1)) / kBlockTokens];
    return Page::in(cache.blocks + block * cache.block_stride, kv_head, kHeadSize, kIsFp8).cells;
  };
  const int to_values = layer.kv_heads * Page::bytes(kHeadSize, kIsFp8);
  const float factor = layer.scale * kLog2E * slice.kCellFactor;
  int start = work.split.begin + page_warp * kBlockTokens;
  char* next = keys_at(start);
  slice.load_keys(next);
  slice.load_values(next + to_values);
  next = keys_at(start + kStride);
  // Warps that share barriers make the same number of rounds.
  const int stop = end + (S::kSliceWarps > 1 ? page_warp * kBlockTokens : 0);
#pragma unroll 1
  for (int round = 0; start < stop; ++round, start += kStride) {
    Floats4 scores[2];
    slice.score(scores);
    slice.load_keys(next);
    char* after_next = keys_at(start + 2 * kStride);
    if constexpr (S::kSliceWarps > 1) add_up_slices<S>(scores, shared.scores[round % 2]);
    if (start < common.begin || start + kBlockTokens > common.end) {
      slice.mask(scores, start, seen, own_ranges);
    }
    slice.accumulate(scores, factor);
    slice.load_values(next + to_values);
    next = after_next;
  }

  slice.publish(shared);
  __syncthreads();
  for (int v = page_warp; v < S::kOutputVectors; v += S::kPageWarps) {
    const int tile_row = v / 2 % 2 * 8 + g, row = rows.first + tile_row;
    const int head = kv_head * group + row % group;
    const float sink = layer.sinks && item.split == 0 ? layer.sinks[head] * kLog2E : -INFINITY;
    const Merged merged = merge_warps<S>(shared, v, sink);
    const int dimension = slice_start + v / 4 * 64 + t * 16 + v % 2 * kVector;
    if (row >= rows.all || dimension >= kHeadSize) continue;
    if (work.split.slot < 0) {
      uint16_t* target = row_of<uint16_t>(out, rows.first_token + row / group);
      store(target + head * kHeadSize + dimension, pack(kIsFp8 ? out.type : kType, merged.output));
    } else {
      const int partial = (work.split.slot * layer.kv_heads + kv_head) * kTileRows + tile_row;
      store(partials.outputs + partial * kHeadSize + dimension, merged.output);
      if (dimension == 0) partials.log_sums[partial] = merged.log_sum;
    }
  }
}

// Joins the splits of the first `tokens` tokens, and clears padding. A warp takes 64 dimensions of
// a token's head: eight lanes span them, and four such teams share the splits.
__global__ void __launch_bounds__(kThreads)
    merge_splits_kernel(Matrix out, Attention layer, Batch batch, int tokens, Partials partials) {
  follow_earlier_kernels();
  constexpr int kTeams = 4;
  const int token = blockIdx.x;
  const int part = blockIdx.y * kWarps + warp_index(), parts = ceil_div(layer.head_size, 64);
  const int head = part / parts, team = lane_index() / 8;
  // At a head size of 96, spare lanes repeat the head's first dimensions.
  const int spanned = part % parts * 64 + lane_index() % 8 * kVector;
  const int dimension = spanned % layer.head_size;
  if (head >= layer.heads) return;
  Floats8 output = {};
  if (batch.token_rows[token] >= 0) {
    if (token >= tokens) return;
    const Partition partition = partials.partitions[token];
    if (partition.splits == 1) return;
    const int group = layer.heads / layer.kv_heads;
    const int row = partition.first_row + head % group;
    const int rows = partition.tile_rows, stride = layer.kv_heads * rows;
    const int slot = partition.first_slot + row / rows * partition.splits;
    const int first = slot * stride + head / group * rows + row % rows;

    float top = -INFINITY;
    for (int split = lane_index(); split < partition.splits; split += kLanes) {
      top = fmaxf(top, partials.log_sums[first + split * stride]);
    }
    top = warp_reduce(top, Max{});
    float sum = 0;
#pragma unroll 4
    for (int split = team; split < partition.splits; split += kTeams) {
      const int partial = first + split * stride;
      const float weight = exp2f(partials.log_sums[partial] - top);
      const auto values = load<Floats8>(partials.outputs + partial * layer.head_size + dimension);
      sum += weight;
#pragma unroll
      for (int i = 0; i < kVector; ++i) output[i] += weight * values[i];
    }
    const auto over_teams = [](float value) {
      value += shuffle_xor(value, 8);
      return value + shuffle_xor(value, 16);
    };
    const float inverse = 1 / over_teams(sum);
#pragma unroll
    for (int i = 0; i < kVector; ++i) output[i] = over_teams(output[i]) * inverse;
  }
  if (team > 0 || spanned >= layer.head_size) return;
  store_vector(out, token, head * layer.head_size + dimension, output);
}

}  // namespace

void attend(const Context& context, Matrix out, Matrix qkv, Attention layer, Cache cache,
            Batch batch, int tokens, ChunkTiles tiles) {
  require_attention(layer, cache);
  require_vectors(out, qkv);
  require(is_16_bit(out) && out.type == qkv.type && out.rows == qkv.rows && tokens <= out.rows &&
              out.width == layer.heads * layer.head_size && qkv.width >= out.width,
          "attend: the shapes do not fit the layer");
  require(layer.scale > 0, "attend: the scale must be positive");

  const Division division = divide(context, layer, batch, tokens, tiles);
  const Plan& plan = division.paged;
  const int own_tokens = std::min<int64_t>(tokens, int64_t{plan.most_tokens} * batch.sequences);
  const int items = most_tiles(layer, own_tokens, batch.sequences, kTileRows) + plan.target;
  specialize(out.type, layer, [&](auto type, auto size, auto is_fp8) {
    constexpr int kHeadSize = decltype(size)::value;
    constexpr bool kIsFp8 = decltype(is_fp8)::value;
    constexpr Type kProducts = kIsFp8 ? Type::kFloat16 : decltype(type)::value;
    launch("attend", attend_kernel<kProducts, kHeadSize, kIsFp8>, context,
           dim3(tokens > 0 ? items : 0, layer.kv_heads), kThreads,
           sizeof(typename Shape<kHeadSize>::Shared), out, qkv, layer, cache, batch, plan,
           division.partials);
  });
  launch("merge_splits", merge_splits_kernel, context,
         dim3(out.rows, ceil_div(layer.heads * ceil_div(layer.head_size, 64), kWarps)), kThreads, 0,
         out, layer, batch, tokens, division.partials);
}

}  // namespace appliance
