// Defines the layout of a gated delta net's state, and of what its kernels pass to each other.
//
// The state S is [value head][value][key]. The scratch has a float32 row for each token:
//
//   every head of q, of k and of v, ready for use | (kept, rate) for each value head
//
// and the recurrence leaves its output in place of v. If the layer can be taken in chunks, the row
// goes on with what delta_net_chunks.cu works out for the token:
//
//   q and k in float16 | a `Mixing` for each value head | a `Decays` for each value head
#pragma once

#include "recurrence.cuh"

namespace appliance {

constexpr int kChunkedKeySize = 128;
constexpr int kChunkedValues = 64;  // A block of the chunked recurrence takes this many values.
constexpr int kChunk = 32;          // A chunk has this many tokens.

// Holds the share of this token's error in the correction of each token of its chunk, and then the
// share of its correction in each token's output. The shares are float16.
using Mixing = Words[2 * kChunk / kVector];

struct alignas(16) Decays {
  float so_far;   // The decay from the chunk's start through this token.
  float to_come;  // The decay from after this token to the chunk's end.
  float whole;
};

ANYWHERE int key_channels(const DeltaNet& layer) { return 2 * layer.key_heads * layer.key_size; }
ANYWHERE int channels(const DeltaNet& layer) { return layer.taps.width; }

inline bool can_take_chunks(const DeltaNet& layer) {
  return layer.key_size == kChunkedKeySize && layer.value_size % kChunkedValues == 0;
}

// These return the offsets of the later parts of a row, in floats.
ANYWHERE int halves_start(const DeltaNet& layer) {
  return channels(layer) + ceil_div(2 * layer.value_heads, kVector) * kVector;
}

ANYWHERE int mixing_start(const DeltaNet& layer) {
  return halves_start(layer) + key_channels(layer) / 2;
}

ANYWHERE int decays_start(const DeltaNet& layer) {
  return mixing_start(layer) + layer.value_heads * (sizeof(Mixing) / sizeof(float));
}

inline int prepared_width(const DeltaNet& layer) {
  const int decays = layer.value_heads * (sizeof(Decays) / sizeof(float));
  return can_take_chunks(layer) ? decays_start(layer) + ceil_div(decays, kVector) * kVector
                                : halves_start(layer);
}

// Runs the recurrence of the sequences that have at least `fewest_tokens` tokens and no drafts.
void recur_in_chunks(const Context& context, Matrix prepared, DeltaNet layer, Cache cache,
                     Batch batch, int fewest_tokens);

}  // namespace appliance
