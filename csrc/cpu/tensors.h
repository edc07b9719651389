// Views of the caller's memory. appliance/ops/interface.py says what the fields mean.
#pragma once

#include <cstdint>

namespace cpu {

constexpr int kBlockTokens = 16;

// A Table is a [count, width] view with unit stride along the width.
template <class T>
struct Table {
  T* data = nullptr;
  int count = 0;
  int width = 0;
  int64_t stride = 0;

  T* operator[](int64_t index) const { return data + index * stride; }
  explicit operator bool() const { return data != nullptr; }
};

using Rows = Table<float>;

struct Norm {
  const float* weight = nullptr;  // null: no norm
  float eps = 0;
};

struct Batch {
  int sequences;
  const int32_t *rows, *offsets, *lengths, *token_rows, *positions;
  const int32_t *drafted = nullptr, *rope_rows = nullptr, *visible_ends = nullptr;
};

struct LayerCache {
  Table<uint8_t> blocks;
  Table<int32_t> table;
};

}  // namespace cpu
