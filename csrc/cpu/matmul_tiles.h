// The innermost loops of the matmul: R rows of activations against S strips of weights.
//
// A kernel is a `Chunk` (32 activations of one row, in the form that it multiplies), `convert`,
// which makes one, and `multiply`. Every output is summed by one lane in the order of its inputs,
// whatever R and S are. That is what makes a row's result independent of its batch.
#pragma once

#include <type_traits>

#include "bf16.h"
#include "matrix.h"

namespace cpu {

struct Tile {
  const uint8_t* weights;  // the first strip
  int64_t stream_bytes;    // from there to each further strip
  const Patch* patches;    // the matrix's
  const void* x;           // Chunk[inputs / kChunk][R]
  int groups;
  int group_chunks;
  // The first strip's prefetch pointer, and how far it moves for each line of weights that is read.
  const uint8_t* ahead;
  int ahead_step;
  Vec* kept;  // has room for two vectors per input; see `Restoring`
  Vec* sums;  // the result: [R][S][2]
};

// Reads S strips in step, and keeps the prefetches going.
template <int S>
class Streams {
 public:
  explicit Streams(const Tile& tile)
      : weights_(tile.weights),
        ahead_(tile.ahead),
        stream_bytes_(tile.stream_bytes),
        ahead_step_(tile.ahead_step) {}

  // Returns the address of vector `v` of the 2 * S, where each vector takes `vector_bytes`.
  INLINE const uint8_t* at(int v, int vector_bytes) const {
    return weights_ + v / 2 * stream_bytes_ + v % 2 * vector_bytes;
  }

  template <int kBytes>
  INLINE void advance() {
    constexpr int kLines = ceil_div(kBytes, kCacheLine);
    UNROLL for (int line = 0; line < kLines; ++line) {
      UNROLL for (int s = 0; s < S; ++s) __builtin_prefetch(ahead_ + s * stream_bytes_, 0, 2);
      ahead_ += ahead_step_ * (kBytes / kLines) / kCacheLine;
    }
    weights_ += kBytes;
  }

  // A processor's own prefetcher follows each page by itself, and has more lines in flight for
  // several pages than for one. So this pair prefetches the next kPages pages side by side, a line
  // of each at every step. It takes the place of `advance`, where a step has kPages lines.
  template <int kPages>
  INLINE void start_across_pages() {
    constexpr int kWindowBytes = kPages * kPageBytes;
    const uintptr_t within = uintptr_t(ahead_) % kWindowBytes;
    ahead_ += kWindowBytes - within + within / kPages;
  }

  template <int kPages>
  INLINE void advance_across_pages() {
    UNROLL for (int i = 0; i < S * kPages; ++i) {
      __builtin_prefetch(ahead_ + i / kPages * stream_bytes_ + i % kPages * kPageBytes, 0, 2);
    }
    ahead_ += kCacheLine;
    if (uintptr_t(ahead_) % kPageBytes < kCacheLine) ahead_ += (kPages - 1) * kPageBytes;
    weights_ += kPages * kCacheLine;
  }

 private:
  static constexpr int kPageBytes = 4096;

  const uint8_t *weights_, *ahead_;
  const int64_t stream_bytes_;
  const unsigned ahead_step_;
};

// Adds a group's scaled sum to a total that stays in memory. Without the barrier, the compiler
// keeps the totals in registers too, and then has too few for the products.
INLINE void add_scaled(Vec& total, Vec sum, Vec scale) {
  total = fma(sum, scale, total);
  memory_barrier();
}

constexpr int kHalfVectorBytes = kLanes * sizeof(Half);

// Multiplies float32 activations by float16 or float8 weights that are widened in registers.
template <Format F>
struct FloatKernel {
  static constexpr int kTileVectors = kAccumulators;
  using Chunk = float[kChunk];

  static INLINE void convert(Chunk& chunk, const float* x) { std::memcpy(chunk, x, sizeof chunk); }

  template <int R, int S>
  static void multiply(const Tile& tile) {
    constexpr int kPairBytes = 2 * kStripWidth * weight_bits(F) / 8;
    Streams<S> streams(tile);
    const Chunk* x = static_cast<const Chunk*>(tile.x);
    Vec sums[R][2 * S] = {};
    for (int group = 0; group < tile.groups; ++group) {
      Vec scales[2 * S];
      if constexpr (is_scaled(F)) {
        UNROLL for (int v = 0; v < 2 * S; ++v) {
          scales[v] = load_half(streams.at(v, kHalfVectorBytes)) * kFp8Factor;
        }
        streams.template advance<header_bytes(F)>();
      }
      for (int chunk = 0; chunk < tile.group_chunks; ++chunk, x += R) {
        _Pragma("GCC unroll 1") for (int pair = 0; pair < kChunk; pair += 2) {
          UNROLL for (int odd = 0; odd < 2; ++odd) {
            Vec weights[2 * S];
            UNROLL for (int v = 0; v < 2 * S; ++v) {
              weights[v] = widen(streams, v, odd);
              if constexpr (is_scaled(F)) weights[v] *= scales[v];
            }
            UNROLL for (int r = 0; r < R; ++r) {
              const Vec value = splat(x[r][pair + odd]);
              UNROLL for (int v = 0; v < 2 * S; ++v) sums[r][v] =
                  fma(value, weights[v], sums[r][v]);
            }
            // Keeps the compiler from hoisting the second input's loads, for which it has no room.
            memory_barrier();
          }
          streams.template advance<kPairBytes>();
        }
      }
    }
    UNROLL for (int i = 0; i < R * 2 * S; ++i) tile.sums[i] = sums[i / (2 * S)][i % (2 * S)];
  }

