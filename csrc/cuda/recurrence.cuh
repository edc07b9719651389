// Holds what the recurrent layers share: a causal convolution with a state, and the loop over
// sequences.
//
// A sequence's state is every S, and then the convolution's last inputs, oldest first, as
// [taps - 1][channel]. Both are float32.
#pragma once

#include "cache.cuh"
#include "reduce.cuh"

namespace appliance {

constexpr int kMaxTaps = 4;
// This many sequences fill a GPU. More blocks would cost time on padding sequences.
constexpr int kSequencesAtOnce = 32;

DEVICE float* memory_of(const Cache& cache, int row) {
  return reinterpret_cast<float*>(block_of(cache, row, 0));
}

DEVICE bool is_drafted(const Batch& batch, int sequence) {
  return batch.drafted && batch.drafted[sequence];
}

DEVICE float softplus(float x) { return fmaxf(x, 0) + log1pf(expf(-fabsf(x))); }

struct Convolution {
  Matrix taps;
  const float* bias;  // It may be null.
  int cells;  // The number of floats in every S together. The convolution's inputs follow them.

  // Returns a vector of a token's channels, after the convolution and SiLU.
  DEVICE Floats8 at(const Matrix& x, const Cache& cache, const Batch& batch, int token,
                    int channel) const {
    Floats8 mixed = bias ? load<Floats8>(bias + channel) : Floats8{};
    const int row = batch.token_rows[token], reach = min(taps.rows - 1, batch.positions[token]);
    for (int back = 0, in_batch = 0; back <= reach; ++back) {
      if (back <= token && batch.token_rows[token - back] == row) in_batch = back;
      const int recent = taps.rows - 1 - (back - in_batch);
      const Floats8 input =
          in_batch == back
              ? load_vector(x, token - back, channel)
              : load<Floats8>(memory_of(cache, row) + cells + recent * taps.width + channel);
      const auto weights = load<Floats8>(row_of<float>(taps, taps.rows - 1 - back) + channel);
#pragma unroll
      for (int i = 0; i < kVector; ++i) mixed[i] += input[i] * weights[i];
    }
#pragma unroll
    for (int i = 0; i < kVector; ++i) mixed[i] = activate(Activation::kSilu, mixed[i]);
    return mixed;
  }

  // Shifts `count` new inputs into the state. The threads along the grid's x take whole channels.
  DEVICE void remember(float* state, const Matrix& x, int first_token, int count) const {
    const int held = taps.rows - 1;
    for (int channel = thread_in_grid(); channel < taps.width; channel += gridDim.x * blockDim.x) {
      float* recent = state + cells + channel;
      for (int i = 0; i < held; ++i) {
        const int token = count - held + i;
        recent[i * taps.width] =
            token >= 0 ? to_float(x.type, row_of<uint16_t>(x, first_token + token)[channel])
                       : recent[(i + count) * taps.width];
      }
    }
  }
};

// Describes the tokens over which a sequence's state is advanced.
struct PendingTokens {
  float* state;
  int first_token;
  int count;
  bool has_past;
  bool is_stored;  // This says whether the new state is stored.
};

// Visits the sequences along the grid's y, after storing their convolution's new inputs. With
// `kept`, it visits only the sequences with drafts, each for as many tokens as its row has
// accepted.
template <class Visit>
DEVICE void each_sequence(const Convolution& convolution, const Matrix& x, const Cache& cache,
                          const Batch& batch, const int* kept, Visit visit) {
  for (int sequence = blockIdx.y; sequence < batch.sequences; sequence += gridDim.y) {
    const int first_token = batch.offsets[sequence], row = batch.rows[sequence];
    const int count = batch.offsets[sequence + 1] - first_token;
    const bool drafted = is_drafted(batch, sequence);
    if (count == 0) return;  // Padding sequences come last.
    if (kept && !drafted) continue;
    const PendingTokens pending{memory_of(cache, row), first_token, kept ? kept[row] : count,
                                batch.lengths[sequence] > count, kept || !drafted};
    if (pending.is_stored) convolution.remember(pending.state, x, first_token, pending.count);
    visit(pending);
  }
}

// Returns the scratch as a matrix with a float32 row of `width` for each token.
inline Matrix prepared_rows(const Matrix& x, const Matrix& taps, const Cache& cache,
                            Pointer<char> scratch, size_t scratch_bytes, int width) {
  require_vectors(x, taps);
  require(is_16_bit(x) && taps.rows <= kMaxTaps, "recur: x must be 16-bit, and taps at most 4");
  require(is_aligned(cache.blocks) && cache.block_stride % 16 == 0, "the cache is not aligned");
  require(is_aligned(scratch) && sizeof(float) * x.rows * width <= scratch_bytes,
          "recur: the scratch is too small or not aligned");
  return {scratch, Type::kFloat32, x.rows, width, int64_t{width} * 4};
}

}  // namespace appliance
