// The delta net's recurrence on tensor cores, 32 tokens at a time.
//
// Take a chunk whose tokens are the rows of Q, K and V, and the state S before it. Let G[i][j] be
// the product of `kept` over the tokens after j up to i, and 0 for j > i. Then
//
//   E = V - so_far * (K @ S)                 each token's error, as if it were the chunk's first
//   D = M @ E                                its true correction
//   O = so_far * (Q @ S) + P @ D             its output
//   S = whole * S + K.T @ (to_come * D)
//
// where P = G * (Q @ K.T), and M = G * inverse(I + rate * below_diagonal(K @ K.T)) * rate.T.
// M and P do not depend on S, so one kernel works them out for all chunks at once. A second walks
// through a sequence's chunks with S in registers. Decays are only multiplied, so none overflows.
#include <algorithm>

#include "delta_net.cuh"
#include "operands.cuh"

namespace appliance {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kLanes;
constexpr int kKeys = kChunkedKeySize;
constexpr int kStages = 3;
// The operands are float16 whatever the model's type, because the norm that follows magnifies
// rounding errors. The range suffices: keys and queries are normalized, and the rest have the
// values' size.
constexpr Type kType = Type::kFloat16;

static_assert(kChunk == kLanes && kChunkedValues == 16 * kWarps);

using Heads = SharedTile<kChunk, kKeys>;

struct Piece {
  int sequence;  // It is -1 if this block has no work, as the grid is an upper bound.
  int first_token;
  int count;
};

// Cuts the sequences that are taken in chunks into pieces of `size` tokens, and finds the n-th.
DEVICE Piece find_piece(int n, int size, const Batch& batch, int fewest_tokens) {
  for (int first = 0; first < batch.sequences; first += kLanes) {
    const int sequence = min(first + lane_index(), batch.sequences);
    const int offset = batch.offsets[sequence];
    const int count = batch.offsets[min(sequence + 1, batch.sequences)] - offset;
    const bool taken = count >= fewest_tokens && !is_drafted(batch, sequence);
    const int pieces = taken ? ceil_div(count, size) : 0;
    const int all_pieces = warp_total(pieces);
    if (n < all_pieces) {
      const bool earlier = warp_running_sum(pieces) <= n;
      const int owner = warp_total(earlier);
      const int done = (n - warp_total(earlier ? pieces : 0)) * size;
      return {first + owner, shuffle(offset, owner) + done,
              min(size, shuffle(count, owner) - done)};
    }
    n -= all_pieces;
  }
  return {-1, 0, 0};
}

// Returns the first channel of a key head's q (`which` is 0) or k (`which` is 1).
DEVICE int channel_of(const DeltaNet& layer, int which, int key_head) {
  return (which * layer.key_heads + key_head) * kKeys;
}

struct Overlaps {
  Heads heads[2];  // Q and K
  // These are Q @ K.T and K @ K.T, padded against bank conflicts.
  float with_keys[2][kChunk][kChunk + 8];
};

// One warp solves one value head of a chunk. Lane j computes column j of M, from the top down.
DEVICE void solve(const Matrix& prepared, const DeltaNet& layer, const Piece& chunk, int head,
                  const Overlaps& shared) {
  const int j = lane_index();
  const bool real = j < chunk.count;
  float* own = row_of<float>(prepared, chunk.first_token + (real ? j : 0));
  const auto gates =
      real ? load<Pack<float, 2>>(own + channels(layer) + 2 * head) : Pack<float, 2>{1, 0};

  float inverse[kChunk], decay = 0;
  Floats8 into_corrections, into_outputs;
  Decays decays{1, 1, 1};
  Mixing& mixing = reinterpret_cast<Mixing*>(own + mixing_start(layer))[head];
#pragma unroll
  for (int i = 0; i < kChunk; ++i) {
    Floats4 sums = {};
#pragma unroll
    for (int m = 0; m < i; m += 4) {
      const auto overlaps =
          load_shared(reinterpret_cast<const Floats4&>(shared.with_keys[1][i][m]));
#pragma unroll
      for (int c = 0; c < 4; ++c) {
        if (m + c < i) sums[c] += overlaps[c] * inverse[m + c];
      }
    }
    const float kept = shuffle(gates[0], i), rate = shuffle(gates[1], i);
    inverse[i] = i == j ? 1 : -rate * ((sums[0] + sums[1]) + (sums[2] + sums[3]));
    decay = i == j ? 1 : decay * kept;
    decays.whole *= kept;
    if (i == j) decays.so_far = decays.whole;
    into_corrections[i % kVector] = decay * inverse[i] * gates[1];
    into_outputs[i % kVector] = decay * load_shared(shared.with_keys[0][i][j]);
    if (real && i % kVector == kVector - 1) {
      store(&mixing[i / kVector], pack(kType, into_corrections));
      store(&mixing[(kChunk + i) / kVector], pack(kType, into_outputs));
    }
  }
  decays.to_come = decay;
  if (real) store(reinterpret_cast<Decays*>(own + decays_start(layer)) + head, decays);
}

// The grid is [chunk][key head].
__global__ void __launch_bounds__(kThreads)
    delta_net_solve_kernel(Matrix prepared, DeltaNet layer, Batch batch, int fewest_tokens) {
  wait_for_earlier_kernels();
  const Piece chunk = find_piece(blockIdx.x, kChunk, batch, fewest_tokens);
  if (chunk.sequence < 0) return;
  auto& shared = shared_memory<Overlaps>();

  constexpr int kRowsAtOnce = kThreads / Heads::kRowVectors, kLoads = 2 * kChunk / kRowsAtOnce;
  const int vector = threadIdx.x % Heads::kRowVectors;
  const auto each_vector = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      const int which = i % 2, token = i / 2 * kRowsAtOnce + threadIdx.x / Heads::kRowVectors;
      visit(i, which, token, channel_of(layer, which, blockIdx.y) + vector * kVector);
    }
  };
  Words halves[kLoads] = {};
  each_vector([&](int i, int, int token, int channel) {
    if (token >= chunk.count) return;
    halves[i] =
        pack(kType, load<Floats8>(row_of<float>(prepared, chunk.first_token + token) + channel));
  });
  each_vector([&](int i, int which, int token, int channel) {
    store_shared(shared.heads[which].at(token, vector), halves[i]);
    if (token >= chunk.count) return;
    store(row_of<float>(prepared, chunk.first_token + token) + halves_start(layer) + channel / 2,
          halves[i]);
  });
  __syncthreads();

  const int which = warp_index() / 2, band = warp_index() % 2;
  Products<kChunk> overlaps;
