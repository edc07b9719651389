// Implements the embedding, the norms, the rescoring of logits and the copies of rows.
#include "rowwise.h"

#include <cmath>

#include "packing.h"

namespace cpu {

float dot(const float* a, const float* b, int width) {
  Vec products{};
  for (int i = 0; i < width; i += kLanes) products = fma(load(a + i), load(b + i), products);
  return lane_sum(products);
}

void rms_norm(float* out, const float* x, int width, Norm norm) {
  const float factor = 1 / std::sqrt(dot(x, x, width) / width + norm.eps);
  for (int i = 0; i < width; i += kLanes) {
    store(out + i, load(x + i) * factor * load(norm.weight + i));
  }
}

void add_embed(Program& program, Rows out, const Matrix& table, Table<int32_t> history,
               const Batch& batch, float scale) {
  add_rowwise(program, out.count, out.width, [=](int token) {
    float* target = out[token];
    const int row = batch.token_rows[token];
    const int entry = row < 0 ? table.outputs : history[row][batch.positions[token]];
    if (entry >= table.outputs) return static_cast<void>(std::fill_n(target, out.width, 0.0f));
    unpack_row(table, entry, target);
    for (int i = 0; i < out.width; i += kLanes) store(target + i, load(target + i) * scale);
  });
}

// A task takes as many classes of one row as a vector has lanes.
void add_rescore(Program& program, Rows logits, Rows x, const Matrix& head, int classes) {
  const int parts = classes / kLanes;
  add_tasks(program, logits.count * parts, [=](int task, Worker& worker) {
    const int row = task / parts, first = task % parts * kLanes;
    Vec highest = splat(-kInfinity);
    Ints best = splat_int(first);
    for (int token = first; token < logits.width; token += classes) {
      const Vec scores = load_first(logits[row] + token, logits.width - token, -kInfinity);
      best = scores > highest ? splat_int(token) : best;
      highest = vmax(scores, highest);
    }
    float* weights = worker.scratch.reserve<float>(x.width);
    for (int lane = 0; lane < kLanes; ++lane) {
      unpack_row(head, best[lane] + lane, weights);
      logits[row][best[lane] + lane] = dot(weights, x[row], x.width);
    }
  });
}

void add_add_norm(Program& program, Rows out, Rows residual, Rows delta, Norm norm, Norm delta_norm,
                  float scale) {
  add_rowwise(program, out.count, out.width, [=](int token) {
    float* sum = residual[token];
    if (delta) {
      const float* change = delta[token];
      if (delta_norm.weight) {
        rms_norm(out[token], change, out.width, delta_norm);
        change = out[token];
      }
      for (int i = 0; i < out.width; i += kLanes) {
        store(sum + i, (load(sum + i) + load(change + i)) * scale);
      }
    }
    if (norm.weight) {
      rms_norm(out[token], sum, out.width, norm);
    } else {
      std::copy_n(sum, out.width, out[token]);
    }
  });
}

void add_take(Program& program, Rows out, Rows x, const int32_t* index) {
  add_rowwise(program, out.count, out.width,
              [=](int row) { std::copy_n(x[index[row]], out.width, out[row]); });
}

void add_put_rows(Program& program, Rows target, const int32_t* index, Rows x) {
  add_rowwise(program, x.count, x.width, [=](int row) {
    if (index[row] >= 0) std::copy_n(x[row], x.width, target[index[row]]);
  });
}

void add_add_at(Program& program, int32_t* words, const int32_t* table, const int32_t* index,
                int count) {
  add_rowwise(program, count, 1, [=](int i) {
    if (index[i] >= 0) words[i] += table[index[i]];
  });
}

void add_put(Program& program, int32_t* target, const int32_t* index, const int32_t* values,
             int count) {
  add_rowwise(program, count, 1, [=](int i) { target[index[i]] = values[i]; });
}

}  // namespace cpu
