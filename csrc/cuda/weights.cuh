// Defines the layout of packed weights, and decodes their codes to 16-bit floats without rounding.
//
// A strip is 32 outputs and a step 32 inputs. With g = lane / 4 and t = lane % 4, a lane's share of
// a step is a chunk from each of the outputs 4g to 4g + 3: their inputs 8t to 8t + 7. The codes are
//
//   [strip][step][part][lane][16 bytes]
//
// where a lane's four chunks fill one part at 4 bits, two at 8 and four at 16. A 4-bit chunk has
// the even inputs in its low half and the odd ones in its high half. The scales are float32
//
//   [strip][group][output in the strip]
//
// and in int4 the lowest four bits of a scale hold the group's zero. A gated matrix alternates
// the gate's and the up projection's outputs.
//
// NVFP4 and MXFP4 are one format here, with groups of 16 or 32. A scale is a byte of 5 exponent and
// 3 mantissa bits, and stands for 1.m * 2^(e - 29); a float32 for each output makes up the rest. A
// code times such a scale is exact in 16 bits, so FP4 is scaled as it is decoded.
//
// A lone 16-bit matrix, and any for FP8 arithmetic, lies by rows instead: codes [output][input] and
// scales [group][output]. appliance/ops/cuda/weights.py writes these layouts.
#pragma once

#include "vectors.cuh"

namespace appliance {

constexpr int kStripOutputs = 32;
constexpr int kStepInputs = 32;

template <Format kFormat>
constexpr int kChunkWords =
    kFormat == Format::kDense ? 4 : (kFormat == Format::kInt4 || kFormat == Format::kFp4 ? 1 : 2);

template <Format kFormat>
using Chunk = Pack<uint32_t, kChunkWords<kFormat>>;

// This says whether `decode_step` leaves the weights to be scaled.
template <Format kFormat>
constexpr bool kScaledLater = kFormat != Format::kDense && kFormat != Format::kFp4;

// These are the scales of a lane's four outputs, for one step.
template <Format kFormat>
using Scales = std::conditional_t<kFormat == Format::kFp4, uint32_t, Floats4>;

// Returns an FP4 chunk's values, times byte `j` of `scales`, as four pairs. At the low end of a
// float's exponent, a code's bits are the same number but for the bias, which the scale undoes.
template <Type kType>
DEVICE Words decode_fp4(uint32_t chunk, uint32_t scales, int j) {
  constexpr bool kBfloat = kType == Type::kBfloat16;
  // Each pair has its bits here in both halves. In bfloat16 the first two need only one shift.
  constexpr int kSignBits[] = {15, 12, 14, 13}, kSizeBits[] = {6, 3, 9, 0};
  constexpr int kSizeBit = kBfloat ? 6 : 9;
  constexpr uint32_t kSigns = 0x80008000, kSizes = 0x00070007 << kSizeBit;
  const uint32_t twice = __byte_perm(scales, 0, 0x4040 + 0x0101 * j);
  const uint32_t scale = kBfloat ? twice * 16 + 0x70007000 : twice * 128;
  Words pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int up = kSizeBit - kSizeBits[i];
    const uint32_t sizes = up < 0 ? chunk >> -up : chunk << up,
                   signs = chunk << (15 - kSignBits[i]);
    const uint32_t bits = up == 15 - kSignBits[i] ? signs & (kSigns | kSizes)
                                                  : mask_and_set(signs, kSigns, sizes & kSizes);
    pairs[i] = fma_pair<kType>(bits, scale, kSigns);
  }
  return pairs;
}

// Returns any other chunk's values as four pairs, less the zero point and not yet scaled.
template <Type kType, Format kFormat>
DEVICE Words decode(const Chunk<kFormat>& chunk, float scale) {
  constexpr bool kBfloat = kType == Type::kBfloat16;
  // At 128 in bfloat16 and at 1024 in float16, the mantissa counts in ones.
  constexpr uint32_t kOffset = kBfloat ? 0x43004300 : 0x64006400;
  constexpr uint32_t kOne = kBfloat ? 0x3f803f80 : 0x3c003c00;
  constexpr uint32_t kSigns = 0x80008000;
  Words pairs;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if constexpr (kFormat == Format::kDense) {
      pairs[i] = chunk[i];
    } else if constexpr (kFormat == Format::kInt4) {
      const uint32_t minus_zero = (__float_as_uint(scale) & 0xf) * 0x10001 + (kOffset | kSigns);
      pairs[i] =
          fma_pair<kType>(mask_and_set(chunk[0] >> 4 * i, 0x000f000f, kOffset), kOne, minus_zero);
    } else {
      const uint32_t bytes =
          __byte_perm(chunk[i / 2], 0, i % 2 ? 0x3322 : 0x1100);  // Each is doubled.
      if constexpr (kFormat == Format::kInt8) {
        // A code is its low seven bits, less 128 if the eighth is set.
        pairs[i] = fma_pair<kType>(mask_and_set(bytes, 0x007f007f, kOffset), kOne,
                                   mask_and_set(bytes, 0x00800080, kOffset | kSigns));
      } else {
        // E4M3's bits in the wider fields are the same number but for the exponent's bias.
        constexpr uint32_t kRebias = kBfloat ? 0x7b807b80 : 0x5c005c00;  // 2^120, 2^8
        const uint32_t magnitudes = (bytes & 0x007f007f) << (kBfloat ? 4 : 7);
        pairs[i] = fma_pair<kType>(magnitudes | (bytes & kSigns), kRebias, kSigns);
      }
    }
  }
  return pairs;
}

