// Sixteen-byte accesses to matrices of any float type, and the arithmetic that kernels share.
#pragma once

#include <cmath>
#include <type_traits>

#include "simt.h"

namespace appliance {

constexpr int kLanes = 32;
constexpr int kVector = 8;  // A vector is 16 bytes of 16-bit values.

template <class T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Pack {
  T items[kCount];
  DEVICE T& operator[](int i) { return items[i]; }
  DEVICE const T& operator[](int i) const { return items[i]; }
};

using Words = Pack<uint32_t, 4>;
using Floats4 = Pack<float, 4>;
using Floats8 = Pack<float, kVector>;

template <class T>
ANYWHERE constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}

DEVICE int lane_index() { return threadIdx.x % kLanes; }
DEVICE int warp_index() { return threadIdx.x / kLanes; }
DEVICE int64_t thread_in_grid() { return int64_t{blockIdx.x} * blockDim.x + threadIdx.x; }
DEVICE int64_t warp_in_grid() { return thread_in_grid() / kLanes; }

inline dim3 blocks_for(int64_t work, int per_block) {
  return dim3(static_cast<unsigned>(ceil_div<int64_t>(work, per_block)));
}

template <class T>
DEVICE T* row_of(const Matrix& matrix, int row) {
  return reinterpret_cast<T*>(matrix.data.raw + row * matrix.stride);
}

inline bool is_16_bit(const Matrix& matrix) {
  return matrix.type == Type::kBfloat16 || matrix.type == Type::kFloat16;
}

inline bool is_aligned(const void* address) {
  return reinterpret_cast<uintptr_t>(address) % 16 == 0;
}

inline bool has_vectors(const Matrix& matrix) {
  return is_aligned(matrix.data) && matrix.stride % 16 == 0 && matrix.width % kVector == 0;
}

template <class... Matrices>
void require_vectors(const Matrices&... matrices) {
  require((has_vectors(matrices) && ...), "activations must come in aligned runs of 16 bytes");
}

inline bool same_shape(const Matrix& a, const Matrix& b) {
  return a.rows == b.rows && a.width == b.width;
}

// Calls `run` with a 16-bit type as a constant.
template <class Run>
void specialize(Type type, Run run) {
  if (type == Type::kBfloat16) return run(std::integral_constant<Type, Type::kBfloat16>{});
  require(type == Type::kFloat16, "activations must be bfloat16 or float16");
  run(std::integral_constant<Type, Type::kFloat16>{});
}

DEVICE float to_float(Type type, uint16_t bits) {
  return type == Type::kBfloat16 ? __uint_as_float(uint32_t{bits} << 16) : half_to_float(bits);
}

DEVICE uint32_t pack_pair(Type type, float first, float second) {
  return type == Type::kBfloat16 ? pack_pair<Type::kBfloat16>(first, second)
                                 : pack_pair<Type::kFloat16>(first, second);
}

DEVICE Floats8 unpack(Type type, const Words& words) {
  Floats8 values;
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = to_float(type, words[i / 2] >> (i % 2 * 16));
  return values;
}

DEVICE Words pack(Type type, const Floats8& values) {
  Words words;
#pragma unroll
  for (int i = 0; i < 4; ++i) words[i] = pack_pair(type, values[2 * i], values[2 * i + 1]);
  return words;
}

DEVICE Floats8 load_vector(const Matrix& matrix, int row, int column) {
  if (matrix.type == Type::kFloat32) return load<Floats8>(row_of<float>(matrix, row) + column);
  return unpack(matrix.type, load<Words>(row_of<uint16_t>(matrix, row) + column));
}

DEVICE void store_vector(const Matrix& matrix, int row, int column, const Floats8& values) {
  if (matrix.type == Type::kFloat32) {
    store(row_of<float>(matrix, row) + column, values);
  } else {
    store(row_of<uint16_t>(matrix, row) + column, pack(matrix.type, values));
  }
}

DEVICE float sum_of_squares(const Floats8& values) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < kVector; ++i) sum += values[i] * values[i];
  return sum;
}

DEVICE float norm_factor(const Norm& norm, float squares, int width) {
  return rsqrtf(squares / width + norm.eps);
}

DEVICE Floats8 normalized(Floats8 values, const Norm& norm, int column, float factor) {
  const auto weight = load<Floats8>(norm.weight + column);
#pragma unroll
  for (int i = 0; i < kVector; ++i) values[i] = values[i] * factor * weight[i];
  return values;
}

// The fast division gives 0 for a huge or infinite divisor, which is the limit that is wanted.
DEVICE float sigmoid(float x) { return __fdividef(1.0f, 1.0f + expf(-x)); }

// This compares, because fmaxf would turn NaN into 0.
DEVICE float relu(float x) { return x < 0 ? 0 : x; }

// (1 + tanh(y)) / 2 is sigmoid(2y), and the scale is 2 * sqrt(2 / pi).
constexpr float kGeluScale = 1.5957691216f, kGeluCubic = 0.044715f;

DEVICE float activate(Activation activation, float x) {
  const bool gelu = activation == Activation::kGeluTanh;
  const float share = sigmoid(gelu ? kGeluScale * (x + kGeluCubic * x * x * x) : x);
  return activation == Activation::kSigmoid ? share : x * share;
}

// Describes an MLP's activation by numbers. Given the enum, the compiler would copy the end of a
// kernel for each of its values, and take four times as long to compile.
struct Nonlinearity {
  bool gated;
  bool squares;  // The activation is relu(x)^2.
  float slope = 1, cubic = 0, limit = INFINITY, shift = 0;

  explicit Nonlinearity(Activation activation)
      : gated(activation != Activation::kNone && activation != Activation::kRelu2),
        squares(activation == Activation::kRelu2) {
    require(activation != Activation::kSigmoid && activation != Activation::kRelu,
            "an MLP cannot have this activation");
    if (activation == Activation::kGeluTanh) slope = kGeluScale, cubic = kGeluScale * kGeluCubic;
    if (activation == Activation::kClampedSwiglu) slope = 1.702f, limit = 7, shift = 1;
  }

  DEVICE float operator()(float gate, float up) const {
    gate = gate > limit ? limit : gate;
    up = fabsf(up) > limit ? copysignf(limit, up) : up;
    return gate * sigmoid(gate * (slope + cubic * gate * gate)) * (up + shift);
  }
};

// A row of x alternates the gate's and the up projection's values. `column` counts their products.
DEVICE Floats8 load_gated(const Matrix& x, int row, int column, const Nonlinearity& activation) {
  Floats8 values;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const Floats8 pairs = load_vector(x, row, 2 * column + half * kVector);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      values[half * 4 + i] = activation(pairs[2 * i], pairs[2 * i + 1]);
    }
  }
  return values;
}

}  // namespace appliance
