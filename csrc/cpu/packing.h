// Packs a matrix of any format into the layout of matrix.h, and reads a row back.
#pragma once

#include "matrix.h"

namespace cpu {

// A row-major matrix to pack: 16-bit weights, or one code to a byte.
struct Source {
  const void* weights;
  const void* scales;    // [outputs, groups], or null: floats, or FP4's bytes
  const uint8_t* zeros;  // [outputs, groups], or null
};

void add_pack(Program& program, const Matrix& matrix, const Source& source);

// Writes one row of an ungated matrix as floats.
void unpack_row(const Matrix& matrix, int output, float* row);

}  // namespace cpu
