// The layout of a packed weight matrix.
//
// Outputs are cut into strips two vectors wide, each contiguous over all inputs, so that a kernel
// reads a strip front to back and every lane sums one output in the order of its inputs. In a gated
// matrix a strip's first vector is of the gate and its second of the up projection.
//
// A strip is a run of groups. A group of a low-bit format starts with kStripWidth scales and, for
// kInt4Zeros, as many zeros. These are float16, but FP4 keeps its own scales of one byte. Then come
// the weights, by step, vector and lane:
//
//   kFp16   a step is 1 input
//   kFp8    1 input; on Zen a pair of inputs, in the order of bf16.h's low bytes
//   kInt8   4 inputs, a byte each, plus kInt8Bias
//   kInt4*  8 inputs: the first four in the low halves of a lane's bytes, the rest in the high
//   k*Fp4   8 inputs, laid out as for kInt4
//
// bf16.h has the layout of kBf16.
#pragma once

#include <algorithm>
#include <cstddef>
#include <memory>
#include <vector>

#include "pool.h"
#include "tensors.h"
#include "vec.h"

namespace cpu {

enum class Format { kBf16, kFp16, kFp8, kInt8, kInt4, kInt4Zeros, kNvFp4, kMxFp4 };

constexpr int kStripWidth = 2 * kLanes;
constexpr int kChunk = 32;           // inputs come in multiples of this
constexpr int kMaxInputs = 1 << 18;  // as many as a `Patch` can tell apart
constexpr int kInt4Zero = 8;
constexpr int kPaletteBytes = kCacheLine;
// Twice an FP4 value is an integer. kFp4Levels has that integer plus kFp4Zero for each code.
constexpr int kFp4Zero = 12;
constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24, 12, 11, 10, 9, 8, 6, 4, 0};

constexpr bool is_int4(Format f) { return f == Format::kInt4 || f == Format::kInt4Zeros; }
constexpr bool is_fp4(Format f) { return f == Format::kNvFp4 || f == Format::kMxFp4; }
constexpr bool is_scaled(Format f) { return f != Format::kBf16 && f != Format::kFp16; }
constexpr int weight_bits(Format f) {
  return is_int4(f) || is_fp4(f) ? 4 : is_scaled(f) ? 8 : f == Format::kBf16 ? 12 : 16;
}
constexpr int header_bytes(Format f) {
  if (f == Format::kBf16) return kPaletteBytes;
  if (is_fp4(f)) return kStripWidth;
  return (is_scaled(f) + (f == Format::kInt4Zeros)) * kStripWidth * sizeof(Half);
}

// Loads the scales of one vector of an FP4 group. They still have to be multiplied by fp4_factor.
INLINE Vec load_fp4_scales(Format f, const uint8_t* scales) {
  return f == Format::kNvFp4 ? load_fp8(scales) : Vec(load_bytes(scales) << 23);
}
// The factor includes a half, because the levels are twice the values.
constexpr float fp4_factor(Format f) { return (f == Format::kNvFp4 ? kFp8Factor : 1) / 2; }

// Holds the high byte of a bfloat16 weight for which its strip's palette has no entry.
struct Patch {
  static constexpr uint32_t kEnd = (1 << 18) - 1;  // the pair that follows a strip's last patch
  uint32_t pair : 18;
  uint32_t place : 6;  // among the pair's bytes
  uint32_t high_byte : 8;
};

struct Matrix {
  Format format;
  int outputs;  // a gated matrix counts the gate's and the up projection's
  int inputs;
  int group;  // how many inputs share a scale; all of them if there are no scales
  bool gated;
  float scale = 1;  // a power of two taken out of the scales, to keep them in float16's range
  uint8_t* data = nullptr;
  const float* bias = nullptr;           // [outputs], or null
  const float* output_scales = nullptr;  // [outputs], or null
  std::shared_ptr<std::vector<Patch>> patches = std::make_shared<std::vector<Patch>>();

  int strips() const { return ceil_div(outputs, kStripWidth); }
  int64_t group_bytes() const {
    return header_bytes(format) + int64_t{group} * kStripWidth * weight_bits(format) / 8;
  }
  int64_t strip_bytes() const { return inputs / group * group_bytes(); }
  int64_t size_bytes() const { return strips() * strip_bytes(); }

  // Returns the output that lane 0 of a strip's vector computes.
  int first_output(int strip, int vector) const {
    return gated ? vector * outputs / 2 + strip * kLanes : strip * kStripWidth + vector * kLanes;
  }

  // The last strip's spare columns repeat the last output.
  int output_at(int strip, int column) const {
    return std::min(first_output(strip, column / kLanes) + column % kLanes, outputs - 1);
  }
};

}  // namespace cpu
