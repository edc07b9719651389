// Implements the gates, the soft cap on logits, and the gathering of columns.
#include "elementwise.h"

#include "rowwise.h"

namespace cpu {
namespace {

// Near zero this uses the Taylor series, since 1 - e^-2x loses its precision there.
INLINE Vec vtanh(Vec x) {
  constexpr float kSeriesEnd = 0.3f;
  const Vec square = x * x, decayed = vexp(-2.0f * vabs(x));
  Vec series = splat(62.0f / 2835);
  UNROLL for (float term : {-17.0f / 315, 2.0f / 15, -1.0f / 3, 1.0f}) {
    series = fma(series, square, splat(term));
  }
  const Vec magnitude = (1.0f - decayed) / (1.0f + decayed);
  return vabs(x) < kSeriesEnd ? x * series : x < 0.0f ? -magnitude : magnitude;
}

}  // namespace

void add_gate(Program& program, Rows out, Rows x, Rows gates, Gate gate) {
  add_rowwise(program, out.count, out.width, [=](int token) {
    for (int i = 0; i < out.width; i += kLanes) {
      const Vec g = load(gates[token] + i);
      const Vec open = gate == Gate::kSigmoid ? sigmoid(g)
                       : gate == Gate::kSilu  ? silu(g)
                       : gate == Gate::kRelu  ? relu(g)
                                              : gelu_tanh(g);
      store(out[token] + i, load(x[token] + i) * open);
    }
  });
}

void add_soft_cap(Program& program, Rows logits, float cap) {
  constexpr int kPiece = 8192;  // one row of logits is enough work for several threads
  const int pieces = ceil_div(logits.width, kPiece);
  add_rowwise(program, logits.count * pieces, std::min(kPiece, logits.width), [=](int piece) {
    float* row = logits[piece / pieces];
    const int begin = piece % pieces * kPiece, end = std::min(begin + kPiece, logits.width);
    for (int i = begin; i < end; i += kLanes) {
      store_first(row + i, vtanh(load_first(row + i, end - i, 0) / cap) * cap, end - i);
    }
  });
}

void add_clear(Program& program, Rows x) {
  add_rowwise(program, x.count, x.width, [=](int row) { std::fill_n(x[row], x.width, 0.0f); });
}

void add_take_columns(Program& program, Rows out, Rows x, const int32_t* index) {
  add_rowwise(program, out.count, out.width, [=](int token) {
    for (int i = 0; i < out.width; ++i)
      out[token][i] = index[i] < 0 ? -kInfinity : x[token][index[i]];
  });
}

}  // namespace cpu
