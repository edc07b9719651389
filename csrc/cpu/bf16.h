// Keeps bfloat16 weights in 12 bits each, with no loss: decoding waits for memory, not arithmetic.
//
// A weight's high byte is its sign and most of its exponent, and nearly all weights of a strip
// share a few of those. So a strip starts with a palette of its 16 commonest, and a weight is its
// low byte and an index into that. The others, about one in 6,000, get theirs from a list of
// patches.
//
// After the palette come steps of two pairs of inputs, in three vectors: the indices, with the
// first pair's in the low half of each byte, and then the low bytes of each pair.
#pragma once

#include "matrix.h"

namespace cpu {

struct alignas(kCacheLine) Palette {
  uint8_t high_bytes[16];
  int64_t first_patch;  // in the matrix's list
};
static_assert(sizeof(Palette) == kPaletteBytes);

constexpr int kBf16StepBytes = 3 * sizeof(Words);

// A strip's weights for a pair of inputs are two vectors, with two weights in each lane. Which two
// is the kernel's choice: both inputs of a column for a dot product, else two columns of one input.
struct PairPlace {
  constexpr PairPlace(int column, int odd)
      : vector(kHasBf16Dot ? column / kLanes : odd),
        lane(column % kLanes),
        half(kHasBf16Dot ? odd : column / kLanes) {}

  // Returns the weight's position among the pair's bytes, from which `zip_bytes` moves it to its
  // lane.
  constexpr int byte() const { return lane / 4 * 16 + vector * 8 + lane % 4 * 2 + half; }

  int vector, lane, half;
};

// Restores the weights of one strip, one pair of inputs at a time.
class Bf16Reader {
 public:
  Bf16Reader() = default;
  INLINE Bf16Reader(const uint8_t* strip, const Patch* patches)
      : palette_(reinterpret_cast<const Palette*>(strip)),
        patch_(patches + palette_->first_patch),
        patched_pair_(patch_->pair) {}

  // `step` points at the step that has this pair.
  INLINE void read(Words (&weights)[2], const uint8_t* step, int first_pair, int second) {
    const Words indices = masked<0x0f0f0f0f>(load<Words>(step) >> 4 * second);
    Words high = look_up_bytes(repeat_16_bytes(palette_->high_bytes), indices);
    if (__builtin_expect_with_probability(patched_pair_ == first_pair + second, true, 0.001)) {
      uint8_t bytes[sizeof high];
      store(bytes, high);
      for (; patch_->pair == patched_pair_; ++patch_) bytes[patch_->place] = patch_->high_byte;
      patched_pair_ = patch_->pair;
      high = load<Words>(bytes);
    }
    const Words low = load<Words>(step + (1 + second) * sizeof(Words));
    weights[0] = zip_bytes<0>(low, high);
    weights[1] = zip_bytes<1>(low, high);
  }

 private:
  const Palette* palette_;
  const Patch* patch_;
  int patched_pair_;
};

// Widens the bfloat16 value in one half of each lane.
INLINE Vec widen_bf16(Words weights, int half) {
  return Vec(half ? masked<0xffff0000>(weights) : weights << 16);
}

void add_pack_bf16(Program& program, const Matrix& matrix, const uint16_t* weights);
void unpack_bf16_row(const Matrix& matrix, int output, float* row);

}  // namespace cpu
