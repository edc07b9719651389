// Operators that touch each value once or twice: norms, gates and index copies.
#include <algorithm>

#include "fp8.cuh"

namespace appliance {
namespace {

constexpr int kThreads = 256;
constexpr int kNormThreads = 512;
constexpr int kNormVectors = 4;  // A thread keeps this many vectors in registers.

using NormCells = float[kNormThreads / kLanes];

// A block takes a token, and thread i holds its vectors i, i + threads, and so on. With `kRounds`,
// the result is rounded to FP8 and goes to `rounded` in place of `out`.
template <bool kRounds>
__global__ void __launch_bounds__(kNormThreads)
    add_norm_kernel(Matrix out, Matrix residual, Matrix delta, Norm norm, Norm delta_norm,
                    float scale, Rounded rounded) {
  const int token = blockIdx.x;
  const auto each_vector = [&](auto visit) {
#pragma unroll
    for (int v = 0; v < kNormVectors; ++v) {
      const int column = (v * blockDim.x + threadIdx.x) * kVector;
      if (column < out.width) visit(v, column);
    }
  };
  // The matrix products since the last norm have evicted these from L2, so they are prefetched.
  each_vector([&](int, int column) {
    prefetch_to_l2(row_of<float>(residual, token) + column);
    if (norm.weight) prefetch_to_l2(norm.weight + column);
    if (delta_norm.weight) prefetch_to_l2(delta_norm.weight + column);
  });
  wait_for_earlier_kernels();
  // After rounding to FP8, cuBLAS comes next, and it might read the scales too early.
  if constexpr (!kRounds) let_next_kernel_start();

  Floats8 held[kNormVectors];
  const auto normalize_held = [&](const Norm& by) {
    float squares = 0;
    each_vector([&](int v, int) { squares += sum_of_squares(held[v]); });
    squares = block_reduce(squares, Sum{}, shared_memory<NormCells>());
    const float factor = norm_factor(by, squares, out.width);
    each_vector([&](int v, int column) { held[v] = normalized(held[v], by, column, factor); });
  };

  if (delta.data) {
    each_vector([&](int v, int column) { held[v] = load_vector(delta, token, column); });
    if (delta_norm.weight) normalize_held(delta_norm);
    each_vector([&](int v, int column) {
      float* cells = row_of<float>(residual, token) + column;
      const auto before = load<Floats8>(cells);
#pragma unroll
      for (int i = 0; i < kVector; ++i) held[v][i] = (before[i] + held[v][i]) * scale;
      store(cells, held[v]);
    });
  } else {
    each_vector([&](int v, int column) { held[v] = load_vector(residual, token, column); });
  }
  if (norm.weight) normalize_held(norm);
  if constexpr (kRounds) {
    round_row<kNormVectors>(rounded, out.width, shared_memory<NormCells>(),
                            [&](int v) { return held[v]; });
  } else {
    each_vector([&](int v, int column) { store_vector(out, token, column, held[v]); });
  }
}

// In the kernels below, a thread takes at most one run of `run` values of `matrix`.
struct Place {
  int row;
  int column;
};

DEVICE Place place_in(const Matrix& matrix, int run) {
  const int runs = matrix.width / run;
  const int blocks_per_row = ceil_div(runs, kThreads);
  const int column = (blockIdx.x % blocks_per_row * kThreads + threadIdx.x) * run;
  return {static_cast<int>(blockIdx.x / blocks_per_row), column};
}

dim3 grid_over(const Matrix& matrix, int run) {
  return dim3(matrix.rows * ceil_div(matrix.width / run, kThreads));
}

__global__ void gate_kernel(Matrix out, Matrix x, Matrix gates, Activation activation) {
  follow_earlier_kernels();
  const auto [row, column] = place_in(out, kVector);
  if (column >= out.width) return;
  Floats8 values = load_vector(x, row, column);
  const Floats8 openings = load_vector(gates, row, column);
#pragma unroll
  for (int i = 0; i < kVector; ++i) {
    values[i] *=
        activation == Activation::kRelu ? relu(openings[i]) : activate(activation, openings[i]);
  }
  store_vector(out, row, column, values);
}

__global__ void gate_interleaved_kernel(Matrix out, Matrix x, Nonlinearity activation) {
  follow_earlier_kernels();
  const auto [row, column] = place_in(out, kVector);
  if (column >= out.width) return;
  store_vector(out, row, column, load_gated(x, row, column, activation));
}

template <int kRun>
__global__ void soft_cap_kernel(Matrix logits, float cap) {
  follow_earlier_kernels();
  const auto [row, column] = place_in(logits, kRun);
  if (column >= logits.width) return;
  float* cells = row_of<float>(logits, row) + column;
  auto values = load<Pack<float, kRun>>(cells);
#pragma unroll
  for (int i = 0; i < kRun; ++i) values[i] = tanhf(values[i] / cap) * cap;
  store(cells, values);
}

__global__ void take_kernel(Matrix out, Matrix x, const int* index) {
  follow_earlier_kernels();
  const auto [row, column] = place_in(out, kVector);
  if (column < out.width) store_vector(out, row, column, load_vector(x, index[row], column));
}

__global__ void put_rows_kernel(Matrix target, const int* index, Matrix x) {
  follow_earlier_kernels();
  const auto [row, column] = place_in(x, kVector);
  if (column >= x.width || index[row] < 0) return;
  store_vector(target, index[row], column, load_vector(x, row, column));
}

// `Bits` is an integer type as wide as the values that are moved.
template <class Bits, int kRun>
__global__ void take_columns_kernel(Matrix out, Matrix x, const int* index) {
  follow_earlier_kernels();
  const auto [row, column] = place_in(out, kRun);
  if (column >= out.width) return;
  const Bits nothing = sizeof(Bits) == sizeof(float) ? __float_as_uint(-INFINITY)
                                                     : pack_pair(out.type, -INFINITY, 0);
  Pack<Bits, kRun> values;
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    const int source = index[column + i];
    values[i] = source < 0 ? nothing : row_of<Bits>(x, row)[source];
  }
  store(row_of<Bits>(out, row) + column, values);
}

__global__ void put_kernel(int* target, const int* index, const int* values, int count) {
  follow_earlier_kernels();
  const int64_t i = thread_in_grid();
  if (i < count) target[index[i]] = values[i];
}

__global__ void add_at_kernel(int* words, const int* table, const int* index, int count) {
  follow_earlier_kernels();
  const int64_t i = thread_in_grid();
  if (i < count && index[i] >= 0) words[i] += table[index[i]];
}

__global__ void copy_words_kernel(int* target, const int* source, int64_t count) {
  follow_earlier_kernels();
  const int64_t i = thread_in_grid();
  if (i < count) target[i] = source[i];
}

}  // namespace

