// Runs the delta rule token by token. The chunked form would be no faster here, and its rounding
// would depend on where a prompt is cut.
//
// A sequence's state, in floats:
//
//   [value_heads][value_size / kColumns][key_size][kColumns]   S, in tiles that fit the L1 cache
//   [taps - 1][channels]                                       the convolution's inputs, oldest
//   first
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
constexpr float kLeastLogKept = -60;  // keeping less would make subnormal products, which are slow

struct Sequence {
  int first, count;  // its tokens
  bool fresh;        // its state counts as zeros
  float* state;
};

// What a token does to one head.
struct Update {
  float kept, rate, query_dot_key;
};

// A task is one head of one sequence.
class HeadwiseOp : public Op {
 public:
  HeadwiseOp(const DeltaNet& layer, const LayerCache& cache, const Batch& batch, int heads)
      : layer_(layer), cache_(cache), batch_(batch), heads_(heads) {}

  int plan(int, Buffer&) final { return batch_.sequences * heads_; }

  void run(int task, Worker& worker) final {
    const int index = batch_.sequences - 1 - task / heads_;  // the longest are last in a batch
    const int first = batch_.offsets[index], count = batch_.offsets[index + 1] - first;
    if (count == 0) return;
    uint8_t* block = cache_.blocks[cache_.table[batch_.rows[index]][0]];
    run_head({first, count, batch_.lengths[index] == count, reinterpret_cast<float*>(block)},
             task % heads_, worker);
  }

 protected:
  virtual void run_head(const Sequence& sequence, int head, Worker& worker) const = 0;
  int64_t head_cells() const { return layer_.key_size * layer_.value_size; }

  const DeltaNet layer_;

 private:
  const LayerCache cache_;
  const Batch batch_;
  const int heads_;
};

// Heads here are those of q, then of k, then of v.
class Convolve final : public HeadwiseOp {
 public:
  Convolve(Rows mixed, Rows x, const DeltaNet& layer, const LayerCache& cache, const Batch& batch)
      : HeadwiseOp(layer, cache, batch, 2 * layer.key_heads + layer.value_heads),
        mixed_(mixed),
        x_(x) {}

 private:
  void run_head(const Sequence& sequence, int head, Worker&) const override {
    const int units = 2 * layer_.key_heads, past = layer_.taps.count - 1;
    const int size = head < units ? layer_.key_size : layer_.value_size;
    const int begin = head < units ? head * size : units * layer_.key_size + (head - units) * size;
    const Rows recent{sequence.state + layer_.value_heads * head_cells(), past, 0,
                      layer_.channels()};
    if (sequence.fresh) {
      for (int i = 0; i < past; ++i) std::fill_n(recent[i] + begin, size, 0.0f);
    }
    const auto input = [&](int token) {
      return (token < 0 ? recent[past + token] : x_[sequence.first + token]) + begin;
    };

    for (int token = 0; token < sequence.count; ++token) {
      const float* inputs[kMaxTaps];
      for (int tap = 0; tap <= past; ++tap) inputs[tap] = input(token - past + tap);
      float* out = mixed_[sequence.first + token] + begin;
      Vec squares{};
      for (int i = 0; i < size; i += kLanes) {
        Vec sum{};
        for (int tap = 0; tap <= past; ++tap) {
          sum = fma(load(layer_.taps[tap] + begin + i), load(inputs[tap] + i), sum);
        }
        const Vec value = silu(sum);
        squares = fma(value, value, squares);
        store(out + i, value);
      }
      if (head >= units) continue;
      const float shrink = head < layer_.key_heads ? size : 1;
      const float factor = 1 / std::sqrt((lane_sum(squares) + kUnitEps) * shrink);
      for (int i = 0; i < size; i += kLanes) store(out + i, load(out + i) * factor);
    }
    for (int i = 0; i < past; ++i) {
      std::copy_n(input(sequence.count - past + i), size, recent[i] + begin);
    }
  }

  const Rows mixed_, x_;
};

