// Runs Mamba-2 in three launches: the preparation of each token, the scan, and the gated norm.
//
// The state S is [head][element of the head][state]. The scratch has a float32 row for each token:
//
//   every head of x, every group of B and of C, ready for use | a `Step` for each head
//
// and the scan leaves its output in place of x.
#include <algorithm>

#include "recurrence.cuh"

namespace appliance {
namespace {

constexpr int kThreads = 128;
// The rows of S are independent, so a team of lanes keeps four in registers through all the tokens.
constexpr int kTeam = 16;
constexpr int kTeams = kThreads / kTeam;
constexpr int kBlockRows = 4 * kTeams;
constexpr int kRunStates = 4 * kTeam;  // Each lane of a team holds four states of a run.
constexpr int kHeadRows = 16;  // An aligned run of this many rows always lies within one head.
constexpr int kStageTokens = kTeams;  // Each team copies one token of a stage.

struct alignas(16) Step {
  float size;
  float kept;
};

ANYWHERE int width_of(const Mamba& layer) { return layer.heads * layer.head_size; }
ANYWHERE int group_width(const Mamba& layer) { return width_of(layer) / layer.groups; }

int prepared_width(const Mamba& layer) {
  return layer.taps.width + layer.heads * (sizeof(Step) / sizeof(float));
}

DEVICE Step* steps_of(const Matrix& prepared, const Mamba& layer, int token) {
  return reinterpret_cast<Step*>(row_of<float>(prepared, token) + layer.taps.width);
}

DEVICE Convolution convolution_of(const Mamba& layer) {
  return {layer.taps, layer.taps_bias, width_of(layer) * layer.state_size};
}

// The grid is [token][part of its channels]. Each thread takes a vector, and the first threads also
// take a head each.
__global__ void __launch_bounds__(kThreads)
    mamba_prepare_kernel(Matrix prepared, Matrix x, Matrix gates, Mamba layer, Cache cache,
                         Batch batch) {
  follow_earlier_kernels();
  const int token = blockIdx.x, head = blockIdx.y * kThreads + threadIdx.x,
            channel = head * kVector;
  if (batch.token_rows[token] < 0 || channel >= layer.taps.width) return;
  const Floats8 mixed = convolution_of(layer).at(x, cache, batch, token, channel);
  if (head < layer.heads) {
    const float size = softplus(row_of<float>(gates, token)[head] + layer.step_bias[head]);
    store(steps_of(prepared, layer, token) + head, Step{size, expf(layer.decay[head] * size)});
  }
  store(row_of<float>(prepared, token) + channel, mixed);
}

// Holds all that a block needs of one token, padded with zeros beyond the layer's own sizes.
template <int kRuns>
struct Staged {
  Floats4 writes[kRuns][kTeam];  // B
  Floats4 reads[kRuns][kTeam];   // C
  Floats4 x[kTeams];
  Step steps[kBlockRows / kHeadRows];
};

// One stage is in use while the other arrives.
template <int kRuns>
using Stages = Staged<kRuns>[2][kStageTokens];

// A block's rows of S, which are all of one group.
struct Rows {
  int group;
  int first;
  int count;
};

template <int kRuns>
DEVICE void request(Staged<kRuns> (&stage)[kStageTokens], const Matrix& prepared,
                    const Mamba& layer, const Rows& rows, int first_token, int end) {
  const int team = threadIdx.x / kTeam, member = threadIdx.x % kTeam, token = first_token + team;
  if (token < end) {
    const float* source = row_of<float>(prepared, token);
    const auto copy = [&](void* target, int start, bool valid) {
      copy_async_or_clear(target, source + (valid ? start : 0), valid);
    };
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const int state = run * kRunStates + member * 4;
      const int start = width_of(layer) + rows.group * layer.state_size + state;
      const bool valid = state < layer.state_size;
      copy(&stage[team].writes[run][member], start, valid);
      copy(&stage[team].reads[run][member], start + layer.groups * layer.state_size, valid);
    }
    if (member < kTeams)
      copy(&stage[team].x[member], rows.first + member * 4, member * 4 < rows.count);
    if (const int row = member * kHeadRows; row < kBlockRows) {
      const int head = (rows.first + row) / layer.head_size;
      copy(&stage[team].steps[member], layer.taps.width + head * 4, row < rows.count);
    }
  }
  commit_copies();
}

// Lane m of a team gets the team's total of sums[m % 4], in five shuffles.
DEVICE float team_total(const Floats4& sums) {
  const auto exchange = [](float low, float high, int bit) {
    const bool is_high = threadIdx.x & bit;
    return (is_high ? high : low) + shuffle_xor(is_high ? low : high, bit);
  };
  const float first = exchange(sums[0], sums[1], 1), second = exchange(sums[2], sums[3], 1);
  float total = exchange(first, second, 2);
#pragma unroll
  for (int bit = 4; bit < kTeam; bit *= 2) total += shuffle_xor(total, bit);
  return total;
}

// The grid is [group][32 of its rows] by [sequence], and a block may take several sequences.
template <int kRuns>
__global__ void __launch_bounds__(kThreads, kRuns == 2 ? 3 : 2)
    mamba_scan_kernel(Matrix prepared, Matrix x, Mamba layer, Cache cache, Batch batch,
                      const int* kept) {
  follow_earlier_kernels();
  auto& stages = shared_memory<Stages<kRuns>>();
  const int group_blocks = gridDim.x / layer.groups, group = blockIdx.x / group_blocks;
  const int in_group = blockIdx.x % group_blocks * kBlockRows;
  const Rows rows{group, group * group_width(layer) + in_group, group_width(layer) - in_group};
  const int team = threadIdx.x / kTeam, member = threadIdx.x % kTeam, row = rows.first + team * 4;
  const bool real = team * 4 < rows.count;
  const float skip = real && member == 0 ? layer.skip[row / layer.head_size] : 0;

  int slot = 0;
  each_sequence(convolution_of(layer), x, cache, batch, kept, [&](const PendingTokens& pending) {
    Floats4 memory[4][kRuns] = {};
    const auto each_cell = [&](auto visit) {
#pragma unroll
      for (int i = 0; i < 4 * kRuns; ++i) {
        const int r = i / kRuns, state = i % kRuns * kRunStates + member * 4;
        if (!real || state >= layer.state_size) continue;
        visit(memory[r][i % kRuns], pending.state + (row + r) * layer.state_size + state);
      }
    };
    if (pending.has_past) {
      each_cell([](Floats4& held, const float* cell) { held = load_once<Floats4>(cell); });
    }
    const int end = pending.first_token + pending.count;
    request(stages[slot], prepared, layer, rows, pending.first_token, end);
#pragma unroll 1
    for (int first = pending.first_token; first < end; first += kStageTokens, slot ^= 1) {
      wait_for_copies<0>();
      __syncthreads();  // Now this stage has arrived, and no thread still reads the other.
      request(stages[slot ^ 1], prepared, layer, rows, first + kStageTokens, end);
      const int count = min(kStageTokens, end - first);
#pragma unroll 2
      for (int i = 0; i < count; ++i) {
        const Staged<kRuns>& token = stages[slot][i];
        const Step step = load_shared(token.steps[team * 4 / kHeadRows]);
        const Floats4 inputs = load_shared(token.x[team]);
        Floats4 sums;
#pragma unroll
        for (int r = 0; r < 4; ++r) sums[r] = inputs[r] * skip;
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          const Floats4 writes = load_shared(token.writes[run][member]);
          const Floats4 reads = load_shared(token.reads[run][member]);
#pragma unroll
          for (int n = 0; n < 16; ++n) {
            float& cell = memory[n % 4][run][n / 4];
            cell = cell * step.kept + inputs[n % 4] * step.size * writes[n / 4];
            sums[n % 4] += cell * reads[n / 4];
          }
        }
        const float total = team_total(sums);
        if (real && member < 4) row_of<float>(prepared, first + i)[row + member] = total;
      }
    }
    if (pending.is_stored) each_cell([](const Floats4& held, float* cell) { store(cell, held); });
  });
}