void add_norm(const Context& context, Matrix out, Matrix residual, Matrix delta, Norm norm,
              Norm delta_norm, float scale, Rounded rounded) {
  if (rounded.codes) require_rounding(rounded, out.width);
  require_vectors(out, residual, delta);
  require(residual.type == Type::kFloat32, "add_norm: the residual must be float32");
  require(same_shape(out, residual) && (!delta.data || same_shape(out, delta)),
          "add_norm: the shapes differ");
  require(out.width <= kNormThreads * kNormVectors * kVector, "add_norm: wider than 16384");
  const int threads = std::min(kNormThreads, ceil_div(out.width / kVector, kLanes) * kLanes);
  launch("add_norm", rounded.codes ? add_norm_kernel<true> : add_norm_kernel<false>, context,
         dim3(out.rows), threads, sizeof(NormCells), out, residual, delta, norm, delta_norm, scale,
         rounded);
}

void gate(const Context& context, Matrix out, Matrix x, Matrix gates, Activation activation) {
  require_vectors(out, x, gates);
  require(same_shape(out, x) && same_shape(out, gates), "gate: the shapes differ");
  launch("gate", gate_kernel, context, grid_over(out, kVector), kThreads, 0, out, x, gates,
         activation);
}

void gate_interleaved(const Context& context, Matrix out, Matrix x, Activation activation) {
  require_vectors(out, x);
  require(x.rows == out.rows && x.width == 2 * out.width, "gate_interleaved: the shapes differ");
  launch("gate_interleaved", gate_interleaved_kernel, context, grid_over(out, kVector), kThreads, 0,
         out, x, Nonlinearity(activation));
}

void soft_cap(const Context& context, Matrix logits, float cap) {
  require(logits.type == Type::kFloat32, "soft_cap: the logits must be float32");
  const bool wide = has_vectors(logits);
  launch("soft_cap", wide ? soft_cap_kernel<4> : soft_cap_kernel<1>, context,
         grid_over(logits, wide ? 4 : 1), kThreads, 0, logits, cap);
}

void take(const Context& context, Matrix out, Matrix x, Pointer<const int> index) {
  require_vectors(out, x);
  require(out.width == x.width, "take: the widths differ");
  launch("take", take_kernel, context, grid_over(out, kVector), kThreads, 0, out, x, index.raw);
}

void put_rows(const Context& context, Matrix target, Pointer<const int> index, Matrix x) {
  require_vectors(target, x);
  require(target.width == x.width, "put_rows: the widths differ");
  launch("put_rows", put_rows_kernel, context, grid_over(x, kVector), kThreads, 0, target,
         index.raw, x);
}

void take_columns(const Context& context, Matrix out, Matrix x, Pointer<const int> index) {
  require(out.type != Type::kInt32 && out.type == x.type && out.rows == x.rows,
          "take_columns: the types or rows differ");
  const bool wide = is_16_bit(out) && has_vectors(out);
  const auto narrow =
      is_16_bit(out) ? take_columns_kernel<uint16_t, 1> : take_columns_kernel<uint32_t, 1>;
  launch("take_columns", wide ? take_columns_kernel<uint16_t, kVector> : narrow, context,
         grid_over(out, wide ? kVector : 1), kThreads, 0, out, x, index.raw);
}

void put(const Context& context, Pointer<int> target, Pointer<const int> index,
         Pointer<const int> values, int count) {
  launch("put", put_kernel, context, blocks_for(count, kThreads), kThreads, 0, target.raw,
         index.raw, values.raw, count);
}

void add_at(const Context& context, Pointer<int> words, Pointer<const int> table,
            Pointer<const int> index, int count) {
  launch("add_at", add_at_kernel, context, blocks_for(count, kThreads), kThreads, 0, words.raw,
         table.raw, index.raw, count);
}

// Either side may be pinned host memory, by the address that `pin` gave.
void copy_words(uintptr_t stream, Pointer<int> target, Pointer<const int> source,
                size_t size_bytes) {
  const int64_t count = size_bytes / sizeof(int);
  launch("copy_words", copy_words_kernel, Context{stream}, blocks_for(count, kThreads), kThreads, 0,
         target.raw, source.raw, count);
}

}  // namespace appliance
