// Computes x @ W.T for up to eight tokens, where only the speed of reading the weights matters.
//
// A block takes one strip of outputs, and its warps take turns along the inputs. Weights go from
// global memory straight into mma operands, so the warps meet only once, to add up their sums.
#include <algorithm>

#include "matmul.cuh"

namespace appliance {
namespace {

constexpr int kMaxWarps = 16;
constexpr int kPrefetchedBytes = 8 << 20;  // An H100 reads about this during a small kernel.

// A warp loads as many steps at once as its registers hold.
template <Format kFormat>
constexpr int kTurnSteps = kFormat == Format::kDense ? 2 : 4;

// sums[p] is for the lane's outputs 2p and 2p + 1, each for the tokens 2t and 2t + 1.
using Sums = Floats4[2];
using Cells = Floats4[kMaxWarps][2][kLanes];

template <Type kType, Format kFormat>
DEVICE void add_step(Sums& sums, const Words (&parts)[kChunkWords<kFormat>], const Words& inputs,
                     const Scales<kFormat>& scales) {
  Words weights[4];
  decode_step<kType, kFormat>(weights, parts, scales);
#pragma unroll
  for (int j = 0; j < 4; j += 2) {
    add_scaled_products<kType, kFormat>(sums[j / 2].items, weights, j, inputs, scales);
  }
}

// The strips are numbered through a whole stack of matrices.
DEVICE int64_t strip_of_block(int matrix) { return int64_t{matrix} * gridDim.y + blockIdx.y; }

// This is a lane's position in a strip. `x` is its token's row.
template <Type kType, Format kFormat, bool kStreamed>
struct StripCursor {
  static constexpr int kParts = kChunkWords<kFormat>;
  static constexpr int kFewestSteps = 1;

  const Words* codes;
  const uint16_t* x;
  ScaleRuns<kFormat> runs;
  uint32_t groups_per_step;
  int step = 0;

  DEVICE StripCursor(const Weights& weights, int matrix, const uint16_t* x,
                     uint32_t groups_per_step)
      : codes(codes_of(weights, strip_of_block(matrix)) + lane_index()),
        x(x + lane_index() % 4 * kVector),
        runs(weights, strip_of_block(matrix)),
        groups_per_step(groups_per_step) {
    if constexpr (kFormat != Format::kDense) runs.first += runs.own() * sizeof(Scales<kFormat>);
  }

  static DEVICE const Words* codes_of(const Weights& weights, int64_t strip) {
    return reinterpret_cast<const Words*>(weights.codes.raw) +
           strip * (weights.inputs / kStepInputs) * kParts * kLanes;
  }

  static DEVICE void prefetch(const Weights& weights, int steps, uint32_t groups_per_step) {
    if (threadIdx.x > 0) return;
    prefetch_run_to_l2(codes_of(weights, blockIdx.y), steps * kParts * kLanes * sizeof(Words));
    if constexpr (kFormat != Format::kDense) {
      const ScaleRuns<kFormat> runs(weights, blockIdx.y);
      prefetch_run_to_l2(runs.first, runs.offset_of(steps - 1, groups_per_step) + runs.bytes);
    }
  }

  DEVICE void skip(int steps) {
    step += steps;
    codes += steps * kParts * kLanes;
    x += steps * kStepInputs;
  }

  template <int kSteps>
  DEVICE void add_steps(Sums& sums) const {
    Words parts[kSteps][kParts], inputs[kSteps];
    Scales<kFormat> factors[kSteps] = {};
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        const Words* part = codes + (s * kParts + i) * kLanes;
        parts[s][i] = kStreamed ? load_streamed<Words>(part) : load_once<Words>(part);
      }
      if constexpr (kFormat != Format::kDense) {
        factors[s] = load<Scales<kFormat>>(runs.first + runs.offset_of(step + s, groups_per_step));
      }
      inputs[s] = load<Words>(x + s * kStepInputs);
    }
#pragma unroll
    for (int s = 0; s < kSteps; ++s)
      add_step<kType, kFormat>(sums, parts[s], inputs[s], factors[s]);
  }
};

