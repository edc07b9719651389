// x @ W.T for up to eight tokens, where nothing counts but how fast the weights stream in.
//
// A block takes one strip of outputs, and its warps take turns along the inputs. Weights go from
// global memory straight into mma operands, so the warps meet only once, to add up their sums.
#include "matmul.cuh"

namespace appliance {
namespace {

constexpr int kMaxWarps = 16;

// The steps that a warp asks for at once: as many as its registers hold.
template <Format kFormat>
constexpr int kTurnSteps = kFormat == Format::kDense ? 2 : 4;

// sums[p] is for the lane's outputs 2p and 2p + 1, each for the tokens 2t and 2t + 1.
using Sums = Floats4[2];
using Cells = Floats4[kMaxWarps][2][kLanes];

// A lane's way through a strip.
template <Type kType, Format kFormat>
struct Cursor {
  static constexpr int kParts = kChunkWords<kFormat>;

  const Words* codes;
  const uint16_t* x;
  const float* scales;       // of the first group
  uint32_t groups_per_step;  // in units of 2^-31, rounded up
  int step;

  DEVICE void skip(int steps) {
    step += steps;
    codes += steps * kParts * kLanes;
    x += steps * kStepInputs;
  }

  template <int kSteps>
  DEVICE void add_steps(Sums& sums) const {
    Words parts[kSteps][kParts], inputs[kSteps];
    Floats4 factors[kSteps] = {};
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
#pragma unroll
      for (int i = 0; i < kParts; ++i) {
        parts[s][i] = load_once<Words>(codes + (s * kParts + i) * kLanes);
      }
      if constexpr (kFormat != Format::kDense) {
        const size_t group = __umulhi(2 * (step + s), groups_per_step);
        factors[s] = load<Floats4>(scales + group * kStripOutputs);
      }
      inputs[s] = load<Words>(x + s * kStepInputs);
    }
#pragma unroll
    for (int s = 0; s < kSteps; ++s) {
      Words weights[4];
      decode_step<kType, kFormat>(weights, parts[s], factors[s]);
#pragma unroll
      for (int j = 0; j < 4; j += 2) {
        add_products<kType, kFormat>(sums[j / 2].items, weights[j], weights[j + 1], inputs[s],
                                     factors[s][j], factors[s][j + 1]);
      }
    }
  }
};

// The grid is [tile][strip].
template <Type kType, Format kFormat>
__global__ void __launch_bounds__(kMaxWarps* kLanes, 1)
    matvec_kernel(Matrix out, Matrix x, Weights weights, Activation activation, Tiling tiling,
                  uint32_t groups_per_step) {
  wait_for_earlier_kernels();
  const Tile tile = tile_of_block(tiling, x);
  if (tile.count == 0) return;
  const int g = lane_index() / 4, t = lane_index() % 4, warps = blockDim.x / kLanes;
  const int steps = weights.inputs / kStepInputs;
  const int64_t strip = int64_t{tile.matrix} * gridDim.y + blockIdx.y;
  const int row = row_of_token(tiling, tile, min(g, tile.count - 1));  // spare ones repeat the last
  Cursor<kType, kFormat> cursor{
      reinterpret_cast<const Words*>(weights.codes.raw) +
          strip * steps * kChunkWords<kFormat> * kLanes + lane_index(),
      row_of<uint16_t>(x, row / tiling.fan_out) + t * kVector,
      kFormat == Format::kDense ? nullptr
                                : weights.scales + strip * weights.groups * kStripOutputs + g * 4,
      groups_per_step, 0};

  Sums sums = {};
  constexpr int kTurn = kTurnSteps<kFormat>;
#pragma unroll 1
  for (cursor.skip(warp_index() * kTurn); cursor.step + kTurn <= steps;
       cursor.skip(warps * kTurn)) {
    cursor.template add_steps<kTurn>(sums);
  }
#pragma unroll 1
  for (; cursor.step < steps; cursor.skip(1)) cursor.template add_steps<1>(sums);

  auto& cells = shared_memory<Cells>();
#pragma unroll
  for (int p = 0; p < 2; ++p) store_shared(cells[warp_index()][p][lane_index()], sums[p]);
  __syncthreads();
  if (warp_index() > 0) return;
  for (int warp = 1; warp < warps; ++warp) {
#pragma unroll
    for (int p = 0; p < 2; ++p) {
      const Floats4 part = load_shared(cells[warp][p][lane_index()]);
#pragma unroll
      for (int i = 0; i < 4; ++i) sums[p][i] += part[i];
    }
  }
  const int output = blockIdx.y * kStripOutputs + g * 4;
  const Floats4 bias = weights.bias ? load<Floats4>(weights.bias + output) : Floats4{};
#pragma unroll
  for (int c = 0; c < 2; ++c) {
    if (2 * t + c >= tile.count) continue;
    Floats4 values;
#pragma unroll
    for (int j = 0; j < 4; ++j) values[j] = sums[j / 2][j % 2 * 2 + c] + bias[j];
    store_outputs<kType>(out, row_of_token(tiling, tile, 2 * t + c), output, values, activation);
  }
}

}  // namespace

void multiply_thin(const Context& context, Matrix out, Matrix x, Weights weights,
                   Activation activation, Tiling tiling) {
  const dim3 grid(tiling.count, ceil_div(weights.outputs, kStripOutputs));
  // The fewer the blocks, the more warps each needs to keep enough loads in flight.
  const int rounds = ceil_div<int>(grid.x * grid.y, context.multiprocessors);
  const int warps = rounds > 2 ? 4 : kMaxWarps / rounds;
  const uint32_t group_steps = weights.inputs / kStepInputs / weights.groups;
  specialize(x.type, weights.format, [&](auto type, auto format) {
    launch("matvec", matvec_kernel<decltype(type)::value, decltype(format)::value>, context, grid,
           warps * kLanes, sizeof(Cells), out, x, weights, activation, tiling,
           ceil_div(1u << 31, group_steps));
  });
}

}  // namespace appliance
