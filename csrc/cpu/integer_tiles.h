// The matmul kernels that round activations to int8. matmul_tiles.h says what a kernel is.
#pragma once

#include "matmul_tiles.h"

namespace cpu {

struct Rounded {
  float scale;    // NaN if any input is not finite
  int32_t total;  // of the codes
};

template <int kCount>
INLINE Rounded round_to_bytes(int8_t* codes, const float* x) {
  Vec largest{}, poison{};
  UNROLL for (int i = 0; i < kCount; i += kLanes) {
    largest = vmax(vabs(load(x + i)), largest);
    poison += load(x + i) * 0.0f;
  }
  const float scale = lane_max(largest) / 127;
  const float inverse = scale > std::numeric_limits<float>::min() ? 1 / scale : 0;
  Ints total{};
  UNROLL for (int i = 0; i < kCount; i += kLanes) {
    const Ints rounded = round_to_int(load(x + i) * inverse);
    store_bytes(codes + i, rounded);
    total += rounded;
  }
  if (any(poison != poison)) return {std::numeric_limits<float>::quiet_NaN(), 0};
  return {scale, lane_sum(total)};
}

// Adds the products of the next kCount weights of each output to `dots`. `codes(r)` points at row
// r.
template <Format F, int kCount, int R, int S, class Codes>
INLINE void add_dots(Ints (&dots)[R][2 * S], Codes codes, Streams<S>& streams) {
  constexpr int kQuads = 8 / weight_bits(F);  // runs of four inputs in a step
  const Words levels = repeat_16_bytes(kFp4Levels);
  UNROLL for (int input = 0; input < kCount; input += 4 * kQuads) {
    UNROLL for (int quad = 0; quad < kQuads; ++quad) {
      Words weights[2 * S];
      UNROLL for (int v = 0; v < 2 * S; ++v) {
        weights[v] = load<Words>(streams.at(v, sizeof(Words)));
        if constexpr (kQuads == 2) weights[v] = weights[v] >> 4 * quad & 0x0f0f0f0fu;
        if constexpr (is_fp4(F)) weights[v] = look_up_bytes(levels, weights[v]);
      }
      UNROLL for (int r = 0; r < R; ++r) {
        const Ints bytes = splat_int(load<int32_t>(codes(r) + input + 4 * quad));
        UNROLL for (int v = 0; v < 2 * S; ++v) {
          dots[r][v] = kQuads == 2 ? dot_int4(dots[r][v], weights[v], bytes)
                                   : dot_int8(dots[r][v], weights[v], bytes);
          dots[r][v] = pinned(dots[r][v]);
        }
      }
    }
    streams.template advance<2 * sizeof(Words)>();
  }
}

// Multiplies by integer weights. Activations have a scale for every chunk.
template <Format F>
struct IntegerKernel {
  static constexpr int kTileVectors = kIntAccumulators;
  // Stored weights exceed the real ones by kExcess, or in kInt4Zeros by that times their zero
  // point.
  static constexpr int kExcess = F == Format::kInt8   ? kInt8Bias
                                 : F == Format::kInt4 ? kInt4Zero
                                                      : 1;

  struct Chunk {
    int8_t codes[kChunk];
    float scale;
    int32_t correction;  // -kExcess * the sum of the codes
  };

  static INLINE void convert(Chunk& chunk, const float* x) {
    const auto [scale, total] = round_to_bytes<kChunk>(chunk.codes, x);
    chunk.scale = scale;
    chunk.correction = -kExcess * total;
  }

