// The few instructions of Intel's AMX that the kernels use.
//
// AMX has eight tile registers, which we set up as 16 rows of 64 bytes each. The intrinsics are
// macros that need literal register numbers. GCC's do not tell the compiler that they access
// memory, so code that uses them needs `memory_barrier`.
#pragma once

#include "vec.h"

#ifdef __AMX_BF16__
namespace cpu {

constexpr int kTileRows = 16;

// Sets up the calling thread's tile registers, and releases them at the end of the scope. torch may
// use the same thread's registers in between, with a setup of its own.
class TileRegisters {
 public:
  TileRegisters() {
    alignas(kCacheLine) static constexpr Config kConfig{};
    _tile_loadconfig(&kConfig);
  }
  ~TileRegisters() { _tile_release(); }

 private:
  struct Config {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
    uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
  };
  static_assert(sizeof(Config) == 64);
};

}  // namespace cpu
#endif
