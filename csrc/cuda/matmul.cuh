// The matrix product on packed weights, as the experts use it.
#pragma once

#include "weights.cuh"

namespace appliance {

constexpr int kNarrowTile = 16;  // tokens
constexpr int kWideTile = 64;

// Some tokens that go through one matrix of a stack: order[first] to order[first + count - 1].
struct alignas(16) Tile {
  int matrix;
  int first;
  int count;  // 0 for the tiles that the routing left over
};

struct Tiling {
  int tile_tokens;  // kNarrowTile or kWideTile
  int count;
  const Tile* tiles;  // none: every row of x in turn, through the first matrix
  const int* order;   // rows of out
  int fan_out;        // row r of out comes from row r / fan_out of x
};

// With an activation the matrix is gated, and out is half as wide as its outputs.
void multiply(const Context& context, Matrix out, Matrix x, Weights weights, Activation activation,
              Tiling tiling);

}  // namespace appliance
