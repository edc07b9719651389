// Rounds to FP8 and back: the activations of FP8 arithmetic, and the KV cache.
#pragma once

#include "reduce.cuh"
#include "weights.cuh"

namespace appliance {

constexpr int kFp8GroupValues = 128;
constexpr float kLargestFp8 = 448;

using Codes = Pack<uint32_t, 2>;  // These are the codes of one vector.

DEVICE float largest_size(const Floats8& values) {
  float largest = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) largest = fmaxf(largest, fabsf(values[i]));
  return largest;
}

// Returns the scale that maps this magnitude to the largest code.
DEVICE float scale_for(float largest) { return fmaxf(largest, 1e-20f) / kLargestFp8; }

DEVICE Codes to_codes(const Floats8& values, float scale) {
  const float inverse = 1 / scale;
  Codes codes = {};
#pragma unroll
  for (int i = 0; i < kVector; i += 2) {
    codes[i / 4] |= pack_fp8_pair(values[i] * inverse, values[i + 1] * inverse) << i % 4 * 8;
  }
  return codes;
}

DEVICE Words from_codes(Type type, const Codes& codes, float scale) {
  Floats8 values = unpack(Type::kBfloat16, decode<Type::kBfloat16, Format::kFp8>(codes, 0));
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] *= scale;
  return pack(type, values);
}

inline void require_rounding(const Rounded& rounded, int width) {
  require(is_aligned(rounded.codes) && width % 16 == 0 &&
              (rounded.groups == 1 || rounded.groups * kFp8GroupValues == width),
          "FP8 activations need aligned rows, with one scale or one for each 128 values");
}

// The grid has a block for each token, and `vector_of(v)` gives the token's vector
// v * threads + thread. `cells` is as for block_reduce.
template <int kVectors, class VectorOf>
DEVICE void round_row(const Rounded& rounded, int width, float* cells, VectorOf vector_of) {
  const auto column_of = [](int v) -> int { return (v * blockDim.x + threadIdx.x) * kVector; };
  float largest[kVectors] = {}, largest_of_all = 0;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    if (column_of(v) >= width) continue;
    largest[v] = largest_size(vector_of(v));
    largest_of_all = fmaxf(largest_of_all, largest[v]);
  }
  if (rounded.groups == 1) largest_of_all = block_reduce(largest_of_all, Max{}, cells);

  const int group_values = rounded.groups == 1 ? width : kFp8GroupValues;
  char* codes = rounded.codes + int64_t{blockIdx.x} * width;
#pragma unroll
  for (int v = 0; v < kVectors; ++v) {
    const float top = rounded.groups == 1
                          ? largest_of_all
                          : warp_reduce(largest[v], Max{}, kFp8GroupValues / kVector);
    const int column = column_of(v);
    if (column >= width) continue;
    const float scale = scale_for(top);
    if (column % group_values == 0) {
      rounded.scales[column / group_values * gridDim.x + blockIdx.x] = scale;
    }
    store(codes + column, to_codes(vector_of(v), scale));
  }
}

}  // namespace appliance
