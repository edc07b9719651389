// Declares what the recurrent layers share: the loop over a batch's sequences, and the convolution.
//
// They run token by token. The rounding of a chunked form would depend on
// where a prompt is cut. So `keep` is the same pass again, over fewer tokens and with no outputs.
#pragma once

#include <algorithm>
#include <cmath>

#include "pool.h"
#include "tensors.h"
#include "vec.h"

namespace cpu {

constexpr int kMaxTaps = 4;

// Holds the arguments of `Ops.recur`. For `Ops.keep`, `kept` is set and `out` is absent.
struct RecurrentPass {
  Rows out, x, gates;
  LayerCache cache;
  Batch batch;
  Table<int32_t> kept;
  Table<uint8_t> scratch;
};

struct Sequence {
  int first, count;  // its tokens
  bool fresh;        // its state counts as zeros
  bool tentative;    // it has drafts, so its state must not change yet
  float* state;

  int end() const { return first + count; }

  // Returns some cells of the state to update: zeroed if `fresh`, and a copy if `tentative`.
  float* open(int64_t offset, int cells, Worker& worker) const;
};

// The convolution's part of a sequence's state is the last inputs, as [taps - 1][channels] and
// oldest first.
struct Convolution {
  Rows taps, bias;  // there may be no bias

  int channels() const { return taps.width; }
  // The padding keeps the same channel of different tokens out of the same cache set.
  int mixed_stride() const { return channels() + kCacheLine / sizeof(float); }
  int64_t scratch_bytes(int tokens) const { return sizeof(float) * tokens * mixed_stride(); }

  // Returns where `apply` leaves its results.
  Rows mixed(const RecurrentPass& pass) const {
    return {reinterpret_cast<float*>(pass.scratch.data), pass.x.count, channels(), mixed_stride()};
  }

  // Convolves `size` channels from `begin` on, and applies SiLU. Its state starts at
  // `state_offset`.
  void apply(const RecurrentPass& pass, const Sequence& sequence, int64_t state_offset, int begin,
             int size) const;
};

// Returns a sequence of the batch. It has no tokens if this pass does not update it.
Sequence sequence_of(const RecurrentPass& pass, int index);

// Adds an operator that calls `work(sequence, part, worker)` for each part of each sequence.
template <class Work>
void add_by_sequence(Program& program, const RecurrentPass& pass, int parts, Work work) {
  add_tasks(program, pass.batch.sequences * parts, [=](int task, Worker& worker) {
    // The longest sequences come last in a batch, and should start first.
    const Sequence sequence = sequence_of(pass, pass.batch.sequences - 1 - task / parts);
    if (sequence.count > 0) work(sequence, task % parts, worker);
  });
}

// A task reads a narrow slice of each token's row. The processor cannot predict accesses that far
// apart, so the loops over tokens prefetch the slice of a later one.
INLINE void prefetch_ahead(Rows rows, int token, int begin, int size) {
  constexpr int kTokensAhead = 4;
  if (token + kTokensAhead >= rows.count) return;
  const float* slice = rows[token + kTokensAhead] + begin;
  for (int i = 0; i < size; i += kCacheLine / sizeof(float)) __builtin_prefetch(slice + i);
}

inline float softplus(float x) { return std::max(x, 0.0f) + std::log1p(std::exp(-std::abs(x))); }

// Returns the factor by which a state decays at one token.
inline float kept_share(float log_share) {
  constexpr float kLeast = -60;  // keeping less would make subnormal products, which are slow
  return log_share < kLeast ? 0 : std::exp(log_share);
}

}  // namespace cpu
