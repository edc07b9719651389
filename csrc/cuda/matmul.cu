// Computes x @ W.T on tensor cores, for low-bit matrices and for the stacked matrices of experts.
//
// A block takes a tile of tokens and four strips, one to a warp. Steps stream through a ring in
// shared memory, already in the order of the operands, so a lane reads its 16 bytes next to its
// neighbour's. Where that gives too few blocks to fill the GPU, the steps are split among several.
#include <algorithm>

#include "matmul.cuh"

namespace appliance {
namespace {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * kLanes;
constexpr int kBlocksPerMultiprocessor = 3;  // The splits aim for this many.
constexpr int kMinSplitSteps = 8;
constexpr int kMaxSplits = 16;
constexpr int kRingBytes = 32 << 10;  // Three blocks then fit into 100 KB.

static_assert(kBlocksPerMultiprocessor * kThreads <= kCountersPerMultiprocessor);
static_assert(kBlocksPerMultiprocessor * kWideTile * kWarps * kStripOutputs * sizeof(float) <=
              kWorkspaceBytesPerMultiprocessor);

template <Format kFormat, int kTokens>
struct Ring {
  struct Stage {
    Words x[kTokens / 8][kLanes];  // token 8i + g, inputs 8t to 8t + 7
    Words codes[kWarps][kChunkWords<kFormat>][kLanes];
    Floats4 scales[kWarps][kStripOutputs / 4];
  };
  static constexpr int kFitting = kRingBytes / sizeof(Stage);
  static constexpr int kStages = kFitting < 3 ? 3 : kFitting;
  Stage stages[kStages];
};

struct Splitting {
  float4* partials;  // [tile][four strips][split][token / 8][token % 2][thread]
  int* counters;     // [tile][four strips][thread]
};

// sums[i][j / 2][j % 2 * 2 + c] is for token 8i + 2t + c and output 4g + j.
template <int kTokens>
using Sums = float[kTokens / 8][2][4];

template <Type kType, Format kFormat, int kTokens>
DEVICE void add_step(Sums<kTokens>& sums, const typename Ring<kFormat, kTokens>::Stage& stage,
                     int tokens, int own_scales) {
  constexpr int kWords = kChunkWords<kFormat>;
  Scales<kFormat> scales = {};
  if constexpr (kFormat != Format::kDense) {
    scales = load_shared(
        reinterpret_cast<const Scales<kFormat>*>(stage.scales[warp_index()])[own_scales]);
  }
  Words parts[kWords], weights[4];
#pragma unroll
  for (int i = 0; i < kWords; ++i)
    parts[i] = load_shared(stage.codes[warp_index()][i][lane_index()]);
  decode_step<kType, kFormat>(weights, parts, scales);
#pragma unroll
  for (int i = 0; i < kTokens / 8; ++i) {
    // Products cannot overlap across a branch, so there is only this one.
    if (i == kTokens / 16 && tokens <= kTokens / 2) break;
    const Words x = load_shared(stage.x[i][lane_index()]);
#pragma unroll
    for (int j = 0; j < 4; j += 2) {
      add_scaled_products<kType, kFormat>(sums[i][j / 2], weights, j, x, scales);
    }
  }
}

// Whichever split of a thread's sums ends last adds them all up, always in the same order. A thread
// reads only from the threads of its own index in the other blocks, so this needs no barrier.
template <int kTokens>
DEVICE bool join_splits(Sums<kTokens>& sums, const Splitting& splitting, int tokens) {
  const int place = blockIdx.x * gridDim.y + blockIdx.y;
  const auto each_token = [&](int split, auto visit) {
    float4* cells = splitting.partials + (place * gridDim.z + split) * (kTokens / 4) * kThreads;
#pragma unroll
    for (int i = 0; i < kTokens / 4; ++i) {
      if (i / 2 * 8 + lane_index() % 4 * 2 + i % 2 >= tokens) continue;
      visit(sums[i / 2], i % 2, cells + i * kThreads + threadIdx.x);
    }
  };
  each_token(blockIdx.z, [](float (&own)[2][4], int c, float4* cell) {
    store(cell, float4{own[0][c], own[0][2 + c], own[1][c], own[1][2 + c]});
    own[0][c] = own[0][2 + c] = own[1][c] = own[1][2 + c] = 0;
  });
  __threadfence();
  int* counter = splitting.counters + place * kThreads + threadIdx.x;
  if (atomicAdd(counter, 1) != static_cast<int>(gridDim.z) - 1) return false;
  __threadfence();
  *counter = 0;
#pragma unroll(kWideTile / kTokens)
  for (unsigned split = 0; split < gridDim.z; ++split) {
    each_token(split, [](float (&own)[2][4], int c, const float4* cell) {
      const float4 part = load_from_l2(cell);
      own[0][c] += part.x, own[0][2 + c] += part.y, own[1][c] += part.z, own[1][2 + c] += part.w;
    });
  }
  return true;
}

// The grid is [tile][four strips][split]: blocks that read the same weights run together.
template <Type kType, Format kFormat, int kTokens>
__global__ void __launch_bounds__(kThreads, kBlocksPerMultiprocessor)
    multiply_kernel(Matrix out, Matrix x, Weights weights, Nonlinearity activation, Tiling tiling,
                    Splitting splitting) {
  wait_for_earlier_kernels();
  using Stages = Ring<kFormat, kTokens>;
  constexpr int kStages = Stages::kStages, kParts = kChunkWords<kFormat>;
  constexpr int kTokenLoads = ceil_div(kTokens / 8, kWarps);
  auto& ring = shared_memory<Stages>();
  const int g = lane_index() / 4, t = lane_index() % 4;

  const Tile tile = tile_of_block(tiling, x);
  if (tile.count == 0) return;

  const int strips = ceil_div(weights.outputs, kStripOutputs);
  const int own_strip = blockIdx.y * kWarps + warp_index();
  const int64_t strip = int64_t{tile.matrix} * strips + min(own_strip, strips - 1);
  const int all_steps = weights.inputs / kStepInputs;
  const int run_steps = kFormat == Format::kFp4 ? 1 : all_steps / weights.groups;
  const int first_step = all_steps * blockIdx.z / gridDim.z;
  const int steps = all_steps * (blockIdx.z + 1) / gridDim.z - first_step;

  // These are the sources of this thread's next copies. The tile's spare tokens are not copied, as
  // whatever lies there reaches only their own sums, which are dropped.
  const uint16_t* next_x[kTokenLoads];
#pragma unroll
  for (int i = 0; i < kTokenLoads; ++i) {
    const int token = (i * kWarps + warp_index()) * 8 + g;
    next_x[i] = token >= tile.count
                    ? nullptr
                    : row_of<uint16_t>(x, row_of_token(tiling, tile, token) / tiling.fan_out) +
                          first_step * kStepInputs + t * kVector;
  }
  const Words* next_codes = reinterpret_cast<const Words*>(weights.codes.raw) +
                            (strip * all_steps + first_step) * kParts * kLanes + lane_index();
  const ScaleRuns<kFormat> runs(weights, strip);
  int next_scales = first_step / run_steps * runs.bytes + lane_index() * 16;
  int step_in_run = first_step % run_steps;

  const auto request = [&](int step, typename Stages::Stage& stage) {
    if (step < steps) {
#pragma unroll
      for (int i = 0; i < kTokenLoads; ++i) {
        if (!next_x[i]) continue;
        copy_async(&stage.x[i * kWarps + warp_index()][lane_index()],
                   next_x[i] + step * kStepInputs);
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part, next_codes += kLanes) {
        copy_async(&stage.codes[warp_index()][part][lane_index()], next_codes);
      }
      if (kFormat != Format::kDense && lane_index() * 16 < runs.bytes) {
        copy_async(&stage.scales[warp_index()][lane_index()], runs.first + next_scales);
      }
      if (++step_in_run == run_steps) step_in_run = 0, next_scales += runs.bytes;
    }
    commit_copies();  // Empty groups count too, so each wait is for the same number.
  };

  Sums<kTokens> sums = {};
  for (int step = 0; step < kStages - 1; ++step) request(step, ring.stages[step]);
  for (int step = 0, slot = 0, spare = kStages - 1; step < steps; ++step) {
    wait_for_copies<kStages - 2>();
    __syncthreads();  // This step has arrived for all threads, and all are done with the last.
    request(step + kStages - 1, ring.stages[spare]);
    add_step<kType, kFormat, kTokens>(sums, ring.stages[slot], tile.count, runs.own());
    spare = slot;
    slot = slot + 1 == kStages ? 0 : slot + 1;
  }

  if (own_strip >= strips) return;
  if (gridDim.z > 1 && !join_splits<kTokens>(sums, splitting, tile.count)) return;
  const int output = own_strip * kStripOutputs + g * 4;
  const Finish<kFormat> finish(weights, strip);
#pragma unroll
  for (int i = 0; i < kTokens / 4; ++i) {
    const int token = i / 2 * 8 + 2 * t + i % 2;
    if (token >= tile.count) continue;
    Floats4 values;
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] = finish(sums[i / 2][j / 2][j % 2 * 2 + i % 2], j);
    store_outputs<kType>(out, row_of_token(tiling, tile, token), output, values, activation);
  }
}

}  // namespace

