// Multiplies activations by a packed matrix.
#pragma once

#include "matrix.h"

namespace cpu {

// The first three are for a gated matrix, and the others for a plain one.
enum class Activation { kSilu, kGeluTanh, kClampedSwiglu, kRelu2, kNone };

// Computes `out = activation(x @ matrix.T + bias)`, or for a gated matrix `activation(gate) * up`.
void add_linear(Program& program, Rows out, Rows x, const Matrix& matrix, Activation activation);

// The functions below are the parts of a matmul, for an operator that divides the work itself.

// Returns how many rows to convert at a time, so that they stay in the cache.
int rows_per_block(const Matrix& matrix);

// Converts the rows `x[picks[i]]`, or with no `picks` all of `x`, to what the matrix multiplies.
// They stay in the worker's scratch.
void convert_rows(const Matrix& matrix, Rows x, const int32_t* picks, int count, Worker& worker);

// Computes the outputs of some strips for the `out.count` converted rows.
void multiply_strips(const Matrix& matrix, Activation activation, Worker& worker, Rows out,
                     int first_strip, int end_strip);

}  // namespace cpu
