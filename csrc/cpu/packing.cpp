// Packs a matrix, and reads a row back.
#include "packing.h"

#include "bf16.h"

namespace cpu {
namespace {

// Returns where an FP8 weight is among those of its group.
constexpr int fp8_offset(int column, int input) {
  if (!kIsZen) return input * kStripWidth + column;
  return input / 2 * 2 * kStripWidth + PairPlace(column, input % 2).byte();
}

class Pack final : public Op {
 public:
  Pack(const Matrix& matrix, const Source& source) : m_(matrix), source_(source) {}

  int plan(int, Buffer&) override { return m_.strips(); }

  void run(int strip, Worker&) override {
    uint8_t* target = m_.data + strip * m_.strip_bytes();
    int64_t outputs[kStripWidth];
    for (int column = 0; column < kStripWidth; ++column)
      outputs[column] = m_.output_at(strip, column);
    for (int first = 0; first < m_.inputs; first += m_.group) {
      if (is_scaled(m_.format)) pack_header(target, outputs, first / m_.group);
      pack_weights(target + header_bytes(m_.format), outputs, first);
      target += m_.group_bytes();
    }
  }

 private:
  void pack_header(uint8_t* target, const int64_t* outputs, int group) const {
    const int groups = m_.inputs / m_.group;
    if (is_fp4(m_.format)) {
      const uint8_t* scales = static_cast<const uint8_t*>(source_.scales) + group;
      for (int column = 0; column < kStripWidth; ++column)
        target[column] = scales[outputs[column] * groups];
      return;
    }
    float values[2 * kStripWidth];
    for (int column = 0; column < kStripWidth; ++column) {
      const int64_t index = outputs[column] * groups + group;
      values[column] = static_cast<const float*>(source_.scales)[index] / m_.scale;
      values[kStripWidth + column] = source_.zeros ? source_.zeros[index] : 0;
    }
    for (size_t i = 0; i < header_bytes(m_.format) / sizeof(Half); i += kLanes) {
      store_half(reinterpret_cast<Half*>(target) + i, load(values + i));
    }
  }

  void pack_weights(uint8_t* target, const int64_t* outputs, int first) const {
    const auto same = [](auto bits) { return bits; };
    switch (m_.format) {
      case Format::kFp16:
        return transpose<uint16_t, uint16_t>(target, outputs, first, same);
      case Format::kFp8:
        if constexpr (kIsZen) return pack_fp8_pairs(target, outputs, first);
        return transpose<uint8_t, uint8_t>(target, outputs, first, same);
      case Format::kInt8:
        return transpose<uint32_t, uint8_t>(
            target, outputs, first, [](uint32_t codes) { return codes ^ kInt8Bias * 0x01010101u; });
      default:
        return transpose<uint64_t, uint8_t>(target, outputs, first, [](uint64_t codes) {
          return static_cast<uint32_t>(codes | codes >> 32 << 4);
        });
    }
  }

  void pack_fp8_pairs(uint8_t* target, const int64_t* outputs, int first) const {
    for (int column = 0; column < kStripWidth; ++column) {
      const auto* codes =
          static_cast<const uint8_t*>(source_.weights) + outputs[column] * m_.inputs;
      for (int input = 0; input < m_.group; ++input) {
        target[fp8_offset(column, input)] = codes[first + input];
      }
    }
  }

  // Moves one group, a `Step` of `Weight`s for each column at a time.
  template <class Step, class Weight, class Encode>
  void transpose(uint8_t* target, const int64_t* outputs, int first, Encode encode) const {
    const Weight* weights = static_cast<const Weight*>(source_.weights) + first;
    const int64_t inputs = m_.inputs, group = m_.group;
    for (int input = 0; input < group; input += sizeof(Step) / sizeof(Weight)) {
      for (int column = 0; column < kStripWidth; ++column) {
        const auto encoded = encode(load<Step>(weights + outputs[column] * inputs + input));
        store(target, encoded);
        target += sizeof encoded;
      }
    }
  }

  const Matrix m_;
  const Source source_;
};

// Returns a weight's stored value, before its zero point and scale are applied.
INLINE float code_at(Format format, const uint8_t* weights, int column, int input) {
  const int vector = column / kLanes * kLanes, lane = column % kLanes;
  switch (format) {
    case Format::kFp16:
      return load_half(weights + 2 * (input * kStripWidth + vector))[lane];
    case Format::kFp8: {
      const int offset = fp8_offset(column, input);
      return load_fp8(weights + offset / kLanes * kLanes)[offset % kLanes] * kFp8Factor;
    }
    case Format::kInt8:
      return int8_t(weights[(input / 4 * kStripWidth + column) * 4 + input % 4] ^ kInt8Bias);
    default:
      const int code =
          weights[(input / 8 * kStripWidth + column) * 4 + input % 4] >> (input & 4) & 15;
      return is_fp4(format) ? kFp4Levels[code] - kFp4Zero : code;
  }
}

// Returns a column's scale. Columns from kStripWidth on give the zero points.
float header_at(Format format, const uint8_t* header, int column) {
  const int vector = column / kLanes * kLanes, lane = column % kLanes;
  if (is_fp4(format)) return load_fp4_scales(format, header + vector)[lane] * fp4_factor(format);
  return is_scaled(format) ? load_half(header + vector * sizeof(Half))[lane] : 1;
}

}  // namespace

void add_pack(Program& program, const Matrix& matrix, const Source& source) {
  if (matrix.format == Format::kBf16) {
    return add_pack_bf16(program, matrix, static_cast<const uint16_t*>(source.weights));
  }
  program.push_back(std::make_unique<Pack>(matrix, source));
}

void unpack_row(const Matrix& m, int output, float* row) {
  if (m.format == Format::kBf16) return unpack_bf16_row(m, output, row);
  const int column = output % kStripWidth;
  const uint8_t* group = m.data + output / kStripWidth * m.strip_bytes();
  const float factor = m.scale * (m.output_scales ? m.output_scales[output] : 1);
  for (int first = 0; first < m.inputs; first += m.group, group += m.group_bytes()) {
    const float scale = header_at(m.format, group, column) * factor;
    const float zero = m.format == Format::kInt4Zeros
                           ? header_at(m.format, group, kStripWidth + column)
                       : m.format == Format::kInt4 ? kInt4Zero
                                                   : 0;
    const uint8_t* weights = group + header_bytes(m.format);
    for (int input = 0; input < m.group; ++input) {
      row[first + input] = (code_at(m.format, weights, column, input) - zero) * scale;
    }
  }
}

}  // namespace cpu
