// Runs Mamba-2.
//
// A sequence's state is S in tiles, [heads][head_size / kElements][state_size][kElements], and then
// the convolution's. A lane has one element of a head, and a tile goes through all tokens at once.
#include "mamba.h"

#include "rowwise.h"

namespace cpu {
namespace {

constexpr int kElements = 16;
constexpr int kElementVectors = kElements / kLanes;
constexpr int kTokensAtOnce = std::max(kAccumulators / 6 / kElementVectors, 1);
constexpr int kConvolvedAtOnce = 512;  // channels

struct Step {
  float size, kept;
};

// Applies kTokens tokens, from `token` on, to one tile in one pass. Writes each `S @ C` to `out`,
// unless that is absent. `x`, `b` and `c` are where the tile's inputs, B and C are in `mixed`.
template <int kTokens>
INLINE void scan(Rows out, float* tile, Rows mixed, int token, int x, int b, int c, int state_size,
                 const Step* steps) {
  constexpr int kSums = 4;  // interleaved, to have several in flight
  Vec kept[kTokens], inputs[kTokens][kElementVectors], sums[kTokens][kSums][kElementVectors] = {};
  const float* rows[kTokens];
  UNROLL for (int t = 0; t < kTokens; ++t) {
    prefetch_ahead(mixed, token + t, x, kElements);
    prefetch_ahead(out, token + t, x, kElements);
    rows[t] = mixed[token + t];
    kept[t] = splat(steps[t].kept);
    UNROLL for (int v = 0; v < kElementVectors; ++v) {
      inputs[t][v] = load(rows[t] + x + v * kLanes) * steps[t].size;
    }
  }
  for (int first = 0; first < state_size; first += kSums) {
    UNROLL for (int run = 0; run < kSums; ++run) {
      UNROLL for (int v = 0; v < kElementVectors; ++v, tile += kLanes) {
        Vec cell = load(tile);
        UNROLL for (int t = 0; t < kTokens; ++t) {
          cell = fma(inputs[t][v], splat(rows[t][b + first + run]), cell * kept[t]);
          sums[t][run][v] = fma(cell, splat(rows[t][c + first + run]), sums[t][run][v]);
        }
        store(tile, cell);
      }
    }
  }
  if (!out) return;
  UNROLL for (int t = 0; t < kTokens; ++t) {
    UNROLL for (int v = 0; v < kElementVectors; ++v) {
      UNROLL for (int run = 1; run < kSums; ++run) sums[t][0][v] += sums[t][run][v];
      store(out[token + t] + x + v * kLanes, sums[t][0][v]);
    }
  }
}

void scan_head(const Mamba& layer, const RecurrentPass& pass, const Sequence& sequence, int head,
               Worker& worker) {
  const int state_size = layer.state_size;
  const int write = layer.width() + head / (layer.heads / layer.groups) * state_size;
  const int read = write + layer.groups * state_size;
  const int begin = head * layer.head_size, end = begin + layer.head_size;
  const Rows mixed = layer.convolution.mixed(pass);

  Step* steps = worker.scratch.reserve<Step>(sequence.count);
  for (int token = sequence.first; token < sequence.end(); ++token) {
    const float size = softplus(pass.gates[token][head] + layer.step_bias.data[head]);
    steps[token - sequence.first] = {size, kept_share(layer.decay.data[head] * size)};
  }
  for (int at = begin; at < end; at += kElements) {
    float* tile = sequence.open(int64_t{at} * state_size, kElements * state_size, worker);
    int done = 0;
    for (; done + kTokensAtOnce <= sequence.count; done += kTokensAtOnce) {
      scan<kTokensAtOnce>(pass.out, tile, mixed, sequence.first + done, at, write, read, state_size,
                          steps + done);
    }
    for (; done < sequence.count; ++done) {
      scan<1>(pass.out, tile, mixed, sequence.first + done, at, write, read, state_size,
              steps + done);
    }
  }
  if (!pass.out) return;
  const Vec skip = splat(layer.skip.data[head]);
  for (int token = sequence.first; token < sequence.end(); ++token) {
    prefetch_ahead(pass.x, token, mixed.width + begin, layer.head_size);
    float* out = pass.out[token];
    const float* z = pass.x[token] + mixed.width;
    for (int i = begin; i < end; i += kLanes) {
      store(out + i, fma(skip, load(mixed[token] + i), load(out + i)) * silu(load(z + i)));
    }
  }
}

}  // namespace

void add_mamba(Program& program, const Mamba& layer, const RecurrentPass& pass) {
  const int channels = layer.convolution.channels();
  add_by_sequence(program, pass, ceil_div(channels, kConvolvedAtOnce),
                  [=](const Sequence& sequence, int part, Worker&) {
                    const int begin = part * kConvolvedAtOnce;
                    layer.convolution.apply(pass, sequence, layer.width() * layer.state_size, begin,
                                            std::min(kConvolvedAtOnce, channels - begin));
                  });
  add_by_sequence(program, pass, layer.heads, [=](const Sequence& sequence, int head, Worker& w) {
    scan_head(layer, pass, sequence, head, w);
  });
  add_rowwise(program, pass.out.count, layer.width(), [=](int token) {
    float* out = pass.out[token];
    if (pass.batch.token_rows[token] < 0)
      return static_cast<void>(std::fill_n(out, layer.width(), 0.0f));
    for (int at = 0, size = layer.width() / layer.groups; at < layer.width(); at += size) {
      rms_norm(out + at, out + at, size, {layer.norm.weight + at, layer.norm.eps});
    }
  });
}

}  // namespace cpu