// This is a lane's position in 32 rows. It reads 16 bytes of each of its four rows at a time. In
// FP8 those serve two steps, and the token's inputs are taken in the same order.
template <Type kType, Format kFormat>
struct RowCursor {
  static constexpr int kParts = kChunkWords<kFormat>;
  static constexpr int kStepBytes = kParts * sizeof(Words);  // of a row
  static constexpr int kFewestSteps = 4 / kParts;

  const char* rows[4];
  const uint16_t* x;
  const float* scales;  // of the first group
  int outputs;
  uint32_t groups_per_step;
  int step = 0;

  DEVICE RowCursor(const Weights& weights, int matrix, const uint16_t* x, uint32_t groups_per_step)
      : x(x + lane_index() % 4 * kVector * kFewestSteps),
        outputs(weights.outputs),
        groups_per_step(groups_per_step) {
    const int output = blockIdx.y * kStripOutputs + lane_index() / 4 * 4;
    const auto* all_scales = reinterpret_cast<const float*>(weights.scales.raw);
    const int64_t first_scale = int64_t{matrix} * weights.groups * outputs + output;
    scales = kFormat == Format::kDense ? nullptr : all_scales + first_scale;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      rows[j] = row(weights, matrix, output + j) + lane_index() % 4 * sizeof(Words);
    }
  }

  // Spare outputs repeat the last.
  static DEVICE const char* row(const Weights& weights, int matrix, int output) {
    const int64_t row_bytes = weights.inputs / kStepInputs * kStepBytes;
    const int64_t index = int64_t{matrix} * weights.outputs + min(output, weights.outputs - 1);
    return weights.codes + index * row_bytes;
  }

  static DEVICE void prefetch(const Weights& weights, int steps, uint32_t) {
    if (threadIdx.x >= kStripOutputs) return;
    const int output = blockIdx.y * kStripOutputs + threadIdx.x;
    prefetch_run_to_l2(row(weights, 0, output), steps * kStepBytes);
  }

  DEVICE void skip(int steps) { step += steps; }

  template <int kSteps>
  DEVICE void add_steps(Sums& sums) const {
    constexpr int kRuns = kSteps / kFewestSteps;
    Words runs[kRuns][4], inputs[kSteps];
    Floats4 factors[kRuns] = {};
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int first = step + run * kFewestSteps;
#pragma unroll
      for (int j = 0; j < 4; ++j) runs[run][j] = load_streamed<Words>(rows[j] + first * kStepBytes);
      if constexpr (kFormat != Format::kDense) {
        factors[run] = load<Floats4>(scales + group_of_step(first, groups_per_step) * outputs);
      }
#pragma unroll
      for (int s = 0; s < kFewestSteps; ++s) {
        inputs[run * kFewestSteps + s] = load<Words>(x + first * kStepInputs + s * kVector);
      }
    }
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      Words parts[kParts];
#pragma unroll
      for (int word = 0; word < 4 * kParts; ++word) {
        parts[word / 4][word % 4] =
            runs[s / kFewestSteps][word / kParts][s % kFewestSteps * kParts + word % kParts];
      }
      add_step<kType, kFormat>(sums, parts, inputs[s], factors[s / kFewestSteps]);
    }
  }
};

enum class Reading { kStrips, kStreamedStrips, kStreamedRows };

