// Makes mma operands from a tile of 16-bit values in shared memory, or from an earlier product.
#pragma once

#include "vectors.cuh"

namespace appliance {

// A row's vectors are permuted by the row's number, so that eight rows' are in different banks.
// The methods that give operands take the 16 x 16 square at (16 * down, 16 * across).
template <int kRows, int kWidth>
struct SharedTile {
  static constexpr int kRowVectors = kWidth / kVector;
  static_assert(kRows % 16 == 0 && kRowVectors % 8 == 0);

  Words cells[kRows][kRowVectors];

  DEVICE Words& at(int row, int vector) { return cells[row][vector ^ row % 8]; }

  DEVICE Words left(int down, int across) const {
    return square<false>(down, across, lane_index() % 16, lane_index() / 16);
  }

  // Returns two right operands for square.T. Words 0 and 1 are for the square's rows 0 to 7.
  DEVICE Words right_of_transpose(int down, int across) const {
    return square<false>(down, across, lane_index() / 16 * 8 + lane_index() % 8,
                         lane_index() / 8 % 2);
  }

  // Returns two right operands for the square itself. Words 0 and 1 are for its columns 0 to 7.
  DEVICE Words right(int down, int across) const {
    return square<true>(down, across, lane_index() % 16, lane_index() / 16);
  }

 private:
  // This is written so that the compiler sees four addresses, and constant offsets from them.
  template <bool kTransposed>
  DEVICE Words square(int down, int across, int row, int half) const {
    const int vector = across / 4 * 8 + (across % 4 * 2 ^ (half ^ lane_index() % 8));
    Words words;
    load_matrices<kTransposed>(words.items, &cells[down * 16 + row][vector]);
    return words;
  }
};

// Holds sixteen rows of a product, in columns of eight as mma leaves them.
template <int kWidth>
struct Products {
  Floats4 columns[kWidth / 8] = {};

  // Adds left @ right to the columns from 16 * across on.
  template <Type kType>
  DEVICE void add(int across, const Words& left, const Words& right) {
    mma<kType>(columns[2 * across].items, left[0], left[1], left[2], left[3], right[0], right[1]);
    mma<kType>(columns[2 * across + 1].items, left[0], left[1], left[2], left[3], right[2],
               right[3]);
  }

  // Returns the 16 columns from 16 * across on, rounded, as the left operand of another product.
  template <Type kType>
  DEVICE Words left(int across) const {
    Words words;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const Floats4& sums = columns[2 * across + i / 2];
      words[i] = pack_pair<kType>(sums[i % 2 * 2], sums[i % 2 * 2 + 1]);
    }
    return words;
  }

  // Returns the lane's value for row g + 8 * lower, and for the n-th of its columns.
  DEVICE float& at(int lower, int n) { return columns[n / 2][2 * lower + n % 2]; }

  static constexpr int kOwnColumns = kWidth / 4;
  static DEVICE int column(int n) { return n / 2 * 8 + lane_index() % 4 * 2 + n % 2; }
};

}  // namespace appliance
