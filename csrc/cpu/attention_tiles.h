// Attention of a few queries over one segment of one KV head.
//
// Segments are cut at fixed positions. A query's result for a segment depends on nothing but the
// query and the keys that it sees: those that only its neighbours in the tile see weigh exactly 0.
#pragma once

#include <algorithm>

#include "attention.h"

namespace cpu {

constexpr int kSegmentTokens = 256;
constexpr int kSegmentBlocks = kSegmentTokens / kBlockTokens;
constexpr int kTileQueries = 6;
constexpr int kTileVectors = kAccumulators / kTileQueries;
constexpr int kTileLanes = kTileVectors * kLanes;
static_assert(kTileLanes % kBlockTokens == 0 && kSegmentTokens % kTileLanes == 0);

// A softmax over some keys that has not been divided yet: a header, then head_size weighted sums.
struct Partial {
  static constexpr int kHeaderFloats = kCacheLine / sizeof(float);
  static constexpr int floats(int head_size) { return kHeaderFloats + head_size; }

  float* data;
  float& highest() const { return data[0]; }
  float& mass() const { return data[1]; }  // 0: it has seen no key
  float* sums() const { return data + kHeaderFloats; }
};

struct Segment {
  // By block. An entry that no query of the task sees repeats one that some query does.
  const Half* keys[kSegmentBlocks];
  // What to prefetch while each block's values are read: keys that come next.
  const Half* next[kSegmentBlocks];
};

struct QueryTile {
  const float* queries;  // [head_size][R], scaled
  int head_size;
  int begin[kTileQueries], end[kTileQueries];  // the keys that each sees, counted in the segment
  float* partials;                             // the result: R of them
};

using Weights = float[kSegmentTokens];

// Raw scores for kTileLanes keys from `first` on. Prefetches the values of the same blocks.
template <int R>
INLINE void score(Weights* scores, const QueryTile& tile, const Segment& segment, int first) {
  const Half* keys[kTileVectors];
  UNROLL for (int v = 0; v < kTileVectors; ++v) {
    const int key = first + v * kLanes;
    keys[v] = segment.keys[key / kBlockTokens] + v * kLanes % kBlockTokens;
  }
  const int64_t size = tile.head_size;
  Vec sums[R][kTileVectors] = {};
  for (int64_t pair = 0; pair < size; pair += 2) {
    UNROLL for (int v = 0; v < kTileVectors; v += kBlockTokens / kLanes) {
      __builtin_prefetch(keys[v] + (size + pair) * kBlockTokens, 0, 2);
    }
    UNROLL for (int64_t d = pair; d < pair + 2; ++d) {
      Vec column[kTileVectors];
      UNROLL for (int v = 0; v < kTileVectors; ++v) {
        column[v] = load_half(keys[v] + d * kBlockTokens);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Vec query = splat(tile.queries[d * R + r]);
        UNROLL for (int v = 0; v < kTileVectors; ++v) {
          sums[r][v] = fma(query, column[v], sums[r][v]);
        }
      }
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < kTileVectors; ++v) store(scores[r] + first + v * kLanes, sums[r][v]);
  }
}

// Turns the scores from `first` to `last` into weights. Only those from `begin` to `end` count.
inline void weigh(Weights scores, int first, int last, int begin, int end, Partial partial) {
  Vec highest = splat(-kInfinity);
  for (int key = first; key < last; key += kLanes) {
    Vec score = load(scores + key);
    if (key < begin || key + kLanes > end) {
      const Ints keys = lane_indices() + key;
      score = (keys >= begin) & (keys < end) ? score : splat(-kInfinity);
      store(scores + key, score);
    }
    highest = vmax(score, highest);
  }
  const float reference = begin < end ? lane_max(highest) : 0;
  Vec mass{};
  for (int key = first; key < last; key += kLanes) {
    const Vec weight = vexp(load(scores + key) - reference);
    store(scores + key, weight);
    mass += weight;
  }
  partial.highest() = reference;
  partial.mass() = lane_sum(mass);
}

// V vectors of the weighted sum of values, from element `offset` of the head on.
template <int R, int V>
INLINE void gather(const Weights* weights, const QueryTile& tile, const Segment& segment, int begin,
                   int end, int offset) {
  const int64_t size = tile.head_size;
  Vec sums[R][V] = {};
  for (int key = begin; key < end;) {
    const int block = key / kBlockTokens, stop = std::min(end, (block + 1) * kBlockTokens);
    const int64_t at = key % kBlockTokens * size + offset;
    const Half* values = segment.keys[block] + kBlockTokens * size + at;
    const Half* next = segment.next[block] + at;
    for (; key < stop; ++key, values += size, next += size) {
      Vec value[V];
      UNROLL for (int v = 0; v < V; ++v) {
        if (v * kLanes * sizeof(Half) % kCacheLine == 0)
          __builtin_prefetch(next + v * kLanes, 0, 2);
        value[v] = load_half(values + v * kLanes);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Vec weight = splat(weights[r][key]);
        UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(weight, value[v], sums[r][v]);
      }
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    float* target = Partial{tile.partials + r * Partial::floats(size)}.sums() + offset;
    UNROLL for (int v = 0; v < V; ++v) store(target + v * kLanes, sums[r][v]);
  }
}

// The queries are in the order of their positions, so `begin` and `end` never fall.
template <int R>
void attend_tile(const QueryTile& tile, const Segment& segment) {
  alignas(kCacheLine) Weights weights[R];
  const int begin = tile.begin[0], end = tile.end[R - 1];
  const int first = begin / kTileLanes * kTileLanes;
  for (int key = first; key < end; key += kTileLanes) score<R>(weights, tile, segment, key);
  for (int r = 0; r < R; ++r) {
    const Partial partial{tile.partials + r * Partial::floats(tile.head_size)};
    weigh(weights[r], first, end, tile.begin[r], tile.end[r], partial);
  }
  int offset = 0;
  for (; offset + kTileLanes <= tile.head_size; offset += kTileLanes) {
    gather<R, kTileVectors>(weights, tile, segment, begin, end, offset);
  }
  if (offset < tile.head_size)
    gather<R, kTileVectors / 2>(weights, tile, segment, begin, end, offset);
}

}  // namespace cpu
