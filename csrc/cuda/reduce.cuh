// Sums and maxima over lanes, warps and blocks. Every thread gets the same result, on every run.
#pragma once

#include "vectors.cuh"

namespace appliance {

struct Sum {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a + b;
  }
};

struct Max {
  template <class T>
  DEVICE T operator()(T a, T b) const {
    return a > b ? a : b;
  }
};

// Returns an integer that sorts as the score does. NaN counts as minus infinity, and -0 as 0.
DEVICE uint32_t key_of(float score) {
  const uint32_t bits = __float_as_uint(score != score ? -INFINITY : score + 0.0f);
  return bits >> 31 ? ~bits : bits | 0x80000000;
}

DEVICE float score_of_key(uint32_t key) {
  return __uint_as_float(key >> 31 ? key & 0x7fffffff : ~key);
}

// The greatest rank has the highest score, and the lowest index among equals. No rank is 0.
DEVICE uint64_t rank_of(float score, int index) {
  return uint64_t{key_of(score)} << 32 | ~static_cast<uint32_t>(index);
}

DEVICE float score_of(uint64_t rank) { return score_of_key(rank >> 32); }
DEVICE int index_of(uint64_t rank) { return ~static_cast<uint32_t>(rank); }

// Reduces each aligned run of `lanes` lanes, which must be a power of two.
template <class T, class Combine>
DEVICE T warp_reduce(T value, Combine combine, int lanes = kLanes) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) value = combine(value, shuffle_xor(value, mask));
  return value;
}

// Returns the sum over this lane and those before it.
DEVICE int warp_running_sum(int value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const int earlier = shuffle(value, (lane_index() + kLanes - distance) % kLanes);
    if (lane_index() >= distance) value += earlier;
  }
  return value;
}

// `cells` is shared memory with an element for each warp. It may be reused after the return.
template <class T, class Combine>
DEVICE T block_reduce(T value, Combine combine, T* cells) {
  value = warp_reduce(value, combine);
  if (lane_index() == 0) store_shared(cells[warp_index()], value);
  __syncthreads();
  value = load_shared(cells[0]);
  for (unsigned warp = 1; warp < blockDim.x / kLanes; ++warp) {
    value = combine(value, load_shared(cells[warp]));
  }
  __syncthreads();
  return value;
}

}  // namespace appliance
