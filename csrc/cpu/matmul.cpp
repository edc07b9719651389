// Cuts a matmul into tasks and tiles.
#include "matmul.h"

#include <algorithm>
#include <array>
#include <optional>
#include <utility>

#include "amx_tiles.h"
#include "fp8_tiles.h"
#include "integer_tiles.h"
#include "matmul_tiles.h"

namespace cpu {
namespace {

// With few rows the matmul waits for memory. Most cores then read two streams faster than one, but
// AMD's with AVX-512 are fastest on a single stream that is prefetched far ahead.
constexpr int kMaxStreams = kIsZen ? 1 : 2;
constexpr int kPrefetchBytes = kIsZen ? 6144 : 2048;
constexpr int kBlockBytes = 256 << 10;      // converted rows fill half of a small L2 cache
constexpr int kMinBlockRows = 48;           // with fewer, reading the weights again would cost more
constexpr int kTaskBytes = 512 << 10;       // a task's weights, where memory is the limit
constexpr int64_t kTaskProducts = 4 << 20;  // a task's products, where arithmetic is the limit

constexpr int kSpareChunks = 16;  // AMX reads this many rows of a chunk, even if it has fewer

#ifdef __AMX_BF16__
template <Restoring kRestoring>
using BestBf16Kernel = AmxKernel<kRestoring>;
#else
template <Restoring kRestoring>
using BestBf16Kernel = Bf16Kernel<kRestoring>;
#endif
#ifdef CPU_IS_ZEN
using BestFp8Kernel = Fp8PairKernel;
#else
using BestFp8Kernel = FloatKernel<Format::kFp8>;
#endif

template <class Kernel>
constexpr int kMaxRows = Kernel::kTileVectors / 2;

template <class Kernel>
constexpr int max_streams(int rows) {
  return std::min(kMaxStreams, kMaxRows<Kernel> / rows);
}

template <class Work>
auto with_kernel(Format format, Work work) {
  switch (format) {
    case Format::kBf16:
      return work(BestBf16Kernel<Restoring::kUse>{});
    case Format::kFp16:
      return work(FloatKernel<Format::kFp16>{});
    case Format::kFp8:
      return work(BestFp8Kernel{});
    case Format::kInt8:
      return work(IntegerKernel<Format::kInt8>{});
    case Format::kInt4:
      return work(IntegerKernel<Format::kInt4>{});
    case Format::kNvFp4:
      return work(Fp4Kernel<Format::kNvFp4>{});
    case Format::kMxFp4:
      return work(Fp4Kernel<Format::kMxFp4>{});
    default:
      return work(IntegerKernel<Format::kInt4Zeros>{});
  }
}

template <class Kernel, int kStreams, int... kIndex>
constexpr auto tile_table(std::integer_sequence<int, kIndex...>) {
  return std::array{
      &Kernel::template multiply<kIndex / kStreams + 1,
                                 std::min(kIndex % kStreams + 1,
                                          max_streams<Kernel>(kIndex / kStreams + 1))>...};
}

template <class Kernel, int kStreams = kMaxStreams>
void multiply_tile(int rows, int streams, const Tile& tile) {
  static constexpr auto kTiles =
      tile_table<Kernel, kStreams>(std::make_integer_sequence<int, kMaxRows<Kernel> * kStreams>());
  kTiles[(rows - 1) * kStreams + streams - 1](tile);
}

// Multiplies one of several row tiles that share a strip. The first restores bfloat16 weights.
template <class Kernel>
void multiply_shared_tile(int rows, bool first, const Tile& tile) {
  if constexpr (!std::is_same_v<Kernel, BestBf16Kernel<Restoring::kUse>>) {
    multiply_tile<Kernel>(rows, 1, tile);
  } else if (first) {
    multiply_tile<BestBf16Kernel<Restoring::kUseAndKeep>, 1>(rows, 1, tile);
  } else {
    multiply_tile<BestBf16Kernel<Restoring::kUseKept>, 1>(rows, 1, tile);
  }
}

INLINE Vec apply_gate(Activation activation, Vec gate, Vec up) {
  if (activation == Activation::kSilu) return silu(gate) * up;
  if (activation == Activation::kGeluTanh) return gelu_tanh(gate) * up;
  constexpr float kLimit = 7, kSteepness = 1.702f;
  gate = vmin(splat(kLimit), gate);
  return gate * sigmoid(kSteepness * gate) * (vmin(splat(kLimit), vmax(splat(-kLimit), up)) + 1.0f);
}

// Scales one strip's sums, adds the bias, applies the gate and stores.
void finish(const Matrix& m, Activation activation, int strip, const Vec* sums, int sums_stride,
            Rows out, Share rows) {
  int first[2], count[2];
  Vec bias[2] = {}, scale[2] = {splat(m.scale), splat(m.scale)};
  for (int v = 0; v < 2; ++v) {
    first[v] = m.first_output(strip, v);
    count[v] = std::max(m.outputs - first[v], 0);
    if (m.bias && count[v]) bias[v] = load_first(m.bias + first[v], count[v], 0);
    if (m.output_scales && count[v])
      scale[v] *= load_first(m.output_scales + first[v], count[v], 0);
  }
  for (int row = rows.begin; row < rows.end; ++row, sums += sums_stride) {
    Vec a = fma(sums[0], scale[0], bias[0]), b = fma(sums[1], scale[1], bias[1]);
    if (m.gated) {
      store(out[row] + first[0], apply_gate(activation, a, b));
    } else {
      if (activation == Activation::kRelu2) a = relu(a) * relu(a), b = relu(b) * relu(b);
      store_first(out[row] + first[0], a, count[0]);
      store_first(out[row] + first[1], b, count[1]);
    }
  }
}

template <class Kernel>
void multiply(const Matrix& m, Activation activation, Worker& worker, Rows out, int first,
              int end) {
  const void* converted = worker.scratch.reserve<uint8_t>(0);
  const int64_t strip_bytes = m.strip_bytes();
  const int row_tiles = ceil_div(out.count, kMaxRows<Kernel>);
  Vec sums[Kernel::kTileVectors];
  Tile tile{.patches = m.patches->data(),
            .groups = m.inputs / m.group,
            .group_chunks = m.group / kChunk,
            .sums = sums};

  if (row_tiles == 1) {
    // Each stream walks its own long run of strips.
    const int run = ceil_div(end - first, max_streams<Kernel>(out.count));
    tile.x = converted;
    tile.stream_bytes = run * strip_bytes;
    tile.ahead_step = kCacheLine;
    for (int strip = first; strip < first + run; ++strip) {
      const int streams = ceil_div(end - strip, run);
      tile.weights = m.data + strip * strip_bytes;
      tile.ahead = tile.weights + kPrefetchBytes;
      multiply_tile<Kernel>(out.count, streams, tile);
      for (int s = 0; s < streams; ++s) {
        finish(m, activation, strip + s * run, sums + 2 * s, 2 * streams, out, {out.count, 1, 0});
      }
    }
    return;
  }

  // A strip stays in the cache for all row tiles, and each prefetches its share of the next one.
  tile.ahead_step = ceil_div(kCacheLine, row_tiles);
  if (m.format == Format::kBf16) tile.kept = worker.kept.reserve<Vec>(2 * m.inputs);
  for (int strip = first; strip < end; ++strip) {
    tile.weights = m.data + strip * strip_bytes;
    for (int index = 0; index < row_tiles; ++index) {
      const Share rows(out.count, row_tiles, index);
      tile.x = static_cast<const Kernel::Chunk*>(converted) + rows.begin * (m.inputs / kChunk);
      tile.ahead = tile.weights + strip_bytes + strip_bytes * index / row_tiles;
      multiply_shared_tile<Kernel>(rows.size(), index == 0, tile);
      finish(m, activation, strip, sums, 2, out, rows);
    }
  }
}

// A task is some strips for one block of rows. Each thread converts the block for itself: that
// costs less than another round of tasks would, and leaves it in the thread's own cache.
class Linear final : public Op {
 public:
  Linear(Rows out, Rows x, const Matrix& matrix, Activation activation)
      : out_(out),
        x_(x),
        m_(matrix),
        activation_(activation),
        blocks_(ceil_div(x.count, rows_per_block(matrix))) {}

