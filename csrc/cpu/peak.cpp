// The loops that measure the hardware's limits. They share no code with the matmul.
#include "peak.h"

#include "amx.h"
#include "vec.h"

namespace cpu {
namespace {

constexpr int kChains = 12;  // independent sums, enough to hide the instructions' latency
constexpr int kRounds = 100'000;
constexpr int kReadAheadBytes = 2048;

template <class Sum, class Step>
int64_t add_chains(Program& program, int tasks, int products_per_lane, Step step) {
  add_tasks(program, tasks, [=](int, Worker&) {
    Sum sums[kChains] = {};
    Words input{};
    for (int round = 0; round < kRounds; ++round) {
      UNROLL for (Sum& sum : sums) {
        input = pinned(input);
        sum = pinned(step(sum, input));
      }
    }
  });
  return int64_t{2} * tasks * kRounds * kChains * kLanes * products_per_lane;
}

}  // namespace

void add_peak_read(Program& program, Table<uint8_t> memory, int streams) {
  add_tasks(program, memory.count / streams, [=](int task, Worker&) {
    Words seen{};
    for (int at = 0; at + kCacheLine <= memory.width; at += kCacheLine) {
      for (int row = task * streams; row < (task + 1) * streams; ++row) {
        __builtin_prefetch(memory[row] + at + kReadAheadBytes, 0, 2);
        seen |= load<Words>(memory[row] + at);
      }
      seen = pinned(seen);
    }
  });
}

int64_t add_peak_multiply(Program& program, int tasks, bool int8) {
  if (int8) {
    return add_chains<Ints>(program, tasks, 4,
                            [](Ints sum, Words x) { return dot_int8(sum, x, Ints(x)); });
  }
#if defined(__AMX_BF16__)
  add_tasks(program, tasks, [](int, Worker&) {
    const TileRegisters registers;  // they start as zeros
    for (int round = 0; round < kRounds / 10; ++round) {
      _tile_dpbf16ps(0, 4, 6);
      _tile_dpbf16ps(1, 4, 7);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
  });
  return int64_t{2} * tasks * (kRounds / 10) * 4 * kTileRows * kLanes * 2 * kLanes;
#elif defined(CPU_HAS_BF16_DOT)
  return add_chains<Vec>(program, tasks, 2,
                         [](Vec sum, Words x) { return dot_bf16(sum, x, Ints(x)); });
#else
  return add_chains<Vec>(program, tasks, 1,
                         [](Vec sum, Words x) { return fma(Vec(x), Vec(x), sum); });
#endif
}

}  // namespace cpu
