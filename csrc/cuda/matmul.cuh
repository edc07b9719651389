// Declares the product with packed weights, and holds the parts that its two kernels share.
#pragma once

#include "weights.cuh"

namespace appliance {

constexpr int kThinTile = 8;  // tokens
constexpr int kNarrowTile = 16;
constexpr int kWideTile = 64;

inline int tile_for(int tokens, Product product) {
  if (product == Product::kStreamed || tokens <= kThinTile) return kThinTile;
  return tokens <= kNarrowTile ? kNarrowTile : kWideTile;
}

// The tokens order[first] to order[first + count - 1] are multiplied by one matrix of a stack.
struct alignas(16) Tile {
  int matrix;
  int first;
  int count;  // This is 0 for the tiles that the routing left over.
};

struct Tiling {
  Product product;
  int tile_tokens;  // from tile_for
  int count;
  const Tile* tiles;  // If this is null, the tiles take the rows of x in turn.
  const int* order;   // These are rows of out.
  int fan_out;        // Row r of out comes from row r / fan_out of x.
};

DEVICE Tile tile_of_block(const Tiling& tiling, const Matrix& x) {
  if (tiling.tiles) return tiling.tiles[blockIdx.x];
  const int first = blockIdx.x * tiling.tile_tokens;
  return {0, first, min(tiling.tile_tokens, x.rows - first)};
}

DEVICE int row_of_token(const Tiling& tiling, const Tile& tile, int token) {
  return tiling.tiles ? tiling.order[tile.first + token] : tile.first + token;
}

// Adds one step to a lane's outputs j and j + 1, for eight tokens. The weights are mma's 16-row
// operand and the tokens its 8-column one, so that a few tokens waste little.
template <Type kType>
DEVICE void add_products(float (&sums)[4], const Words (&weights)[4], int j, const Words& x) {
  const Words &upper = weights[j], &lower = weights[j + 1];
  mma<kType>(sums, upper[0], lower[0], upper[1], lower[1], x[0], x[1]);
  mma<kType>(sums, upper[2], lower[2], upper[3], lower[3], x[2], x[3]);
}

// Does the same for the weights from `decode_step`. Codes enter as exact small numbers, and the
// step's sums are scaled in float32, so nothing is rounded that the format has not rounded already.
template <Type kType, Format kFormat>
DEVICE void add_scaled_products(float (&sums)[4], const Words (&weights)[4], int j, const Words& x,
                                const Scales<kFormat>& scales) {
  if constexpr (kScaledLater<kFormat>) {
    float unscaled[4] = {};
    add_products<kType>(unscaled, weights, j, x);
#pragma unroll
    for (int i = 0; i < 4; ++i) sums[i] += unscaled[i] * scales[j + i / 2];
  } else {
    add_products<kType>(sums, weights, j, x);
  }
}

// Applies the scales and biases of a lane's four outputs. `strip` counts through a whole stack.
template <Format kFormat>
struct Finish {
  Floats4 scales = {1, 1, 1, 1};
  Floats4 bias = {};

  DEVICE Finish(const Weights& weights, int64_t strip) {
    const int64_t output = strip * kStripOutputs + lane_index() / 4 * 4;
    if constexpr (kFormat == Format::kFp4) scales = load<Floats4>(weights.output_scales + output);
    if (weights.bias) bias = load<Floats4>(weights.bias + output);
  }

  static DEVICE void prefetch(const Weights& weights, int64_t strip) {
    if (kFormat == Format::kFp4) prefetch_to_l2(weights.output_scales + strip * kStripOutputs);
    if (weights.bias) prefetch_to_l2(weights.bias + strip * kStripOutputs);
  }

  DEVICE float operator()(float sum, int j) const { return sum * scales[j] + bias[j]; }
};

// Stores a token's four outputs from `output` on.
template <Type kType>
DEVICE void store_outputs(const Matrix& out, int row, int output, Floats4 values,
                          const Nonlinearity& activation) {
  if (activation.gated) {
    if (output / 2 >= out.width) return;
    store(row_of<uint16_t>(out, row) + output / 2,
          pack_pair<kType>(activation(values[0], values[1]), activation(values[2], values[3])));
  } else if (out.type == Type::kFloat32) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (output + j < out.width) row_of<float>(out, row)[output + j] = values[j];
    }
  } else if (output < out.width) {
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] *= activation.squares ? relu(values[j]) : 1;
    store(row_of<uint16_t>(out, row) + output,
          Pack<uint32_t, 2>{pack_pair<kType>(values[0], values[1]),
                            pack_pair<kType>(values[2], values[3])});
  }
}

// `multiply` calls this for thin tiles. It is in matvec.cu.
void multiply_thin(const Context& context, Matrix out, Matrix x, Weights weights,
                   Nonlinearity activation, Tiling tiling);

// With a gated activation, out is half as wide as the matrix's outputs.
void multiply(const Context& context, Matrix out, Matrix x, Weights weights,
              Nonlinearity activation, Tiling tiling);

}  // namespace appliance