  int plan(int threads, Buffer&) override {
    parts_ = blocks_ ? parts_for(threads) : 0;
    return blocks_ * parts_;
  }

  Reads first_reads(int thread, int threads) const override {
    if (blocks_ != 1) return {};
    const int parts = parts_for(threads);
    const Share strips(m_.strips(), parts, Share(parts, threads, thread).begin);
    const int streams =
        with_kernel(m_.format, [&]<class Kernel>(Kernel) { return max_streams<Kernel>(x_.count); });
    const int run = ceil_div(strips.size(), std::max(streams, 1));
    const int64_t strip_bytes = m_.strip_bytes();
    const uint8_t* first = m_.data + strips.begin * strip_bytes;
    return {{first, run < strips.size() ? first + run * strip_bytes : nullptr}, run * strip_bytes};
  }

  void run(int task, Worker& worker) override {
    const int block = task / parts_;
    const Share rows(x_.count, blocks_, block), strips(m_.strips(), parts_, task % parts_);
    if (worker.holds != block) {
      convert_rows(m_, part(x_, rows), nullptr, rows.size(), worker);
      worker.holds = block;
    }
    multiply_strips(m_, activation_, worker, part(out_, rows), strips.begin, strips.end);
  }

 private:
  int parts_for(int threads) const {
    const int64_t products = int64_t{x_.count} / blocks_ * m_.outputs * m_.inputs;
    const int wanted =
        std::max(ceil_div(m_.size_bytes(), kTaskBytes), ceil_div(products, kTaskProducts));
    // Tasks should be long, since their start is not prefetched, but numerous enough to balance.
    const int rounds = std::clamp(wanted / threads, 1, std::max(m_.strips() / threads / 8, 1));
    return std::min(rounds * threads, m_.strips());
  }