using NormCells = float[kThreads / kLanes];

// The grid is [token][group]. A group may be of any width, so its values are worked out twice.
__global__ void __launch_bounds__(kThreads)
    mamba_finish_kernel(Matrix out, Matrix prepared, Matrix x, Mamba layer, Batch batch) {
  follow_earlier_kernels();
  const int token = blockIdx.x, width = group_width(layer);
  const bool real = batch.token_rows[token] >= 0;
  const auto each_vector = [&](auto visit) {
    for (int within = threadIdx.x * kVector; within < width; within += kThreads * kVector) {
      const int column = blockIdx.y * width + within;
      Floats8 values = {};
      if (real) {
        values = load<Floats8>(row_of<float>(prepared, token) + column);
        const Floats8 z = load_vector(x, token, layer.taps.width + column);
#pragma unroll
        for (int i = 0; i < kVector; ++i) values[i] *= activate(Activation::kSilu, z[i]);
      }
      visit(column, values);
    }
  };
  float squares = 0;
  each_vector([&](int, const Floats8& values) { squares += sum_of_squares(values); });
  squares = block_reduce(squares, Sum{}, shared_memory<NormCells>());
  const float factor = real ? norm_factor(layer.norm, squares, width) : 0;
  each_vector([&](int column, const Floats8& values) {
    store_vector(out, token, column, normalized(values, layer.norm, column, factor));
  });
}

