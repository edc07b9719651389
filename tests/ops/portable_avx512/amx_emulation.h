// AMX's tile instructions in plain C++, after the pseudocode in Intel's manual. Where the processor
// would fault, the program aborts. Include it after immintrin.h.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace amx_emulation {

constexpr int kTiles = 8, kMaxRows = 16, kMaxRowBytes = 64;

struct Tile {
  int rows, row_bytes;
  uint32_t words[kMaxRows][kMaxRowBytes / 4];
};

// Each thread has registers of its own, and none has any rows until they are configured.
inline thread_local Tile tiles[kTiles];

inline void require(bool condition) {
  if (!condition) std::abort();
}

inline Tile& tile(int number) {
  require(number < kTiles && tiles[number].rows > 0);
  return tiles[number];
}

inline void release() { std::memset(tiles, 0, sizeof tiles); }

inline void configure(const void* config) {
  const auto* bytes = static_cast<const uint8_t*>(config);
  require(bytes[0] == 1);  // the palette
  for (int i = 1; i < 16; ++i) require(bytes[i] == 0);
  release();
  for (int i = 0; i < 16; ++i) {
    const int row_bytes = bytes[16 + 2 * i] | bytes[17 + 2 * i] << 8, rows = bytes[48 + i];
    require(rows <= kMaxRows * (i < kTiles) && row_bytes <= kMaxRowBytes && !rows == !row_bytes);
    if (i < kTiles) tiles[i].rows = rows, tiles[i].row_bytes = row_bytes;
  }
}

inline void load(Tile& target, const void* source, long stride) {
  for (int row = 0; row < target.rows; ++row) {
    std::memcpy(target.words[row], static_cast<const char*>(source) + row * stride,
                target.row_bytes);
  }
}

inline void store(const Tile& source, void* target, long stride) {
  for (int row = 0; row < source.rows; ++row) {
    std::memcpy(static_cast<char*>(target) + row * stride, source.words[row], source.row_bytes);
  }
}

// Subnormal inputs count as zeros.
inline float half_of(uint32_t pair, int odd) {
  const float value = std::bit_cast<float>(odd ? pair & 0xffff0000 : pair << 16);
  return std::fpclassify(value) == FP_SUBNORMAL ? 0 : value;
}

inline void multiply(Tile& sums, const Tile& a, const Tile& b) {
  require(&sums != &a && &sums != &b && &a != &b);
  require(sums.rows == a.rows && sums.row_bytes == b.row_bytes && a.row_bytes == 4 * b.rows);
  for (int m = 0; m < sums.rows; ++m) {
    for (int n = 0; n < sums.row_bytes / 4; ++n) {
      float parts[2] = {};
      for (int k = 0; k < b.rows; ++k) {
        for (int odd = 0; odd < 2; ++odd) {
          parts[odd] += half_of(a.words[m][k], odd) * half_of(b.words[k][n], odd);
        }
      }
      const float sum = std::bit_cast<float>(sums.words[m][n]) + (parts[0] + parts[1]);
      sums.words[m][n] = std::bit_cast<uint32_t>(sum);
    }
  }
}

}  // namespace amx_emulation

#undef _tile_zero
#undef _tile_loadd
#undef _tile_stored
#undef _tile_dpbf16ps
#define _tile_loadconfig amx_emulation::configure
#define _tile_release amx_emulation::release
#define _tile_zero(t) \
  std::memset(amx_emulation::tile(t).words, 0, sizeof amx_emulation::tile(t).words)
#define _tile_loadd(t, source, stride) amx_emulation::load(amx_emulation::tile(t), source, stride)
#define _tile_stored(t, target, stride) amx_emulation::store(amx_emulation::tile(t), target, stride)
#define _tile_dpbf16ps(c, a, b) \
  amx_emulation::multiply(amx_emulation::tile(c), amx_emulation::tile(a), amx_emulation::tile(b))