  static Rows part(Rows all, Share rows) {
    return {all[rows.begin], rows.size(), all.width, all.stride};
  }

  const Rows out_, x_;
  const Matrix m_;
  const Activation activation_;
  const int blocks_;
  int parts_ = 0;
};

}  // namespace

int rows_per_block(const Matrix& matrix) {
  return with_kernel(matrix.format, [&]<class Kernel>(Kernel) {
    const int row_bytes = matrix.inputs / kChunk * sizeof(typename Kernel::Chunk);
    return std::max(kBlockBytes / row_bytes, kMinBlockRows) / kMaxRows<Kernel> * kMaxRows<Kernel>;
  });
}

void convert_rows(const Matrix& matrix, Rows x, const int32_t* picks, int count, Worker& worker) {
  with_kernel(matrix.format, [&]<class Kernel>(Kernel) {
    const int chunks = matrix.inputs / kChunk, row_tiles = ceil_div(count, kMaxRows<Kernel>);
    auto* converted =
        worker.scratch.reserve<typename Kernel::Chunk>(size_t{1} * count * chunks + kSpareChunks);
    for (int index = 0; index < row_tiles; ++index) {
      const Share rows(count, row_tiles, index);
      for (int row = rows.begin; row < rows.end; ++row) {
        const float* source = x[picks ? picks[row] : row];
        auto* target = converted + rows.begin * chunks + row - rows.begin;
        for (int chunk = 0; chunk < chunks; ++chunk) {
          Kernel::convert(target[chunk * rows.size()], source + chunk * kChunk);
        }
      }
    }
  });
}

void multiply_strips(const Matrix& matrix, Activation activation, Worker& worker, Rows out,
                     int first_strip, int end_strip) {
  if (out.count == 0 || first_strip == end_strip) return;
#ifdef __AMX_BF16__
  std::optional<TileRegisters> registers;
  if (matrix.format == Format::kBf16) registers.emplace();
#endif
  with_kernel(matrix.format, [&]<class Kernel>(Kernel) {
    multiply<Kernel>(matrix, activation, worker, out, first_strip, end_strip);
  });
}

void add_linear(Program& program, Rows out, Rows x, const Matrix& matrix, Activation activation) {
  program.push_back(std::make_unique<Linear>(out, x, matrix, activation));
}

}  // namespace cpu
