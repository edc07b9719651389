// The matmul kernel for bfloat16 weights on AMX. matmul_tiles.h says what a kernel is.
//
// One instruction multiplies a chunk of 16 rows by one vector's 16 outputs. It treats each row
// alike, so even a single row goes through it: another instruction would round differently, and a
// result would then depend on its batch. The rows past R hold whatever follows in memory, and their
// sums are ignored.
//
// Registers 0 to 3 hold sums, 4 and 5 activations, and 6 and 7 weights.
#pragma once

#include "amx.h"
#include "matmul_tiles.h"

#ifdef __AMX_BF16__
namespace cpu {

template <Restoring kRestoring>
struct AmxKernel {
  static constexpr int kTileVectors = 4 * kTileRows;
  using Chunk = Bf16Kernel<kRestoring>::Chunk;
  using Weights = Words[kChunk / 2][2];  // of one chunk and strip, by pair of inputs and vector

  static INLINE void convert(Chunk& chunk, const float* x) {
    Bf16Kernel<kRestoring>::convert(chunk, x);
  }

  template <int R, int S>
  static void multiply(const Tile& tile) {
    multiply_rows<(R > kTileRows), S>(tile, R);
  }

  // Sums 2 and 3 are for the second 16 rows if `kTall`, and otherwise for the second strip.
  template <bool kTall, int S>
  __attribute__((noinline)) static void multiply_rows(const Tile& tile, int rows) {
    static_assert(!kTall || S == 1);
    constexpr bool kRestores = kRestoring != Restoring::kUseKept;
    constexpr int kRecentChunks = 4;
    Weights recent[kRecentChunks][S];
    const auto weights = [&](int chunk, int s) -> Weights& {
      if constexpr (kRestoring == Restoring::kUse) return recent[chunk % kRecentChunks][s];
      return reinterpret_cast<Weights*>(tile.kept)[chunk];
    };
    Bf16Streams<S, kRestoring> streams(tile);
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
    // Restoring runs a chunk ahead, since a tile load has to wait for recent stores to its memory.
    for (int chunk = -1; chunk < tile.group_chunks; ++chunk) {
      for (int pair = 0; chunk + 1 < tile.group_chunks && pair < kChunk / 2; pair += 2) {
        UNROLL for (int i = 0; i < 2 * S * kRestores; ++i) {
          streams.read(weights(chunk + 1, i / 2)[pair + i % 2], i / 2, i % 2);
        }
        streams.advance();
      }
      if (chunk < 0) continue;
      const Chunk* x = static_cast<const Chunk*>(tile.x) + chunk * rows;
      memory_barrier();
      _tile_loadd(4, x, sizeof(Chunk));
      load_weights(weights(chunk, 0));
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      if constexpr (kTall) {
        _tile_loadd(5, x + kTileRows, sizeof(Chunk));
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      } else if constexpr (S == 2) {
        load_weights(weights(chunk, 1));
        _tile_dpbf16ps(2, 4, 6);
        _tile_dpbf16ps(3, 4, 7);
      }
      memory_barrier();
    }
    constexpr int kRowBytes = 2 * S * sizeof(Vec);
    _tile_stored(0, tile.sums, kRowBytes);
    _tile_stored(1, tile.sums + 1, kRowBytes);
    if constexpr (kTall || S == 2) {
      Vec* const second = tile.sums + (kTall ? 2 * kTileRows : 2);
      _tile_stored(2, second, kRowBytes);
      _tile_stored(3, second + 1, kRowBytes);
    }
    memory_barrier();
  }

  static INLINE void load_weights(const Weights& weights) {
    _tile_loadd(6, &weights[0][0], sizeof weights[0]);
    _tile_loadd(7, &weights[0][1], sizeof weights[0]);
  }
};

}  // namespace cpu
#endif
