// Operators that treat each token by itself: embedding, norms and moves.
#pragma once

#include <algorithm>
#include <utility>

#include "matrix.h"

namespace cpu {

// Adds an operator that calls `work(row)` for `count` rows that take about `width` steps each.
template <class Work>
void add_rowwise(Program& program, int count, int width, Work work) {
  class Rowwise final : public Op {
   public:
    Rowwise(int count, int width, Work work) : count_(count), width_(width), work_(work) {}

    int plan(int threads, Buffer&) override {
      constexpr int kMinTaskSteps = 4096;  // less is done sooner than handed to another thread
      const int worthwhile = ceil_div(int64_t{count_} * width_, kMinTaskSteps);
      return tasks_ = std::min({count_, worthwhile, 2 * threads});
    }

    void run(int task, Worker&) override {
      const Share rows(count_, tasks_, task);
      for (int row = rows.begin; row < rows.end; ++row) work_(row);
    }

   private:
    const int count_, width_;
    const Work work_;
    int tasks_ = 0;
  };
  program.push_back(std::make_unique<Rowwise>(count, width, work));
}

// `width` is a multiple of kLanes.
float dot(const float* a, const float* b, int width);

// `out` may be `x`.
void rms_norm(float* out, const float* x, int width, Norm norm);

void add_embed(Program& program, Rows out, const Matrix& table, Table<int32_t> history,
               const Batch& batch, float scale);
void add_rescore(Program& program, Rows logits, Rows x, const Matrix& head, int classes);
void add_add_norm(Program& program, Rows out, Rows residual, Rows delta, Norm norm, Norm delta_norm,
                  float scale);
void add_take(Program& program, Rows out, Rows x, const int32_t* index);
void add_put_rows(Program& program, Rows target, const int32_t* index, Rows x);
void add_add_at(Program& program, int32_t* words, const int32_t* table, const int32_t* index,
                int count);
void add_put(Program& program, int32_t* target, const int32_t* index, const int32_t* values,
             int count);

}  // namespace cpu