// The grid is [tile][strip].
template <Type kType, Format kFormat, Reading kReading>
__global__ void __launch_bounds__(kMaxWarps* kLanes, 1)
    matvec_kernel(Matrix out, Matrix x, Weights weights, Nonlinearity activation, Tiling tiling,
                  uint32_t groups_per_step, int prefetched_steps) {
  constexpr bool kStreamed = kReading != Reading::kStrips;
  using Cursor = std::conditional_t<kReading == Reading::kStreamedRows, RowCursor<kType, kFormat>,
                                    StripCursor<kType, kFormat, kStreamed>>;
  // The kernel before this one is mostly a small one, which leaves the memory idle.
  if (kStreamed && prefetched_steps > 0)
    Cursor::prefetch(weights, prefetched_steps, groups_per_step);
  wait_for_earlier_kernels();
  Tile tile = tile_of_block(tiling, x);
  if (tile.count == 0) return;
  const int g = lane_index() / 4, t = lane_index() % 4, warps = blockDim.x / kLanes;
  const int steps = weights.inputs / kStepInputs;
  if (threadIdx.x == 0) Finish<kFormat>::prefetch(weights, strip_of_block(tile.matrix));
  const int row =
      row_of_token(tiling, tile, min(g, tile.count - 1));  // Spare ones repeat the last.
  Cursor cursor(weights, tile.matrix, row_of<uint16_t>(x, row / tiling.fan_out), groups_per_step);

  Sums sums = {};
  constexpr int kTurn = kTurnSteps<kFormat>;
#pragma unroll 1
  for (cursor.skip(warp_index() * kTurn); cursor.step + kTurn <= steps;
       cursor.skip(warps * kTurn)) {
    cursor.template add_steps<kTurn>(sums);
  }
#pragma unroll 1
  for (; cursor.step < steps; cursor.skip(Cursor::kFewestSteps)) {
    cursor.template add_steps<Cursor::kFewestSteps>(sums);
  }
  if constexpr (kStreamed) let_next_kernel_start();
  tile = tile_of_block(tiling, x);  // It is read again, as the loops need every register.

  auto& cells = shared_memory<Cells>();
#pragma unroll
  for (int p = 0; p < 2; ++p) store_shared(cells[warp_index()][p][lane_index()], sums[p]);
  __syncthreads();
  if (warp_index() > 0) return;
  const Finish<kFormat> finish(weights, strip_of_block(tile.matrix));
  for (int warp = 1; warp < warps; ++warp) {
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const Floats4 part = load_shared(cells[warp][p][lane_index()]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[p][i] += part[i];
    }
  }
  const int output = blockIdx.y * kStripOutputs + g * 4;
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    if (2 * t + c >= tile.count) continue;
    Floats4 values;
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] = finish(sums[j / 2][j % 2 * 2 + c], j);
    store_outputs<kType>(out, row_of_token(tiling, tile, 2 * t + c), output, values, activation);
  }
}

}  // namespace

void multiply_thin(const Context& context, Matrix out, Matrix x, Weights weights,
                   Nonlinearity activation, Tiling tiling) {
  const dim3 grid(tiling.count, ceil_div(weights.outputs, kStripOutputs));
  // The fewer the blocks, the more warps each needs to keep enough loads in flight.
  const int rounds = ceil_div<int>(grid.x * grid.y, context.multiprocessors);
  const int warps = rounds > 2 ? 4 : kMaxWarps / rounds;
  const bool is_fp8 = weights.format == Format::kFp8;
  require(!weights.by_rows || weights.format == Format::kDense ||
              (is_fp8 && weights.inputs % (weights.groups * 64) == 0 &&
               weights.outputs % kStripOutputs == 0),
          "linear: a matrix by rows must be 16-bit, or FP8 in whole strips and groups of 64");
  specialize(x.type, weights.format, [&](auto type, auto format) {
    constexpr Type kType = decltype(type)::value;
    constexpr Format kFormat = decltype(format)::value;
    auto kernel = tiling.product == Product::kStreamed
                      ? matvec_kernel<kType, kFormat, Reading::kStreamedStrips>
                      : matvec_kernel<kType, kFormat, Reading::kStrips>;
    if constexpr (kFormat == Format::kDense || kFormat == Format::kFp8) {
      if (weights.by_rows) kernel = matvec_kernel<kType, kFormat, Reading::kStreamedRows>;
    }
    // Which experts are needed is not known before the wait.
    const int step_bytes = kChunkWords<kFormat> * kLanes * sizeof(Words);
    const int affordable = tiling.tiles ? 0 : kPrefetchedBytes / step_bytes / grid.y;
    launch("matvec", kernel, context, grid, warps * kLanes, sizeof(Cells), out, x, weights,
           activation, tiling, groups_per_step_of(weights),
           std::min(affordable, weights.inputs / kStepInputs));
  });
}

}  // namespace appliance
