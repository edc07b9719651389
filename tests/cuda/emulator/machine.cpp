#include "machine.h"

#include <algorithm>
#include <cstring>
#include <map>
#include <numeric>
#include <random>
#include <stdexcept>
#include <tuple>
#include <utility>

#include "fiber.h"

namespace emulator {

dim3 threadIdx, blockIdx, blockDim, gridDim;
Controls controls;

namespace {

constexpr int kLanes = 32;
constexpr int kMaxThreads = 1024;
constexpr size_t kMaxSharedBytes = 99 << 10;  // This is the least that any target has.
constexpr int kPoison = 0xff;                 // These bytes are NaN in every float type.

enum class Pause {
  kNone,
  kBarrier,
  kShuffle,
  kTotal,
  kLoad,
  kLoadTransposed,
  kMmaBfloat16,
  kMmaFloat16,
  kDone
};

struct Copy {
  void* target;
  const void* source;
  int size_bytes;
  int group;
};

struct Access {
  Site site;
  int offset;
  int size_bytes;
};

struct Thread {
  Fiber fiber;
  Pause pause;
  Site site;
  uint64_t given, received;
  int source_lane;
  const uint32_t* operands;
  float* sums;
  const uint16_t* matrix_row;
  uint32_t* loaded;
  bool follows;  // The thread has waited for the earlier kernels.
  int open_group;
  std::vector<Copy> copies;
  std::vector<Access> accesses;
};

Fiber scheduler;
Thread threads[kMaxThreads];
Thread* current;
const Launch* running;
char* shared;
const char* failure;
std::mt19937 generator;

void pause(Pause reason, Site site) {
  current->pause = reason;
  current->site = site;
  current->fiber.switch_to(scheduler);
}

void thread_main() {
  Fiber::arrive(scheduler);
  running->body();
  if (!current->follows) fail("a thread ends before the earlier kernels have");
  if (!current->copies.empty()) fail("a thread ends while its copies are on their way");
  pause(Pause::kDone, {"", 0});
}

[[noreturn]] void stop(const std::string& message) {
  throw std::runtime_error("emulated kernel " + running->name + ": " + message);
}

std::vector<int> in_some_order(int count) {
  std::vector<int> order(count);
  std::iota(order.begin(), order.end(), 0);
  if (controls.order == 1) std::reverse(order.begin(), order.end());
  if (controls.order > 1) std::shuffle(order.begin(), order.end(), generator);
  return order;
}

// Returns whether the wait at `site` is to be carried out.
bool reach_wait(Site site) {
  if (threadIdx.x == 0) controls.waits.insert(site.name());
  return controls.skipped_wait.empty() || controls.skipped_wait != site.name();
}

// This follows the fragment layout of mma.m16n8k16 in the PTX ISA.
template <bool kBfloat>
void multiply(Thread* warp) {
  float a[16][16], b[16][8], c[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
    const auto element = [&](int i) {
      return widen(kBfloat, warp[lane].operands[i / 2] >> i % 2 * 16);
    };
    for (int i = 0; i < 8; ++i) {
      a[i % 4 < 2 ? group : group + 8][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(i);
    }
    for (int i = 0; i < 4; ++i) b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(8 + i);
  }
  for (int m = 0; m < 16; ++m) {
    for (int k = 0; k < 16; ++k) {
      for (int n = 0; n < 8; ++n) c[m][n] += a[m][k] * b[k][n];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int i = 0; i < 4; ++i) {
      warp[lane].sums[i] += c[(lane >> 2) + (i < 2 ? 0 : 8)][lane % 4 * 2 + (i & 1)];
    }
  }
}

// This follows the fragment layout of ldmatrix.m8n8.x4 in the PTX ISA.
void deal_matrices(Thread* warp, bool transposed) {
  for (int lane = 0; lane < kLanes; ++lane) {
    for (int matrix = 0; matrix < 4; ++matrix) {
      const auto element = [&](int row, int column) -> uint32_t {
        if (transposed) std::swap(row, column);
        return warp[matrix * 8 + row].matrix_row[column];
      };
      const int row = lane / 4, column = lane % 4 * 2;
      warp[lane].loaded[matrix] = element(row, column) | element(row, column + 1) << 16;
    }
  }
}

void run_collective(Thread* warp) {
  if (warp->pause == Pause::kLoad) return deal_matrices(warp, false);
  if (warp->pause == Pause::kLoadTransposed) return deal_matrices(warp, true);
  if (warp->pause == Pause::kMmaBfloat16) return multiply<true>(warp);
  if (warp->pause == Pause::kMmaFloat16) return multiply<false>(warp);
  uint64_t total = 0;
  for (int lane = 0; lane < kLanes; ++lane) total += warp[lane].given;
  for (int lane = 0; lane < kLanes; ++lane) {
    warp[lane].received = warp->pause == Pause::kTotal ? total : warp[warp[lane].source_lane].given;
  }
}

// The lanes' n-th accesses at one site are one instruction. It is served 128 bytes at a time: a
// whole warp of 4-byte accesses, half a warp of 8, a quarter of 16.
void find_conflicts(Thread* warp) {
  using Turn = std::tuple<const char*, int, int, int>;  // file, line, n, part of the warp
  // Each bank's entry is the word that it serves, plus one.
  std::map<Turn, std::array<int, 32>> words;
  for (int lane = 0; lane < kLanes; ++lane) {
    std::map<std::pair<const char*, int>, int> counts;
    for (const auto& [site, offset, size] : warp[lane].accesses) {
      const int n = counts[{site.file, site.line}]++;
      auto& banks = words[{site.file, site.line, n, lane * std::max(size, 4) / 128}];
      for (int word = offset / 4; word * 4 < offset + size; ++word) {
        int& taken = banks[word % 32];
        if (taken != 0 && taken != word + 1) controls.conflicts.insert(site.name());
        taken = word + 1;
      }
    }
    warp[lane].accesses.clear();
  }
}

bool at_same_place(const Thread& a, const Thread& b) {
  return a.pause == b.pause && a.site.line == b.site.line;
}

void run_to_barrier(int first_thread) {
  Thread* warp = threads + first_thread;
  const std::vector<int> lanes = in_some_order(kLanes);
  while (true) {
    for (const int lane : lanes) {
      current = warp + lane;
      threadIdx = dim3(first_thread + lane, 0, 0);
      scheduler.switch_to(current->fiber);
      if (failure) stop(std::exchange(failure, nullptr));
    }
    if (controls.finds_conflicts) find_conflicts(warp);
    for (int lane = 1; lane < kLanes; ++lane) {
      if (!at_same_place(warp[lane], *warp)) stop("a warp diverges at " + warp->site.name());
    }
    if (warp->pause == Pause::kBarrier || warp->pause == Pause::kDone) return;
    run_collective(warp);
  }
}

void run_block() {
  std::memset(shared, kPoison, running->shared_bytes);
  for (int i = 0; i < running->threads; ++i) {
    threads[i].fiber.start(thread_main, i);
    threads[i].follows = false;
    threads[i].open_group = 0;
    threads[i].copies.clear();
    threads[i].accesses.clear();
  }
  do {
    for (const int warp : in_some_order(running->threads / kLanes)) run_to_barrier(warp * kLanes);
    for (int i = 0; i < running->threads; i += kLanes) {
      if (!at_same_place(threads[i], threads[0])) stop("not every warp reaches a barrier");
    }
  } while (threads[0].pause != Pause::kDone);
}

}  // namespace

std::string Site::name() const {
  const char* slash = std::strrchr(file, '/');
  return std::string(slash ? slash + 1 : file) + ":" + std::to_string(line);
}

void submit(Launch launch) {
  if (launch.grid.x >= 1u << 31 || launch.grid.y > 65535 || launch.grid.z > 65535 ||
      launch.threads <= 0 || launch.threads > kMaxThreads || launch.threads % kLanes ||
      launch.shared_bytes > kMaxSharedBytes) {
    throw std::runtime_error("CUDA error in " + launch.name + ": an invalid configuration");
  }
  controls.submitted.push_back(std::move(launch));
}

void run(const Launch& launch) {
  running = &launch;
  gridDim = launch.grid;
  blockDim = dim3(launch.threads);
  if (launch.threads == 0) return launch.body();  // A launch without threads is a copy.
  generator.seed(controls.order);
  // It has the exact size, so that the address sanitizer sees any overrun.
  const std::unique_ptr<char[]> memory(new char[launch.shared_bytes]);
  shared = memory.get();
  for (const int block : in_some_order(gridDim.x * gridDim.y * gridDim.z)) {
    blockIdx =
        dim3(block % gridDim.x, block / gridDim.x % gridDim.y, block / gridDim.x / gridDim.y);
    run_block();
  }
}

void fail(const char* message) {
  failure = message;
  pause(Pause::kDone, {"", 0});
  __builtin_unreachable();
}

void wait_for_earlier_kernels() { current->follows = true; }

void check_access(const void* address, size_t alignment) {
  if (!current->follows) fail("a thread touches memory before the earlier kernels have ended");
  if (reinterpret_cast<uintptr_t>(address) % alignment) fail("a misaligned address");
}

void* shared_memory(size_t size_bytes) {
  if (size_bytes > running->shared_bytes) fail("it uses more shared memory than it asked for");
  if (controls.counts_busy_blocks) {
    controls.busy_blocks += threadIdx.x == 0;
    pause(Pause::kDone, {"", 0});
  }
  return shared;
}

void log_shared_access(Site site, const void* address, int size_bytes) {
  const int offset = static_cast<const char*>(address) - shared;
  current->accesses.push_back({site, offset, size_bytes});
}

void barrier(Site site) {
  if (reach_wait(site)) pause(Pause::kBarrier, site);
}

void copy_async(void* target, const void* source, int size_bytes) {
  check_access(target, size_bytes);
  check_access(source, size_bytes);
  if (target < shared || target >= shared + running->shared_bytes) fail("a copy misses its ring");
  std::memset(target, kPoison, size_bytes);
  current->copies.push_back({target, source, size_bytes, current->open_group});
}

void commit_copies() { ++current->open_group; }

void wait_for_copies(Site site, int groups_in_flight) {
  if (!reach_wait(site)) return;
  auto copy = current->copies.begin();
  for (; copy != current->copies.end(); ++copy) {
    if (copy->group >= current->open_group - groups_in_flight) break;
    std::memcpy(copy->target, copy->source, copy->size_bytes);
  }
  current->copies.erase(current->copies.begin(), copy);
}

uint64_t shuffle(Site site, uint64_t value, int source_lane) {
  if (source_lane < 0 || source_lane >= kLanes) fail("a shuffle from outside the warp");
  current->given = value;
  current->source_lane = source_lane;
  pause(Pause::kShuffle, site);
  return current->received;
}

int warp_total(Site site, int value) {
  current->given = value;
  pause(Pause::kTotal, site);
  return static_cast<int>(current->received);
}

void load_matrices(Site site, bool transposed, uint32_t* words, const void* row) {
  check_access(row, 16);
  if (row < shared || row >= shared + running->shared_bytes)
    fail("a matrix is not in shared memory");
  current->matrix_row = static_cast<const uint16_t*>(row);
  current->loaded = words;
  pause(transposed ? Pause::kLoadTransposed : Pause::kLoad, site);
}

void mma(Site site, bool bfloat, float* c, const std::array<uint32_t, 6>& operands) {
  current->operands = operands.data();
  current->sums = c;
  pause(bfloat ? Pause::kMmaBfloat16 : Pause::kMmaFloat16, site);
}

}  // namespace emulator