#pragma unroll
  for (int d = 0; d < kKeys / 16; ++d) {
    const Words left = shared.heads[which].left(band, d);
#pragma unroll
    for (int k = 0; k < kChunk / 16; ++k) {
      overlaps.add<kType>(k, left, shared.heads[1].right_of_transpose(k, d));
    }
  }
#pragma unroll
  for (int i = 0; i < overlaps.kOwnColumns; ++i) {
    const int r = i % 2, n = i / 2 * 2;
    float& cell = shared.with_keys[which][band * 16 + r * 8 + lane_index() / 4][overlaps.column(n)];
    store_shared(reinterpret_cast<Pack<float, 2>&>(cell),
                 {overlaps.at(r, n), overlaps.at(r, n + 1)});
  }
  __syncthreads();

  const int sharing = layer.value_heads / layer.key_heads;
#pragma unroll 1
  for (int head = warp_index(); head < sharing; head += kWarps) {
    solve(prepared, layer, chunk, blockIdx.y * sharing + head, shared);
  }
}

// Holds all that a block needs of one chunk. Tokens past the sequence's end are zeros, which change
// nothing.
struct Stage {
  Heads heads[2];                            // Q and K
  SharedTile<kChunk, 2 * kChunk> mixing;     // M.T beside P.T
  float values[kChunk][kChunkedValues + 4];  // The padding avoids bank conflicts.
  Decays decays[kChunk];
};

// Eight threads copy a token's row, so a block takes 16 tokens at a time.
DEVICE void request(Stage& stage, const Matrix& prepared, const DeltaNet& layer, int first_token,
                    int count) {
  const int first_value = blockIdx.x * kChunkedValues, head = first_value / layer.value_size;
  const int key_head = head / (layer.value_heads / layer.key_heads), part = threadIdx.x % 8;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int token = half * 16 + threadIdx.x / 8;
    const bool real = token < count;
    const float* row = row_of<float>(prepared, real ? first_token + token : 0);
    const auto copy = [&](void* target, int start, int vector) {
      copy_async_or_clear(target, row + start + vector * 4, real);
    };
#pragma unroll
    for (int vector = part; vector < part + 16; vector += 8) {
#pragma unroll
      for (int which = 0; which < 2; ++which) {
        copy(&stage.heads[which].at(token, vector),
             halves_start(layer) + channel_of(layer, which, key_head) / 2, vector);
      }
      copy(&stage.values[token][vector * 4], key_channels(layer) + first_value, vector);
    }
    copy(&stage.mixing.at(token, part), mixing_start(layer), head * 8 + part);
  }
  if (const int token = threadIdx.x; token < kChunk) {
    const float* row = row_of<float>(prepared, token < count ? first_token + token : 0);
    copy_async_or_clear(&stage.decays[token], row + decays_start(layer) + head * 4, token < count);
  }
  commit_copies();
}

// Adds x @ T, where T is the upper triangle from column 16 * across on.
DEVICE void add_mixed(Products<kChunk>& sums, const Products<kChunk>& x, const Stage& stage,
                      int across) {
#pragma unroll
  for (int j = 0; j < kChunk / 16; ++j) {
#pragma unroll
    for (int i = j; i < kChunk / 16; ++i) {
      sums.add<kType>(i, x.left<kType>(j), stage.mixing.right(j, across + i));
    }
  }
}