// Launches the preparation and the scan, and returns the scratch as a matrix.
Matrix advance(const Context& context, Matrix x, Matrix gates, Mamba layer, Cache cache,
               Batch batch, const int* kept, Pointer<char> scratch, size_t scratch_bytes) {
  require(layer.head_size % kHeadRows == 0 && layer.heads % layer.groups == 0 &&
              layer.state_size % 32 == 0 && layer.state_size <= 4 * kRunStates,
          "mamba: heads must be a multiple of 16, and states a multiple of 32 up to 256");
  require(layer.taps.width == width_of(layer) + 2 * layer.groups * layer.state_size &&
              x.width == layer.taps.width + width_of(layer) && is_aligned(layer.taps_bias) &&
              gates.type == Type::kFloat32 && gates.width == layer.heads,
          "mamba: the shapes do not fit the layer");
  const Matrix prepared =
      prepared_rows(x, layer.taps, cache, scratch, scratch_bytes, prepared_width(layer));
  launch("mamba_prepare", mamba_prepare_kernel, context,
         dim3(x.rows, ceil_div(layer.taps.width, kThreads * kVector)), kThreads, 0, prepared, x,
         gates, layer, cache, batch);
  const bool wide = layer.state_size > 2 * kRunStates;
  launch("mamba_scan", wide ? mamba_scan_kernel<4> : mamba_scan_kernel<2>, context,
         dim3(layer.groups * ceil_div(group_width(layer), kBlockRows),
              std::min(batch.sequences, kSequencesAtOnce)),
         kThreads, wide ? sizeof(Stages<4>) : sizeof(Stages<2>), prepared, x, layer, cache, batch,
         kept);
  return prepared;
}

}  // namespace

size_t mamba_scratch_bytes(Mamba layer, int tokens) {
  return sizeof(float) * tokens * prepared_width(layer);
}

void mamba(const Context& context, Matrix out, Matrix x, Matrix gates, Mamba layer, Cache cache,
           Batch batch, Pointer<char> scratch, size_t scratch_bytes) {
  require_vectors(out);
  require(out.width == width_of(layer) && out.rows == x.rows,
          "mamba: the result does not fit the layer");
  const Matrix prepared =
      advance(context, x, gates, layer, cache, batch, nullptr, scratch, scratch_bytes);
  launch("mamba_finish", mamba_finish_kernel, context, dim3(x.rows, layer.groups), kThreads,
         sizeof(NormCells), out, prepared, x, layer, batch);
}

void mamba_keep(const Context& context, Matrix x, Matrix gates, Mamba layer, Cache cache,
                Batch batch, Pointer<const int> kept, Pointer<char> scratch, size_t scratch_bytes) {
  advance(context, x, gates, layer, cache, batch, kept, scratch, scratch_bytes);
}

}  // namespace appliance
