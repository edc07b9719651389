// The matmul kernel for FP8 weights on processors with a fast bfloat16 dot product.
//
// Every E4M3 value is also a bfloat16 value, so two byte lookups widen the weights with no loss.
// Activations are rounded to bfloat16, and each group's scale multiplies that group's sum.
#pragma once

#include <array>
#include <bit>

#include "matmul_tiles.h"

#ifdef CPU_IS_ZEN
namespace cpu {

struct Fp8PairKernel {
  static constexpr int kTileVectors = 20;  // the lookup tables take five registers
  using Dot = Bf16Kernel<Restoring::kUse>;
  using Chunk = Dot::Chunk;

  // The low and the high byte of the bfloat16 value of each code that has no sign.
  static constexpr auto kBytes = [] {
    std::array<std::array<uint8_t, 128>, 2> bytes;
    for (int code = 0; code < 128; ++code) {
      const float value = code < 8 ? code : (8 + code % 8) << (code / 8 - 1);
      const uint32_t bits = std::bit_cast<uint32_t>(value * 0x1p-9f);
      bytes[0][code] = bits >> 16, bytes[1][code] = bits >> 24;
    }
    return bytes;
  }();

  static INLINE void convert(Chunk& chunk, const float* x) { Dot::convert(chunk, x); }

  template <int R, int S>
  static void multiply(const Tile& tile) {
    static_assert(S == 1);
    Streams<S> streams(tile);
    const Chunk* x = static_cast<const Chunk*>(tile.x);
    const ByteTable low_bytes(kBytes[0].data()), high_bytes(kBytes[1].data());
    UNROLL for (int i = 0; i < 2 * R; ++i) tile.sums[i] = Vec{};
    for (int group = 0; group < tile.groups; ++group) {
      const Streams<S> header = streams;
      streams.template advance<header_bytes(Format::kFp8)>();
      Vec dots[R][2] = {};
      for (int chunk = 0; chunk < tile.group_chunks; ++chunk, x += R) {
        _Pragma("GCC unroll 2") for (int input = 0; input < kChunk; input += 2) {
          const Words codes = load<Words>(streams.at(0, 0));
          const Words low = low_bytes[codes], high = high_bytes[codes] | (codes & 0x80808080);
          const Words weights[2] = {zip_bytes<0>(low, high), zip_bytes<1>(low, high)};
          UNROLL for (int r = 0; r < R; ++r) {
            const Vec pair = Dot::repeat(x[r] + input);
            UNROLL for (int v = 0; v < 2; ++v) Dot::add(dots[r][v], pair, Vec(weights[v]));
          }
          streams.template advance<sizeof(Words)>();
          memory_barrier();  // there are no registers for the next loads yet
        }
      }
      UNROLL for (int v = 0; v < 2; ++v) {
        const Vec scale = load_half(header.at(v, kHalfVectorBytes));
        UNROLL for (int r = 0; r < R; ++r) add_scaled(tile.sums[2 * r + v], dots[r][v], scale);
      }
    }
  }
};

}  // namespace cpu
#endif
