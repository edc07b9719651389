// The gated delta net: a short convolution, and then a recurrence over a matrix for each head.
#pragma once

#include "pool.h"
#include "tensors.h"

namespace cpu {

constexpr int kMaxTaps = 4;

struct DeltaNet {
  int key_heads, value_heads, key_size, value_size;
  Rows taps, decay, decay_bias;
  Norm norm;

  int channels() const { return taps.width; }
  int64_t scratch_bytes(int tokens) const { return int64_t{tokens} * channels() * sizeof(float); }
};

void add_delta_net(Program& program, Rows out, Rows x, Rows gates, const DeltaNet& layer,
                   const LayerCache& cache, const Batch& batch, Table<uint8_t> scratch);

}  // namespace cpu
