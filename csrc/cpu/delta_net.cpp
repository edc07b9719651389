// Runs the delta rule.
//
// A sequence's state is S, as [value_heads][value_size / kColumns][key_size][kColumns] in tiles
// that fit the L1 cache, and then the convolution's.
//
// Columns of S do not mix, so a tile goes through all tokens before the next tile starts.
#include "delta_net.h"

#include <algorithm>
#include <cmath>

#include "rowwise.h"

namespace cpu {
namespace {

constexpr int kColumns = 32;
constexpr int kVectors = kColumns / kLanes;
// Rows of a tile are summed in this many interleaved runs, to have eight sums in flight.
constexpr int kRuns = std::max(4 / kVectors, 1);
constexpr float kUnitEps = 1e-6f;

// Holds a token's decay factor, its beta and its `q . k` for one head.
struct Update {
  float kept, rate, query_dot_key;
};

// `head` counts through the heads of q, then those of k, and then those of v.
void convolve_head(const DeltaNet& layer, const RecurrentPass& pass, const Sequence& sequence,
                   int head) {
  const int units = 2 * layer.key_heads;
  const int size = head < units ? layer.key_size : layer.value_size;
  const int begin = head < units ? head * size : units * layer.key_size + (head - units) * size;
  layer.convolution.apply(pass, sequence, layer.value_heads * layer.head_cells(), begin, size);
  if (head >= units) return;
  const float shrink = head < layer.key_heads ? size : 1;
  for (int token = sequence.first; token < sequence.end(); ++token) {
    float* unit = layer.convolution.mixed(pass)[token] + begin;
    const float factor = 1 / std::sqrt((dot(unit, unit, size) + kUnitEps) * shrink);
    for (int i = 0; i < size; i += kLanes) store(unit + i, load(unit + i) * factor);
  }
}

// One token's products with a tile of S as it was before that token. They are all that the token
// needs of S, since `out = kept * q @ S + (q . k) * change`.
struct Products {
  Vec by_key[kRuns][kVectors] = {}, by_query[kRuns][kVectors] = {};

  INLINE void add(int run, const Vec (&cells)[kVectors], float key, float query) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      by_key[run][v] = fma(splat(key), cells[v], by_key[run][v]);
      by_query[run][v] = fma(splat(query), cells[v], by_query[run][v]);
    }
  }

  // Computes the token's change to each column and its output, unless `out` is null.
  INLINE void finish(Vec (&change)[kVectors], float* out, const float* value, Update update) {
    const Vec kept = splat(update.kept);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      UNROLL for (int run = 1; run < kRuns; ++run) {
        by_key[0][v] += by_key[run][v];
        by_query[0][v] += by_query[run][v];
      }
      change[v] = fma(-kept, by_key[0][v], load(value + v * kLanes)) * update.rate;
      if (out) store(out + v * kLanes, fma(kept, by_query[0][v], change[v] * update.query_dot_key));
    }
  }
};

// Returns a token's products with a tile. `update(row, cells)` may first change each row.
template <class UpdateRow>
INLINE Products sweep(const float* tile, int key_size, const float* key, const float* query,
                      UpdateRow update) {
  Products products;
  for (int first = 0; first < key_size; first += kRuns) {
    UNROLL for (int run = 0; run < kRuns; ++run) {
      const int row = first + run;
      Vec cells[kVectors];
      UNROLL for (int v = 0; v < kVectors; ++v) cells[v] = load(tile + row * kColumns + v * kLanes);
      update(row, cells);
      products.add(run, cells, key[row], query[row]);
    }
  }
  return products;
}

void recur_head(const DeltaNet& layer, const RecurrentPass& pass, const Sequence& sequence,
                int head, Worker& worker) {
  const int key_size = layer.key_size, size = layer.value_size;
  const int query = head / (layer.value_heads / layer.key_heads) * key_size;
  const int key = query + layer.key_heads * key_size;
  const int value = 2 * layer.key_heads * key_size + head * size;
  const int first = sequence.first, end = sequence.end();
  const Rows mixed = layer.convolution.mixed(pass);

  Update* updates = worker.scratch.reserve<Update>(sequence.count);
  for (int token = first; token < end; ++token) {
    prefetch_ahead(mixed, token, query, key_size);
    prefetch_ahead(mixed, token, key, key_size);
    const float b = pass.gates[token][head];
    const float a = pass.gates[token][layer.value_heads + head] + layer.decay_bias.data[head];
    updates[token - first] = {kept_share(layer.decay.data[head] * softplus(a)),
                              1 / (1 + std::exp(-b)),
                              dot(mixed[token] + query, mixed[token] + key, key_size)};
  }
  for (int column = 0; column < size; column += kColumns) {
    float* tile =
        sequence.open(head * layer.head_cells() + column * key_size, key_size * kColumns, worker);
    Products products =
        sweep(tile, key_size, mixed[first] + key, mixed[first] + query, [](int, auto&) {});
    // One pass over the tile applies a token and takes the next token's products.
    for (int token = first; token < end; ++token) {
      prefetch_ahead(mixed, token, value + column, kColumns);
      prefetch_ahead(pass.out, token, head * size + column, kColumns);
      const float *own = mixed[token], *next = mixed[std::min(token + 1, end - 1)];
      const Update update = updates[token - first];
      Vec change[kVectors];
      float* out = pass.out ? pass.out[token] + head * size + column : nullptr;
      products.finish(change, out, own + value + column, update);
      products = sweep(tile, key_size, next + key, next + query, [&](int row, auto& cells) {
        UNROLL for (int v = 0; v < kVectors; ++v) {
          cells[v] = fma(splat(own[key + row]), change[v], cells[v] * update.kept);
          store(tile + row * kColumns + v * kLanes, cells[v]);
        }
      });
    }
  }
  if (!pass.out) return;
  for (int token = first; token < end; ++token) {
    prefetch_ahead(pass.x, token, mixed.width + head * size, size);
    float* out = pass.out[token] + head * size;
    const float* z = pass.x[token] + mixed.width + head * size;
    rms_norm(out, out, size, layer.norm);
    for (int i = 0; i < size; i += kLanes) store(out + i, load(out + i) * silu(load(z + i)));
  }
}

}  // namespace

void add_delta_net(Program& program, const DeltaNet& layer, const RecurrentPass& pass) {
  add_by_sequence(program, pass, 2 * layer.key_heads + layer.value_heads,
                  [=](const Sequence& sequence, int head, Worker&) {
                    convolve_head(layer, pass, sequence, head);
                  });
  add_by_sequence(program, pass, layer.value_heads,
                  [=](const Sequence& sequence, int head, Worker& worker) {
                    recur_head(layer, pass, sequence, head, worker);
                  });
  add_rowwise(program, pass.out.count, 1, [=](int token) {
    if (pass.batch.token_rows[token] < 0) std::fill_n(pass.out[token], pass.out.width, 0.0f);
  });
}

}  // namespace cpu