void multiply(const Context& context, Matrix out, Matrix x, Weights weights,
              Nonlinearity activation, Tiling tiling) {
  const bool gated = activation.gated;
  require_vectors(x);
  require(out.type == x.type || (out.type == Type::kFloat32 && !gated && !activation.squares),
          "linear: the types differ");
  require(x.width == weights.inputs && out.width * (gated ? 2 : 1) == weights.outputs,
          "linear: the widths are not the matrix's");
  require_groups(weights);
  require(!weights.by_rows || tiling.product == Product::kStreamed,
          "linear: only the streamed kernel reads a matrix by rows");
  if (is_16_bit(out)) require_vectors(out);
  if (tiling.count == 0) return;
  if (tiling.tile_tokens == kThinTile) {
    return multiply_thin(context, out, x, weights, activation, tiling);
  }

  dim3 grid(tiling.count, ceil_div(weights.outputs, kWarps * kStripOutputs));
  const int wanted = kBlocksPerMultiprocessor * context.multiprocessors / (grid.x * grid.y);
  const int steps = weights.inputs / kStepInputs;
  grid.z = std::max(1, std::min({wanted, steps / kMinSplitSteps, kMaxSplits}));
  const Splitting splitting{reinterpret_cast<float4*>(context.workspace.raw), context.counters};
  specialize(x.type, weights.format, [&](auto type, auto format) {
    constexpr Type kType = decltype(type)::value;
    constexpr Format kFormat = decltype(format)::value;
    const bool wide = tiling.tile_tokens == kWideTile;
    launch("multiply",
           wide ? multiply_kernel<kType, kFormat, kWideTile>
                : multiply_kernel<kType, kFormat, kNarrowTile>,
           context, grid, kThreads,
           wide ? sizeof(Ring<kFormat, kWideTile>) : sizeof(Ring<kFormat, kNarrowTile>), out, x,
           weights, activation, tiling, splitting);
  });
}

void linear(const Context& context, Matrix out, Matrix x, Weights weights, Activation activation,
            Product product) {
  require(out.rows == x.rows, "linear: the rows differ");
  const int tile_tokens = tile_for(x.rows, product);
  multiply(context, out, x, weights, Nonlinearity(activation),
           Tiling{product, tile_tokens, ceil_div(x.rows, tile_tokens), nullptr, nullptr, 1});
}

}  // namespace appliance
