// Reads whole rows of a matrix: embeddings, and low-bit weights widened for cuBLAS.
#include "reduce.cuh"
#include "weights.cuh"

namespace appliance {
namespace {

constexpr int kThreads = 128;

template <Format kFormat>
DEVICE Floats8 read_packed(const Weights& weights, int output, int input) {
  constexpr int kWords = kChunkWords<kFormat>;
  const int64_t strip = output / kStripOutputs;
  const int64_t step = strip * (weights.inputs / kStepInputs) + input / kStepInputs;
  const int lane = output % kStripOutputs / 4 * 4 + input % kStepInputs / kVector;
  const int word = output % 4 * kWords;  // among the lane's
  const auto* parts = reinterpret_cast<const Words*>(weights.codes.raw) + step * kWords * kLanes;
  const auto chunk = load<Chunk<kFormat>>(&parts[word / 4 * kLanes + lane].items[word % 4]);
  const int64_t group = strip * weights.groups + input / (weights.inputs / weights.groups);
  const int64_t cell = group * kStripOutputs + output % kStripOutputs;
  float scale;
  Words pairs;
  if constexpr (kFormat == Format::kFp4) {
    scale = weights.output_scales[output];
    pairs = decode_fp4<Type::kBfloat16>(chunk[0], load<uint8_t>(weights.scales + cell), 0);
  } else {
    scale = load<float>(weights.scales + cell * sizeof(float));
    pairs = decode<Type::kBfloat16, kFormat>(chunk, scale);
  }
  Floats8 values = unpack(Type::kBfloat16, pairs);
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] *= scale;
  return values;
}

// A lone 16-bit matrix is kept row by row, as cuBLAS wants it.
DEVICE Floats8 read_vector(const Weights& weights, Type type, int output, int input) {
  if (weights.format == Format::kInt8) return read_packed<Format::kInt8>(weights, output, input);
  if (weights.format == Format::kInt4) return read_packed<Format::kInt4>(weights, output, input);
  if (weights.format == Format::kFp8) return read_packed<Format::kFp8>(weights, output, input);
  if (weights.format == Format::kFp4) return read_packed<Format::kFp4>(weights, output, input);
  const auto* values = reinterpret_cast<const uint16_t*>(weights.codes.raw);
  return unpack(type, load<Words>(values + int64_t{output} * weights.inputs + input));
}

// The grid is [token][part of its width].
__global__ void embed_kernel(Matrix out, Weights table, Type type, Matrix history, Batch batch,
                             float scale) {
  follow_earlier_kernels();
  const int token = blockIdx.x, column = (blockIdx.y * kThreads + threadIdx.x) * kVector;
  if (column >= out.width) return;
  Floats8 values = {};
  if (const int row = batch.token_rows[token]; row >= 0) {
    const int entry = row_of<int>(history, row)[batch.positions[token]];
    if (entry < table.outputs) values = read_vector(table, type, entry, column);
  }
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] *= scale;
  store_vector(out, token, column, values);
}

constexpr int kRescoreThreads = 512;

struct RescoreCells {
  uint64_t ranks[kRescoreThreads / kLanes];
  float sums[kRescoreThreads / kLanes];
};

// The grid is [class][row]. A block reads and writes only the logits of its own class.
__global__ void __launch_bounds__(kRescoreThreads)
    rescore_kernel(Matrix logits, Matrix x, Weights head) {
  follow_earlier_kernels();
  RescoreCells& cells = shared_memory<RescoreCells>();
  const int classes = gridDim.x, row = blockIdx.y;
  float* scores = row_of<float>(logits, row);
  uint64_t best = 0;
  for (int token = threadIdx.x * classes + blockIdx.x; token < logits.width;
       token += kRescoreThreads * classes) {
    best = Max{}(best, rank_of(scores[token], token));
  }
  const int token = index_of(block_reduce(best, Max{}, cells.ranks));
  float sum = 0;
  for (int column = threadIdx.x * kVector; column < x.width; column += kRescoreThreads * kVector) {
    const Floats8 weights = read_vector(head, x.type, token, column);
    const Floats8 inputs = load_vector(x, row, column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) sum += weights[i] * inputs[i];
  }
  sum = block_reduce(sum, Sum{}, cells.sums);
  if (threadIdx.x == 0) scores[token] = sum;
}

// The grid is [4 steps][strip]. A warp takes four outputs at a time, so that it reads whole lanes'
// shares and writes 128 bytes in a row.
__global__ void dequantize_kernel(Matrix out, Weights weights, int first_output) {
  follow_earlier_kernels();
  const int column = (blockIdx.x * 2 + warp_index() % 2) * 64 + lane_index() % 8 * kVector;
  if (column >= out.width) return;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int row = blockIdx.y * kStripOutputs + (i * 2 + warp_index() / 2) * 4 + lane_index() / 8;
    if (row >= out.rows) continue;
    store_vector(out, row, column, read_vector(weights, out.type, first_output + row, column));
  }
}

}  // namespace

// `type` is that of a 16-bit table.
void embed(const Context& context, Matrix out, Weights table, Type type, Matrix history,
           Batch batch, float scale) {
  require_vectors(out);
  require(out.width == table.inputs, "embed: the widths differ");
  require(table.by_rows == (table.format == Format::kDense), "embed: the layout is not known");
  const dim3 grid(out.rows, ceil_div(out.width, kThreads * kVector));
  launch("embed", embed_kernel, context, grid, kThreads, 0, out, table, type, history, batch,
         scale);
}

void rescore(const Context& context, Matrix logits, Matrix x, Weights head, int classes) {
  require_vectors(x);
  require(logits.type == Type::kFloat32 && logits.rows == x.rows && logits.width == head.outputs &&
              x.width == head.inputs && classes <= head.outputs,
          "rescore: the shapes differ");
  require(head.by_rows == (head.format == Format::kDense), "rescore: the layout is not known");
  launch("rescore", rescore_kernel, context, dim3(classes, logits.rows), kRescoreThreads,
         sizeof(RescoreCells), logits, x, head);
}

void dequantize(const Context& context, Matrix out, Weights weights, int first_output) {
  require_vectors(out);
  require(out.width == weights.inputs && first_output + out.rows <= weights.outputs,
          "dequantize: the rows are not the matrix's");
  require(!weights.by_rows, "dequantize: the matrix is not in strips");
  const dim3 grid(ceil_div(out.width, 4 * kStepInputs), ceil_div(out.rows, kStripOutputs));
  launch("dequantize", dequantize_kernel, context, grid, kThreads, 0, out, weights, first_output);
}

}  // namespace appliance