  template <int S>
  static INLINE Vec widen(const Streams<S>& streams, int v, int odd) {
    if constexpr (F == Format::kFp16) {
      return load_half(streams.at(v, kHalfVectorBytes) + odd * 2 * kHalfVectorBytes);
    } else {
      return load_fp8(streams.at(v, kLanes) + odd * kStripWidth);
    }
  }
};

// Restoring turns 12-bit weights back into bfloat16. Where several tiles multiply one strip, the
// first keeps the restored weights in `Tile::kept`, and the others read them there.
enum class Restoring { kUse, kUseAndKeep, kUseKept };

// Restores the bfloat16 weights of S strips, a step of four inputs at a time.
template <int S, Restoring kRestoring>
class Bf16Streams {
 public:
  INLINE explicit Bf16Streams(const Tile& tile) : streams_(tile) {
    UNROLL for (int s = 0; s < S * (kRestoring != Restoring::kUseKept); ++s) {
      readers_[s] = {streams_.at(2 * s, 0), tile.patches};
    }
    streams_.template advance<sizeof(Palette)>();
    if constexpr (kAcrossPages) streams_.template start_across_pages<kStepLines>();
  }

  // Reads the step's first or second pair of inputs in strip `s`.
  INLINE void read(Words (&weights)[2], int s, int second) {
    readers_[s].read(weights, streams_.at(2 * s, 0), pairs_, second);
  }

  INLINE void advance() {
    pairs_ += 2;
    if constexpr (kAcrossPages) {
      streams_.template advance_across_pages<kStepLines>();
    } else {
      streams_.template advance<kBf16StepBytes>();
    }
  }

 private:
  static constexpr int kStepLines = kBf16StepBytes / kCacheLine;
  static constexpr bool kAcrossPages = !kIsZen && kRestoring == Restoring::kUse && kStepLines > 1;

  Streams<S> streams_;
  Bf16Reader readers_[S];
  int pairs_ = 0;
};

// Multiplies by bfloat16 weights. In a build with a dot product instruction for them, activations
// are rounded to bfloat16 as they are on a GPU.
template <Restoring kRestoring>
struct Bf16Kernel {
  static constexpr int kTileVectors = kAccumulators;
  static constexpr int kInputsAtOnce = kHasBf16Dot ? 2 : 1;
  using Chunk = std::conditional_t<kHasBf16Dot, uint16_t, float>[kChunk];

#ifdef CPU_HAS_BF16_DOT
  static INLINE void convert(Chunk& chunk, const float* x) {
    UNROLL for (int i = 0; i < kChunk; i += kLanes) store_bf16(chunk + i, load(x + i));
  }

  static INLINE Vec operand(const Words (&pair)[2], int, int v) { return Vec(pair[v]); }

  static INLINE Vec repeat(const uint16_t* x) { return Vec(splat_int(load<int32_t>(x))); }
  static INLINE void add(Vec& sum, Vec x, Vec weights) {
    sum = dot_bf16(sum, Words(weights), Ints(x));
  }
#else
  static INLINE void convert(Chunk& chunk, const float* x) { std::memcpy(chunk, x, sizeof chunk); }

  static INLINE Vec operand(const Words (&pair)[2], int odd, int v) {
    return widen_bf16(pair[odd], v);
  }

  static INLINE Vec repeat(const float* x) { return splat(*x); }
  static INLINE void add(Vec& sum, Vec x, Vec weights) { accumulate(sum, x, weights); }
#endif

  template <int R, int S>
  static void multiply(const Tile& tile) {
    constexpr bool kRestores = kRestoring != Restoring::kUseKept;
    // This many strips share each load of activations, if there are registers for their weights.
    constexpr int kTogether = kAccumulators > 12 && 2 * R * S < kAccumulators ? S : 1;
    Bf16Streams<S, kRestoring> streams(tile);
    const Chunk* x = static_cast<const Chunk*>(tile.x);
    Vec* kept = tile.kept;
    Vec sums[R][2 * S] = {};
    for (int chunk = 0; chunk < tile.group_chunks; ++chunk, x += R) {
      _Pragma("GCC unroll 1") for (int input = 0; input < kChunk; input += 4) {
        UNROLL for (int second = 0; second < 2; ++second) {
          UNROLL for (int first = 0; first < S; first += kTogether) {
            Words pair[kTogether][2];
            UNROLL for (int s = first; s < first + kTogether * kRestores; ++s) {
              streams.read(pair[s - first], s, second);
            }
            UNROLL for (int odd = 0; odd < 2; odd += kInputsAtOnce) {
              Vec weights[2 * kTogether];
              UNROLL for (int v = 0; v < 2 * kTogether; ++v) {
                weights[v] = pinned(kRestores ? operand(pair[v / 2], odd, v % 2) : *kept++);
                if constexpr (kRestoring == Restoring::kUseAndKeep) *kept++ = weights[v];
              }
              UNROLL for (int r = 0; r < R; ++r) {
                const Vec value = repeat(x[r] + input + 2 * second + odd);
                UNROLL for (int v = 0; v < 2 * kTogether; ++v) {
                  add(sums[r][2 * first + v], value, weights[v]);
                }
              }
              memory_barrier();  // there are no registers for the next loads yet
            }
          }
        }
        streams.advance();
      }
    }
    UNROLL for (int i = 0; i < R * 2 * S; ++i) tile.sums[i] = sums[i / (2 * S)][i % (2 * S)];
  }
};

}  // namespace cpu
