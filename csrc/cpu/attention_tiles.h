// Computes the attention of a few queries over one segment of one KV head.
//
// Segments are cut at fixed positions. A query's result for a segment depends on nothing but the
// query and the keys that it sees: those that only its neighbours in the tile see weigh exactly 0.
#pragma once

#include <algorithm>
#include <type_traits>

#include "attention.h"

namespace cpu {

constexpr int kSegmentTokens = 256;
constexpr int kSegmentBlocks = kSegmentTokens / kBlockTokens;
constexpr int kTileQueries = 6;

// A tile of R queries takes this many vectors of keys, or of elements of a value, at a time.
template <int R>
constexpr int kTileVectors = 4 * R <= kAccumulators ? 4 : 2;
template <int R>
constexpr int kTileLanes = kTileVectors<R> * kLanes;

// A Partial is the state of an online softmax over some keys: the highest score, the sum of the
// weights, and head_size weighted sums of values.
struct Partial {
  static constexpr int kHeaderFloats = kCacheLine / sizeof(float);
  static constexpr int floats(int head_size) { return kHeaderFloats + head_size; }

  float* data;
  float& highest() const { return data[0]; }
  float& mass() const { return data[1]; }  // 0: it has seen no key
  float* sums() const { return data + kHeaderFloats; }
};

struct Segment {
  // These point at each block's keys. A block that no query of the task sees repeats another.
  char* keys[kSegmentBlocks];
  // The keys and the values of each block of the segment that comes next. The first half of these
  // runs is prefetched while this segment's keys are read, and the second while its values are.
  const char* ahead[2 * kSegmentBlocks];
};

struct QueryTile {
  const float* queries;  // [head_size][R], scaled
  int head_size;
  int begin[kTileQueries], end[kTileQueries];  // the keys that each sees, counted in the segment
  float* partials;                             // the result: R of them
};

using Weights = float[kSegmentTokens];

INLINE Vec widen(const Half* cells) { return load_half(cells); }
INLINE Vec widen(const Fp8* cells) { return load_fp8(cells); }

// Applies the scales of FP8 keys (0) or values (1) to the numbers from `first` to `last`.
inline void apply_scales(Weights numbers, const Segment& segment, int head_size, int which,
                         int first, int last) {
  for (int key = first; key < last; key += kLanes) {
    const float* scales = scales_of(segment.keys[key / kBlockTokens], head_size);
    const Vec factors = load(scales + which * kBlockTokens + key % kBlockTokens) * kFp8Factor;
    store(numbers + key, load(numbers + key) * factors);
  }
}

// Computes sums[r][v] += factor(r) * vector(v), in the order that keeps the fewest registers
// waiting.
template <int R, int V, class Factor, class Vector>
INLINE void add_products(Vec (&sums)[R][V], Factor factor, Vector vector) {
  Vec held[std::min(R, V)];
  if constexpr (R < V) {
    UNROLL for (int r = 0; r < R; ++r) held[r] = splat(factor(r));
    UNROLL for (int v = 0; v < V; ++v) {
      const Vec other = vector(v);
      UNROLL for (int r = 0; r < R; ++r) sums[r][v] = pinned(fma(held[r], other, sums[r][v]));
    }
  } else {
    UNROLL for (int v = 0; v < V; ++v) held[v] = vector(v);
    UNROLL for (int r = 0; r < R; ++r) {
      const Vec other = splat(factor(r));
      UNROLL for (int v = 0; v < V; ++v) sums[r][v] = fma(other, held[v], sums[r][v]);
    }
  }
}

// Computes the raw scores for kTileLanes keys from `first` on.
template <class Cell, int R>
INLINE void score(Weights* scores, const QueryTile& tile, const Segment& segment, int first) {
  constexpr int V = kTileVectors<R>, kBlocks = kTileLanes<R> / kBlockTokens;
  static_assert(kTileLanes<R> % kBlockTokens == 0 && kSegmentBlocks % kBlocks == 0);
  const Cell *keys[kBlocks], *ahead[kBlocks];
  const float* queries = tile.queries;
  UNROLL for (int b = 0; b < kBlocks; ++b) {
    keys[b] = reinterpret_cast<const Cell*>(segment.keys[first / kBlockTokens + b]);
    // In the next tile each prefetch stream goes straight on, from a block's keys to its values.
    const int tile_index = first / kTileLanes<R>;
    ahead[b] = reinterpret_cast<const Cell*>(
        segment.ahead[2 * (tile_index / 2 * kBlocks + b) + tile_index % 2]);
  }
  const int64_t size = tile.head_size;
  Vec sums[R][V] = {};
  for (int64_t pair = 0; pair < size; pair += 2) {
    UNROLL for (const Cell* run : ahead) __builtin_prefetch(run + pair * kBlockTokens, 0, 2);
    UNROLL for (int64_t d = pair; d < pair + 2; ++d) {
      add_products(
          sums, [&](int r) { return queries[d * R + r]; },
          [&](int v) {
            const int key = v * kLanes;
            return widen(keys[key / kBlockTokens] + d * kBlockTokens + key % kBlockTokens);
          });
      memory_barrier();  // there are no registers for the next loads yet
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    UNROLL for (int v = 0; v < V; ++v) store(scores[r] + first + v * kLanes, sums[r][v]);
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

// Computes V vectors of the weighted sum of values, from element `offset` of the head on.
template <class Cell, int R, int V>
INLINE void gather(const Weights* weights, const QueryTile& tile, const Segment& segment, int begin,
                   int end, int offset) {
  const int64_t size = tile.head_size;
  Vec sums[R][V] = {};
  for (int key = begin; key < end;) {
    const int block = key / kBlockTokens, stop = std::min(end, (block + 1) * kBlockTokens);
    const Cell* values = reinterpret_cast<const Cell*>(segment.keys[block]) +
                         (kBlockTokens + key % kBlockTokens) * size + offset;
    // The prefetches go straight on, although a pass reads only a part of each value.
    const unsigned done = offset * kSegmentTokens + key * V * kLanes, run = kBlockTokens * size;
    const Cell* ahead =
        reinterpret_cast<const Cell*>(segment.ahead[kSegmentBlocks + done / run]) + done % run;
    for (; key < stop; ++key, values += size, ahead += V * kLanes) {
      UNROLL for (int at = 0; at < V * kLanes; at += kCacheLine / sizeof(Cell)) {
        __builtin_prefetch(ahead + at, 0, 2);
      }
      add_products(
          sums, [&](int r) { return weights[r][key]; },
          [&](int v) { return widen(values + v * kLanes); });
    }
  }
  UNROLL for (int r = 0; r < R; ++r) {
    float* target = Partial{tile.partials + r * Partial::floats(size)}.sums() + offset;
    UNROLL for (int v = 0; v < V; ++v) store(target + v * kLanes, sums[r][v]);
  }
}

// The queries are in the order of their positions, so `begin` and `end` never fall.
template <class Cell, int R>
void attend_tile(const QueryTile& tile, const Segment& segment) {
  alignas(kCacheLine) Weights weights[R];
  const int begin = tile.begin[0], end = tile.end[R - 1];
  const int first = begin / kTileLanes<R> * kTileLanes<R>;
  for (int key = first; key < end; key += kTileLanes<R>)
    score<Cell, R>(weights, tile, segment, key);
  for (int r = 0; r < R; ++r) {
    const Partial partial{tile.partials + r * Partial::floats(tile.head_size)};
    constexpr bool kIsFp8 = std::is_same_v<Cell, Fp8>;
    if constexpr (kIsFp8) apply_scales(weights[r], segment, tile.head_size, 0, first, end);
    weigh(weights[r], first, end, tile.begin[r], tile.end[r], partial);
    if constexpr (kIsFp8) apply_scales(weights[r], segment, tile.head_size, 1, first, end);
  }
  int offset = 0;
  for (; offset + kTileLanes<R> <= tile.head_size; offset += kTileLanes<R>) {
    gather<Cell, R, kTileVectors<R>>(weights, tile, segment, begin, end, offset);
  }
  if (offset < tile.head_size)
    gather<Cell, R, kTileVectors<R> / 2>(weights, tile, segment, begin, end, offset);
}

}  // namespace cpu
