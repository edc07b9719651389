// Rounds activations to FP8, as they are or through a gate. add_norm does it for its own result.
#include <algorithm>

#include "fp8.cuh"

namespace appliance {
namespace {

constexpr int kMaxThreads = 512;
constexpr int kHeldVectors = 8;  // A thread holds this many, so that a row is read only once.

using Cells = float[kMaxThreads / kLanes];

// A block takes a token.
__global__ void __launch_bounds__(kMaxThreads, 2)
    round_to_fp8_kernel(Rounded rounded, Matrix x, int width, Nonlinearity activation) {
  wait_for_earlier_kernels();  // cuBLAS may come next, and must not start early.
  Words held[kHeldVectors];
#pragma unroll
  for (int v = 0; v < kHeldVectors; ++v) {
    const int column = (v * blockDim.x + threadIdx.x) * kVector;
    if (column >= width) continue;
    held[v] = activation.gated ? pack(x.type, load_gated(x, blockIdx.x, column, activation))
                               : load<Words>(row_of<uint16_t>(x, blockIdx.x) + column);
  }
  round_row<kHeldVectors>(rounded, width, shared_memory<Cells>(),
                          [&](int v) { return unpack(x.type, held[v]); });
}

}  // namespace

// With an activation, x is what a gated matrix gave, and twice as wide as the result.
void round_to_fp8(const Context& context, Rounded rounded, Matrix x, Activation activation) {
  const int width = activation == Activation::kNone ? x.width : x.width / 2;
  require_vectors(x);
  require_rounding(rounded, width);
  require(is_16_bit(x) && width <= kMaxThreads * kHeldVectors * kVector,
          "round_to_fp8: not 16-bit, or wider than 32768");
  const int threads = std::min(kMaxThreads, ceil_div(width / kVector, kLanes) * kLanes);
  launch("round_to_fp8", round_to_fp8_kernel, context, dim3(x.rows), threads, sizeof(Cells),
         rounded, x, width, Nonlinearity(activation));
}

}  // namespace appliance
