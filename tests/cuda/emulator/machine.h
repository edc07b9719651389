// A GPU of one multiprocessor: a fiber for each thread, and one block at a time.
//
// It takes every freedom that a GPU has. Blocks, warps and lanes run in shuffled order, a warp runs
// alone from one barrier to the next, shared memory starts as NaN, and an asynchronous copy spoils
// its target at once and delivers only when it is waited for.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>
#include <functional>
#include <set>
#include <string>
#include <vector>

namespace emulator {

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

struct Site {
  const char* file;
  int line;
  std::string name() const;  // "matmul.cu:12"
};

// A kernel with its arguments frozen.
struct Launch {
  std::string name;
  uintptr_t stream;
  dim3 grid;
  int threads;
  size_t shared_bytes;
  std::function<void()> body;
};

// What the tests set and read.
struct Controls {
  unsigned order = 0;  // 0 is forward and 1 backward. Any other seeds a shuffle.
  bool dependent_launch = true;
  std::string skipped_wait;
  bool finds_conflicts = false;
  std::set<std::string> waits;      // the barriers and waits for copies that were reached
  std::set<std::string> conflicts;  // the accesses that met in a bank
  // Threads then end where they first ask for shared memory, and such blocks are counted.
  bool counts_busy_blocks = false;
  int busy_blocks = 0;
  std::vector<Launch> submitted;
};

extern Controls controls;

void submit(Launch launch);  // throws if a GPU would refuse it
void run(const Launch& launch);

// For kernels.
[[noreturn]] void fail(const char* message);
void wait_for_earlier_kernels();
void check_access(const void* address, size_t alignment);
void* shared_memory(size_t size_bytes);
void log_shared_access(Site site, const void* address, int size_bytes);
void barrier(Site site);
void copy_async(void* shared, const void* global, int size_bytes);
void commit_copies();
void wait_for_copies(Site site, int groups_in_flight);
uint64_t shuffle(Site site, uint64_t value, int source_lane);
int warp_total(Site site, int value);
void load_matrices(Site site, bool transposed, uint32_t* words, const void* shared_row);
void mma(Site site, bool bfloat, float* c, const std::array<uint32_t, 6>& operands);

inline void note_shared_access(Site site, const void* address, int size_bytes) {
  if (controls.finds_conflicts) log_shared_access(site, address, size_bytes);
}

inline float widen(bool bfloat, uint16_t bits) {
  if (bfloat) return __builtin_bit_cast(float, uint32_t{bits} << 16);
  return __builtin_bit_cast(_Float16, bits);
}

inline uint16_t narrow(bool bfloat, float value) {
  if (!bfloat) return __builtin_bit_cast(uint16_t, static_cast<_Float16>(value));
  const auto bits = __builtin_bit_cast(uint32_t, value);
  return std::isnan(value) ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
}

// E4M3 has eight steps in each power of two from 2^-6 on, and the same steps below that.
inline uint32_t narrow_to_fp8(float value) {
  if (std::isnan(value)) return 0x7f;
  const float size = std::fmin(std::fabs(value), 448.0f);
  const int exponent = std::ilogb(std::fmax(size, 0x1p-6f));
  const int steps = std::nearbyint(std::ldexp(size, 3 - exponent));  // ties to even
  return (std::signbit(value) ? 0x80 : 0) + (exponent + 6) * 8 + steps;
}

}  // namespace emulator