// The grid is [64 values of all heads][sequence]. A warp keeps 16 values' rows of S.T, and so works
// on the transposes of all the products above: tokens are their columns.
__global__ void __launch_bounds__(kThreads, 1)
    delta_net_walk_kernel(Matrix prepared, DeltaNet layer, Cache cache, Batch batch,
                          int fewest_tokens) {
  wait_for_earlier_kernels();
  const auto [sequence, first_token, count] =
      find_piece(blockIdx.y, prepared.rows, batch, fewest_tokens);
  if (sequence < 0) return;
  auto& ring = shared_memory<Stage[kStages]>();
#pragma unroll 1
  for (int i = 0; i < kStages - 1; ++i) {
    request(ring[i], prepared, layer, first_token + i * kChunk, count - i * kChunk);
  }

  // The lane also holds the eighth value after this one.
  const int own_value = warp_index() * 16 + lane_index() / 4;
  const int value = blockIdx.x * kChunkedValues + own_value;
  float* stored = memory_of(cache, batch.rows[sequence]) + value * kKeys;
  Products<kKeys> memory;
  const auto each_pair = [&](auto visit) {
#pragma unroll
    for (int i = 0; i < memory.kOwnColumns; ++i) {
      const int r = i % 2, n = i / 2 * 2;
      visit(stored + r * 8 * kKeys + memory.column(n), memory.at(r, n), memory.at(r, n + 1));
    }
  };
  if (batch.lengths[sequence] > count) {
    each_pair([](const float* cell, float& even, float& odd) {
      const auto pair = load<Pack<float, 2>>(cell);
      even = pair[0], odd = pair[1];
    });
  }

#pragma unroll 1
  for (int done = 0, slot = 0, spare = kStages - 1; done < count; done += kChunk) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // Now this chunk has arrived, and no thread still reads the previous one.
    const int ahead = done + (kStages - 1) * kChunk;
    request(ring[spare], prepared, layer, first_token + ahead, count - ahead);
    const Stage& stage = ring[slot];
    spare = slot;
    slot = slot + 1 == kStages ? 0 : slot + 1;

    Products<kChunk> outputs, errors, corrections;
#pragma unroll
    for (int d = 0; d < kKeys / 16; ++d) {
      const Words left = memory.left<kType>(d);
#pragma unroll
      for (int i = 0; i < kChunk / 16; ++i) {
        errors.add<kType>(i, left, stage.heads[1].right_of_transpose(i, d));
        outputs.add<kType>(i, left, stage.heads[0].right_of_transpose(i, d));
      }
    }
    Decays decays[outputs.kOwnColumns];
#pragma unroll
    for (int n = 0; n < outputs.kOwnColumns; ++n) {
      const int token = outputs.column(n);
      decays[n] = load_shared(stage.decays[token]);
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float wanted = load_shared(stage.values[token][own_value + 8 * r]);
        errors.at(r, n) = wanted - decays[n].so_far * errors.at(r, n);
        outputs.at(r, n) *= decays[n].so_far;
      }
    }
    add_mixed(corrections, errors, stage, 0);
    add_mixed(outputs, corrections, stage, kChunk / 16);

    const float whole = load_shared(stage.decays[0]).whole;
    each_pair([&](float*, float& even, float& odd) { even *= whole, odd *= whole; });
#pragma unroll
    for (int i = 0; i < 2 * outputs.kOwnColumns; ++i)
      corrections.at(i % 2, i / 2) *= decays[i / 2].to_come;
#pragma unroll
    for (int i = 0; i < kChunk / 16; ++i) {
      const Words left = corrections.left<kType>(i);
#pragma unroll
      for (int d = 0; d < kKeys / 16; ++d) memory.add<kType>(d, left, stage.heads[1].right(i, d));
    }
#pragma unroll
    for (int n = 0; n < outputs.kOwnColumns; ++n) {
      const int token = done + outputs.column(n);
      if (token >= count) continue;
      float* target = row_of<float>(prepared, first_token + token) + key_channels(layer) + value;
      target[0] = outputs.at(0, n), target[8] = outputs.at(1, n);
    }
  }
  wait_for_copies<0>();  // A pending copy must not land in the next block's shared memory.
  each_pair([](float* cell, float even, float odd) { store(cell, Pack<float, 2>{even, odd}); });
}

}  // namespace

void recur_in_chunks(const Context& context, Matrix prepared, DeltaNet layer, Cache cache,
                     Batch batch, int fewest_tokens) {
  require(can_take_chunks(layer), "delta_net: chunks need keys of 128, and values in runs of 64");
  const int sequences = std::min(batch.sequences, prepared.rows / fewest_tokens);
  if (sequences == 0) return;
  launch("delta_net_solve", delta_net_solve_kernel, context,
         dim3(prepared.rows / kChunk + sequences, layer.key_heads), kThreads, sizeof(Overlaps),
         prepared, layer, batch, fewest_tokens);
  launch("delta_net_walk", delta_net_walk_kernel, context,
         dim3(layer.value_heads * layer.value_size / kChunkedValues, sequences), kThreads,
         sizeof(Stage[kStages]), prepared, layer, cache, batch, fewest_tokens);
}

}  // namespace appliance
