// Finds the highest of a row of scores without sorting it, for one block.
//
// A first scan leaves each thread with the best of its own share. The k-th highest of those is a
// floor for the k highest of all, and few others lie above it. A second scan puts those on a
// shortlist in shared memory, and every search after that reads the shortlist alone.
#pragma once

#include "reduce.cuh"

namespace appliance {

constexpr int kSelectThreads = 512;
constexpr int kShortlistSize = 4096;

struct alignas(8) Candidate {
  float score;
  int token;
};

struct SelectCells {
  Candidate shortlist[kShortlistSize];
  uint64_t integers[kSelectThreads / kLanes];
  float floats[kSelectThreads / kLanes];
  int listed;
};

template <class Combine>
DEVICE uint64_t over_block(uint64_t value, Combine combine) {
  return block_reduce(value, combine, shared_memory<SelectCells>().integers);
}

template <class Combine>
DEVICE float over_block(float value, Combine combine) {
  return block_reduce(value, combine, shared_memory<SelectCells>().floats);
}

// Holds the tokens that can still be chosen.
struct Candidates {
  const float* scores;
  int size;
  int listed = -1;  // The length of the shortlist, or -1 if the whole row is in use.

  // Calls `visit(score, token)` for this thread's share, skipping NaN and minus infinity.
  template <class Visit>
  DEVICE void each(Visit visit) const {
    if (listed < 0) return each_in_row(visit);
    for (int i = threadIdx.x; i < listed; i += kSelectThreads) {
      const Candidate candidate = load_shared(shared_memory<SelectCells>().shortlist[i]);
      visit(candidate.score, candidate.token);
    }
  }

  template <class Visit>
  DEVICE void each_in_row(Visit visit) const {
    constexpr int kInFlight = 8;
    for (int first = threadIdx.x; first < size; first += kInFlight * kSelectThreads) {
      float held[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        const int token = first + i * kSelectThreads;
        held[i] = token < size ? scores[token] : -INFINITY;
      }
#pragma unroll
      for (int i = 0; i < kInFlight; ++i) {
        if (held[i] > -INFINITY) visit(held[i], first + i * kSelectThreads);
      }
    }
  }

  // Returns the best of this thread's share of the row, or minus infinity if it has none.
  DEVICE Candidate own_best() const {
    Candidate best{-INFINITY, 0};
    each_in_row([&](float score, int token) {
      if (score > best.score) best = {score, token};
    });
    return best;
  }

  // Narrows the row to the scores from `floor` up, unless there are too many. `also` sees every
  // score on the way. A reduction over the block must have come since the last shortlist's use.
  template <class Visit>
  DEVICE void narrow(float floor, Visit also) {
    auto& shared = shared_memory<SelectCells>();
    if (threadIdx.x == 0) shared.listed = 0;
    __syncthreads();
    bool full = false;
    each_in_row([&](float score, int token) {
      also(score);
      if (score < floor || full) return;
      const int place = atomicAdd(&shared.listed, 1);
      full = place >= kShortlistSize;
      if (!full) shared.shortlist[place] = {score, token};
    });
    __syncthreads();
    listed = shared.listed <= kShortlistSize ? shared.listed : -1;
  }
};

// Returns a threshold between `lowest` and `highest` that only the k highest scores reach. `each`
// visits a thread's scores. The search bisects their integer keys, so it takes at most 32 rounds.
template <class Each>
DEVICE float find_cutoff(Each each, int k, float lowest, float highest) {
  uint32_t low = key_of(lowest), high = key_of(highest);
  while (low < high) {
    const uint32_t middle = high - (high - low) / 2;
    const float cutoff = score_of_key(middle);
    float count = 0;  // A float counts exactly up to 2^24.
    each([&](float score, int) { count += score >= cutoff; });
    count = over_block(count, Sum{});
    if (count == k) return cutoff;
    if (count > k) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return score_of_key(low);
}

// Returns a score that the k highest of the row all reach, given each thread's best.
DEVICE float floor_of_top(int k, float own_best, float highest) {
  if (k > kSelectThreads) return -INFINITY;
  return find_cutoff([&](auto visit) { visit(own_best, 0); }, k, -INFINITY, highest);
}

}  // namespace appliance
