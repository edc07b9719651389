// Finds the tokens that a pass applies to each sequence, and runs the convolution.
#include "recurrent.h"

#include <algorithm>

namespace cpu {

Sequence sequence_of(const RecurrentPass& pass, int index) {
  const Batch& batch = pass.batch;
  const int first = batch.offsets[index], count = batch.offsets[index + 1] - first;
  const bool drafted = batch.drafted && batch.drafted[index];
  if (count == 0 || (pass.kept && !drafted)) return {};
  const int row = batch.rows[index];
  return {.first = first,
          .count = pass.kept ? pass.kept.data[row] : count,
          .fresh = batch.lengths[index] == count,
          .tentative = drafted && !pass.kept,
          .state = reinterpret_cast<float*>(pass.cache.blocks[pass.cache.table[row][0]])};
}

float* Sequence::open(int64_t offset, int cells, Worker& worker) const {
  if (fresh) std::fill_n(state + offset, cells, 0.0f);
  if (!tentative) return state + offset;
  float* copy = worker.kept.reserve<float>(cells);
  std::copy_n(state + offset, cells, copy);
  return copy;
}

void Convolution::apply(const RecurrentPass& pass, const Sequence& sequence, int64_t state_offset,
                        int begin, int size) const {
  const int past = taps.count - 1;
  const Rows recent{sequence.state + state_offset, past, 0, channels()};
  if (sequence.fresh) {
    for (int i = 0; i < past; ++i) std::fill_n(recent[i] + begin, size, 0.0f);
  }
  const auto input = [&](int token) {
    return (token < 0 ? recent[past + token] : pass.x[sequence.first + token]) + begin;
  };
  for (int token = 0; token < sequence.count; ++token) {
    prefetch_ahead(pass.x, sequence.first + token, begin, size);
    prefetch_ahead(mixed(pass), sequence.first + token, begin, size);
    const float *inputs[kMaxTaps] = {}, *weights[kMaxTaps] = {};
    for (int tap = 0; tap <= past; ++tap) {
      inputs[tap] = input(token - past + tap);
      weights[tap] = taps[tap] + begin;
    }
    const float* const biases = bias ? bias.data + begin : nullptr;
    float* const out = mixed(pass)[sequence.first + token] + begin;
    for (int i = 0; i < size; i += kLanes) {
      Vec sum = biases ? load(biases + i) : Vec{};
      UNROLL for (int tap = 0; tap < kMaxTaps; ++tap) {
        if (tap <= past) sum = fma(load(weights[tap] + i), load(inputs[tap] + i), sum);
      }
      store(out + i, silu(sum));
    }
  }
  if (sequence.tentative) return;
  for (int i = 0; i < past; ++i) {
    std::copy_n(input(sequence.count - past + i), size, recent[i] + begin);
  }
}

}  // namespace cpu
