// A mixture of experts: routing, the two matmuls of each expert, and the weighted sum.
#pragma once

#include <vector>

#include "matmul.h"

namespace cpu {

constexpr int kMaxExperts = 512;
constexpr int kMaxChosen = 32;

// A Stack has a matrix for each expert, and all have the same shape and format.
struct Stack {
  std::vector<Matrix> matrices;
};

struct Experts {
  const Stack *gate_up, *down;
  int chosen;
  Activation activation;
  bool normalize;
  Rows scales, choice_bias;

  int count() const { return down->matrices.size(); }
  int width() const { return down->matrices[0].inputs; }
  int hidden() const { return down->matrices[0].outputs; }
  int64_t scratch_bytes(int tokens) const;
};

void add_mix_experts(Program& program, Rows out, Rows x, Rows scores, const Experts& layer,
                     Rows shared, const Batch& batch, Table<uint8_t> scratch);

}  // namespace cpu