// Decodes a lane's whole share of a step. weights[j] is for output 4g + j.
template <Type kType, Format kFormat>
DEVICE void decode_step(Words (&weights)[4], const Words (&parts)[kChunkWords<kFormat>],
                        const Scales<kFormat>& scales) {
#pragma unroll
  for (int j = 0; j < 4; ++j) {
    Chunk<kFormat> chunk;
#pragma unroll
    for (int i = 0; i < kChunkWords<kFormat>; ++i) {
      const int word = j * kChunkWords<kFormat> + i;
      chunk[i] = parts[word / 4][word % 4];
    }
    if constexpr (kFormat == Format::kFp4) {
      weights[j] = decode_fp4<kType>(chunk[0], scales, j);
    } else {
      weights[j] = decode<kType, kFormat>(chunk, scales[j]);
    }
  }
}

// The result is in units of 2^-31 and rounded up, so that `group_of_step` needs no division.
inline uint32_t groups_per_step_of(const Weights& weights) {
  if (weights.format == Format::kFp4) return 0;  // FP4 finds its scales by the step.
  return ceil_div<uint32_t>(1u << 31, weights.inputs / kStepInputs / weights.groups);
}

DEVICE size_t group_of_step(int step, uint32_t groups_per_step) {
  return __umulhi(2 * step, groups_per_step);
}

// The scales that a step of a strip needs are one run of bytes: a group's, or in FP4 perhaps two.
template <Format kFormat>
struct ScaleRuns {
  static constexpr bool kIsFp4 = kFormat == Format::kFp4;
  static constexpr int kGroupBytes = sizeof(Scales<kFormat>) * kStripOutputs / 4;

  const char* first;
  int bytes;  // This is the length of a run.

  DEVICE ScaleRuns(const Weights& weights, int64_t strip)
      : first(kFormat == Format::kDense ? nullptr
                                        : weights.scales + strip * weights.groups * kGroupBytes),
        bytes(kIsFp4 && weights.groups * kStepInputs > weights.inputs ? 2 * kGroupBytes
                                                                      : kGroupBytes) {}

  DEVICE size_t offset_of(int step, uint32_t groups_per_step) const {
    return kIsFp4 ? static_cast<uint32_t>(step * bytes)
                  : group_of_step(step, groups_per_step) * kGroupBytes;
  }

  // Returns the index of this lane's `Scales` within a run.
  DEVICE int own() const {
    return lane_index() / 4 + (kIsFp4 && bytes > kGroupBytes ? lane_index() % 4 / 2 * 8 : 0);
  }
};

inline void require_groups(const Weights& weights) {
  const int group = weights.inputs / weights.groups;
  require(weights.inputs % kStepInputs == 0 && weights.inputs % weights.groups == 0 &&
              (weights.format == Format::kFp4 ? group == 16 || group == 32 : group % 32 == 0),
          "a group must be a multiple of 32 inputs, or in FP4 16 or 32");
}

// Calls `run` with the type and the format as constants.
template <class Run>
void specialize(Type type, Format format, Run run) {
  const auto with_type = [&](auto constant) {
    specialize(type, [&](auto type_constant) { run(type_constant, constant); });
  };
  if (format == Format::kDense) with_type(std::integral_constant<Format, Format::kDense>{});
  if (format == Format::kInt8) with_type(std::integral_constant<Format, Format::kInt8>{});
  if (format == Format::kInt4) with_type(std::integral_constant<Format, Format::kInt4>{});
  if (format == Format::kFp8) with_type(std::integral_constant<Format, Format::kFp8>{});
  if (format == Format::kFp4) with_type(std::integral_constant<Format, Format::kFp4>{});
}

}  // namespace appliance