// One token on one tile. With S as it was before, `out = kept * q @ S + (q . k) * change`, so one
// reading of the tile gives both products.
INLINE void advance(float* out, float* tile, const float* query, const float* key,
                    const float* value, int key_size, Update update) {
  Vec by_key[kRuns][kVectors] = {}, by_query[kRuns][kVectors] = {};
  for (int row = 0; row < key_size; row += kRuns) {
    UNROLL for (int run = 0; run < kRuns; ++run) {
      const Vec k = splat(key[row + run]), q = splat(query[row + run]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        const Vec cell = load(tile + (row + run) * kColumns + v * kLanes);
        by_key[run][v] = fma(k, cell, by_key[run][v]);
        by_query[run][v] = fma(q, cell, by_query[run][v]);
      }
    }
  }
  const Vec kept = splat(update.kept);
  Vec change[kVectors];
  UNROLL for (int v = 0; v < kVectors; ++v) {
    UNROLL for (int run = 1; run < kRuns; ++run) {
      by_key[0][v] += by_key[run][v];
      by_query[0][v] += by_query[run][v];
    }
    change[v] = fma(-kept, by_key[0][v], load(value + v * kLanes)) * update.rate;
    store(out + v * kLanes, fma(kept, by_query[0][v], change[v] * update.query_dot_key));
  }
  for (int row = 0; row < key_size; row += kRuns) {
    UNROLL for (int run = 0; run < kRuns; ++run) {
      const Vec k = splat(key[row + run]);
      UNROLL for (int v = 0; v < kVectors; ++v) {
        float* cell = tile + (row + run) * kColumns + v * kLanes;
        store(cell, fma(k, change[v], load(cell) * kept));
      }
    }
  }
}

class Recur final : public HeadwiseOp {
 public:
  Recur(Rows out, Rows mixed, Rows x, Rows gates, const DeltaNet& layer, const LayerCache& cache,
        const Batch& batch)
      : HeadwiseOp(layer, cache, batch, layer.value_heads),
        out_(out),
        mixed_(mixed),
        x_(x),
        gates_(gates) {}

 private:
  void run_head(const Sequence& sequence, int head, Worker& worker) const override {
    const int key_size = layer_.key_size, size = layer_.value_size;
    const int query = head / (layer_.value_heads / layer_.key_heads) * key_size;
    const int key = query + layer_.key_heads * key_size;
    const int value = 2 * layer_.key_heads * key_size + head * size;
    const int first = sequence.first, end = first + sequence.count;
    float* memory = sequence.state + head * head_cells();
    if (sequence.fresh) std::fill_n(memory, head_cells(), 0.0f);

    Update* updates = worker.scratch.reserve<Update>(sequence.count);
    for (int token = first; token < end; ++token) {
      updates[token - first] = update_of(token, head, mixed_[token] + query, mixed_[token] + key);
    }
    for (int column = 0; column < size; column += kColumns) {
      for (int token = first; token < end; ++token) {
        const float* row = mixed_[token];
        advance(out_[token] + head * size + column, memory + column * key_size, row + query,
                row + key, row + value + column, key_size, updates[token - first]);
      }
    }
    for (int token = first; token < end; ++token) {
      float* out = out_[token] + head * size;
      const float* z = x_[token] + layer_.channels() + head * size;
      rms_norm(out, out, size, layer_.norm);
      for (int i = 0; i < size; i += kLanes) store(out + i, load(out + i) * silu(load(z + i)));
    }
  }

  Update update_of(int token, int head, const float* query, const float* key) const {
    const float b = gates_[token][head];
    const float a = gates_[token][layer_.value_heads + head] + layer_.decay_bias.data[head];
    const float softplus = std::max(a, 0.0f) + std::log1p(std::exp(-std::abs(a)));
    const float log_kept = layer_.decay.data[head] * softplus;
    Vec products{};
    for (int i = 0; i < layer_.key_size; i += kLanes) {
      products = fma(load(query + i), load(key + i), products);
    }
    return {log_kept < kLeastLogKept ? 0 : std::exp(log_kept), 1 / (1 + std::exp(-b)),
            lane_sum(products)};
  }

  const Rows out_, mixed_, x_, gates_;
};

}  // namespace

void add_delta_net(Program& program, Rows out, Rows x, Rows gates, const DeltaNet& layer,
                   const LayerCache& cache, const Batch& batch, Table<uint8_t> scratch) {
  const Rows mixed{reinterpret_cast<float*>(scratch.data), x.count, layer.channels(),
                   layer.channels()};
  program.push_back(std::make_unique<Convolve>(mixed, x, layer, cache, batch));
  program.push_back(std::make_unique<Recur>(out, mixed, x, gates, layer, cache, batch));
  add_rowwise(program, out.count, 1, [=](int token) {
    if (batch.token_rows[token] < 0) std::fill_n(out[token], out.width, 0.0f);
  });
}

}  // namespace cpu
