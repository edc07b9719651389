// Operators that do nothing but read memory or multiply. Timing them gives the hardware's limits.
#pragma once

#include "pool.h"
#include "tensors.h"

namespace cpu {

// Reads the rows of `memory`. Each task reads `streams` rows side by side.
void add_peak_read(Program& program, Table<uint8_t> memory, int streams);

// Multiplies in registers, with the instruction that the matmul uses for int8 or for bfloat16
// weights. Returns the number of operations, where a multiplication and an addition count as two.
int64_t add_peak_multiply(Program& program, int tasks, bool int8);

}  // namespace cpu
