// Packs bfloat16 weights. One pass chooses the palettes and counts the patches, and a second
// writes.
#include "bf16.h"

#include <algorithm>
#include <numeric>
#include <utility>

namespace cpu {
namespace {

constexpr int kPaletteSize = sizeof(Palette::high_bytes);

Palette& palette_of(const Matrix& m, int strip) {
  return *reinterpret_cast<Palette*>(m.data + strip * m.strip_bytes());
}

class ChoosePalettes final : public Op {
 public:
  ChoosePalettes(const Matrix& matrix, const uint16_t* weights) : m_(matrix), weights_(weights) {}

  int plan(int, Buffer&) override { return m_.strips(); }

  void run(int strip, Worker&) override {
    constexpr int kTallies = 4;  // with a single tally, each increment would wait for the last
    int tallies[kTallies][256] = {};
    for (int column = 0; column < kStripWidth; ++column) {
      const uint16_t* row = weights_ + int64_t{m_.output_at(strip, column)} * m_.inputs;
      for (const uint16_t* end = row + m_.inputs; row < end; row += kTallies) {
        UNROLL for (int i = 0; i < kTallies; ++i)++ tallies[i][row[i] >> 8];
      }
    }
    int counts[256] = {};
    for (const auto& tally : tallies) std::ranges::transform(counts, tally, counts, std::plus{});
    uint8_t bytes[256];
    std::iota(bytes, std::end(bytes), 0);
    std::ranges::partial_sort(bytes, bytes + kPaletteSize, std::greater{},
                              [&](uint8_t byte) { return counts[byte]; });

    Palette& palette = palette_of(m_, strip);
    std::copy_n(bytes, kPaletteSize, palette.high_bytes);
    palette.first_patch =
        int64_t{kStripWidth} * m_.inputs + 1;  // holds the number of patches until `Encode` runs
    for (uint8_t byte : palette.high_bytes) palette.first_patch -= counts[byte];
  }

 private:
  const Matrix m_;
  const uint16_t* const weights_;
};

class Encode final : public Op {
 public:
  Encode(const Matrix& matrix, const uint16_t* weights) : m_(matrix), weights_(weights) {}

  int plan(int, Buffer&) override {
    int64_t total = 0;
    for (int strip = 0; strip < m_.strips(); ++strip) {
      total += std::exchange(palette_of(m_, strip).first_patch, total);
    }
    m_.patches->resize(total);
    return m_.strips();
  }

  void run(int strip, Worker&) override {
    Palette& palette = palette_of(m_, strip);
    uint8_t index_of[256];
    std::ranges::fill(index_of, kPaletteSize);
    for (int index = 0; index < kPaletteSize; ++index) index_of[palette.high_bytes[index]] = index;
    const uint16_t* rows[kStripWidth];
    for (int column = 0; column < kStripWidth; ++column) {
      rows[column] = weights_ + int64_t{m_.output_at(strip, column)} * m_.inputs;
    }

    Patch* patch = m_.patches->data() + palette.first_patch;
    uint8_t* target = reinterpret_cast<uint8_t*>(&palette + 1);
    for (int pair = 0; pair < m_.inputs / 2; pair += 2, target += kBf16StepBytes) {
      uint8_t step[3][sizeof(Words)] = {};
      UNROLL for (int second = 0; second < 2; ++second) {
        for (int column = 0; column < kStripWidth; ++column) {
          UNROLL for (int odd = 0; odd < 2; ++odd) {
            const uint16_t weight = rows[column][2 * (pair + second) + odd];
            const int index = index_of[weight >> 8], place = PairPlace(column, odd).byte();
            step[0][place] |= index % kPaletteSize << 4 * second;
            step[1 + second][place] = weight;
            if (index == kPaletteSize) [[unlikely]] {
              *patch++ = {uint32_t(pair + second), uint32_t(place), uint8_t(weight >> 8)};
            }
          }
        }
      }
      std::memcpy(target, step, sizeof step);
    }
    *patch = {Patch::kEnd};
  }

 private:
  const Matrix m_;
  const uint16_t* const weights_;
};

}  // namespace

void add_pack_bf16(Program& program, const Matrix& matrix, const uint16_t* weights) {
  program.push_back(std::make_unique<ChoosePalettes>(matrix, weights));
  program.push_back(std::make_unique<Encode>(matrix, weights));
}

void unpack_bf16_row(const Matrix& matrix, int output, float* row) {
  const uint8_t* strip = matrix.data + output / kStripWidth * matrix.strip_bytes();
  Bf16Reader reader(strip, matrix.patches->data());
  for (int pair = 0; pair < matrix.inputs / 2; ++pair) {
    Words weights[2];
    reader.read(weights, strip + sizeof(Palette) + pair / 2 * kBf16StepBytes, pair & ~1, pair & 1);
    for (int odd = 0; odd < 2; ++odd) {
      const PairPlace at(output % kStripWidth, odd);
      row[2 * pair + odd] = widen_bf16(weights[at.vector], at.half)[at.lane];
    }
  }
}

}  // namespace cpu