  template <int R, int S>
  static void multiply(const Tile& tile) {
    Streams<S> streams(tile);
    const Chunk* x = static_cast<const Chunk*>(tile.x);
    // The integer sums fill the registers, so the float ones stay in memory.
    Vec* const sums = tile.sums;
    UNROLL for (int i = 0; i < R * 2 * S; ++i) sums[i] = Vec{};
    for (int group = 0; group < tile.groups; ++group) {
      const Streams<S> header = streams;
      streams.template advance<header_bytes(F)>();
      for (int chunk = 0; chunk < tile.group_chunks; ++chunk, x += R) {
        Ints dots[R][2 * S];
        UNROLL for (int r = 0; r < R; ++r) {
          const Ints start = splat_int(F == Format::kInt8 && kInt8Bias ? x[r].correction : 0);
          UNROLL for (int v = 0; v < 2 * S; ++v) dots[r][v] = start;
        }
        add_dots<F, kChunk, R>(dots, [&](int r) { return x[r].codes; }, streams);
        UNROLL for (int v = 0; v < 2 * S; ++v) {
          const uint8_t* scales = header.at(v, kHalfVectorBytes);
          const Vec scale = load_half(scales);
          UNROLL for (int r = 0; r < R; ++r) {
            Vec dot;
            if constexpr (F == Format::kInt4Zeros) {
              const Vec zeros = load_half(scales + 2 * kHalfVectorBytes);
              dot = fma(zeros, splat(x[r].correction), to_float(widen_int4(dots[r][v])));
            } else if constexpr (F == Format::kInt4) {
              dot = to_float(widen_int4(dots[r][v]) + x[r].correction);
            } else {
              dot = to_float(dots[r][v]);
            }
            add_scaled(sums[r * 2 * S + v], dot, scale * x[r].scale);
          }
        }
      }
    }
  }
};

// Multiplies by FP4 weights, which become integers in registers. Activations have a scale for every
// group.
template <Format F>
struct Fp4Kernel {
  static constexpr int kTileVectors = kIntAccumulators;
  static constexpr int kGroup = F == Format::kNvFp4 ? 16 : 32;

  struct Group {
    int8_t codes[kGroup];
    float scale;
    int32_t start;  // -kFp4Zero * the sum of the codes, in the form that `dot_int4` adds to
  };
  using Chunk = Group[kChunk / kGroup];

  static INLINE void convert(Chunk& chunk, const float* x) {
    for (Group& group : chunk) {
      group.scale = round_to_bytes<kGroup>(group.codes, x).scale * fp4_factor(F);
      Ints start{};
      UNROLL for (int i = 0; i < kGroup; i += 4) {
        const Ints bytes = splat_int(load<int32_t>(group.codes + i));
        start = dot_int4(start, Words{} + kFp4Zero * 0x01010101u, bytes);
      }
      group.start = negate_int4(start)[0];
      x += kGroup;
    }
  }

  template <int R, int S>
  static void multiply(const Tile& tile) {
    Streams<S> streams(tile);
    const Chunk* x = static_cast<const Chunk*>(tile.x);
    Vec* const sums = tile.sums;
    UNROLL for (int i = 0; i < R * 2 * S; ++i) sums[i] = Vec{};
    for (int left = tile.groups; left > 0; left -= kChunk / kGroup, x += R) {
      _Pragma("GCC unroll 1") for (int group = 0; group < kChunk / kGroup; ++group) {
        const Streams<S> header = streams;
        streams.template advance<header_bytes(F)>();
        Ints dots[R][2 * S];
        UNROLL for (int r = 0; r < R; ++r) {
          UNROLL for (int v = 0; v < 2 * S; ++v) dots[r][v] = splat_int(x[r][group].start);
        }
        add_dots<F, kGroup, R>(dots, [&](int r) { return x[r][group].codes; }, streams);
        UNROLL for (int v = 0; v < 2 * S; ++v) {
          const Vec scale = load_fp4_scales(F, header.at(v, kLanes));
          UNROLL for (int r = 0; r < R; ++r) {
            add_scaled(sums[r * 2 * S + v], to_float(widen_int4(dots[r][v])),
                       scale * x[r][group].scale);
          }
        }
      }
    }
  }
};

}  // namespace cpu
