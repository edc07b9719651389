// Runs the gated delta net in three launches: the preparation of each token, the recurrence, and
// the norm. delta_net_chunks.cu has another recurrence, for prompts.
#include "delta_net.cuh"

#include <algorithm>
#include <climits>

namespace appliance {
namespace {

constexpr int kThreads = 128;
constexpr int kMaxHeadSize = kLanes * kVector;
constexpr int kHeldRuns = 4;  // A thread of the recurrence holds this many runs of four keys.

DEVICE Convolution convolution_of(const DeltaNet& layer) {
  return {layer.taps, nullptr, layer.value_heads * layer.value_size * layer.key_size};
}

// Returns how many lanes share a value's keys in the recurrence, which is a power of two.
ANYWHERE int team_size(const DeltaNet& layer) {
  int lanes = 1;
  while (lanes * kHeldRuns * 4 < layer.key_size) lanes *= 2;
  return lanes;
}

// The grid is [token][4 heads of q, k and v]. A warp takes a head, and a lane a vector of it.
__global__ void __launch_bounds__(kThreads)
    delta_net_prepare_kernel(Matrix prepared, Matrix x, Matrix gates, DeltaNet layer, Cache cache,
                             Batch batch) {
  follow_earlier_kernels();
  const int token = blockIdx.x, head = blockIdx.y * (kThreads / kLanes) + warp_index();
  const int value_head = head - 2 * layer.key_heads;
  if (batch.token_rows[token] < 0 || value_head >= layer.value_heads) return;
  const bool is_value = value_head >= 0;
  const bool active = lane_index() * kVector < (is_value ? layer.value_size : layer.key_size);
  const int channel =
      (is_value ? key_channels(layer) + value_head * layer.value_size : head * layer.key_size) +
      lane_index() * kVector;

  Floats8 mixed = active ? convolution_of(layer).at(x, cache, batch, token, channel) : Floats8{};
  float* target = row_of<float>(prepared, token);
  if (!is_value) {
    float factor = rsqrtf(warp_reduce(sum_of_squares(mixed), Sum{}) + 1e-6f);
    if (head < layer.key_heads) factor *= rsqrtf(static_cast<float>(layer.key_size));
#pragma unroll
    for (int i = 0; i < kVector; ++i) mixed[i] *= factor;
  } else if (lane_index() == 0) {
    const float* b = row_of<float>(gates, token) + value_head;
    const float a = b[layer.value_heads] + layer.decay_bias[value_head];
    store(target + channels(layer) + 2 * value_head,
          Pack<float, 2>{expf(layer.decay[value_head] * softplus(a)), sigmoid(*b)});
  }
  if (active) store(target + channel, mixed);
}

// Each value's part of the state S is independent of the others, so a team of lanes keeps it in
// registers through all the sequence's tokens.
DEVICE void recur(const Matrix& prepared, const DeltaNet& layer, const PendingTokens& pending) {
  const int team = team_size(layer), member = threadIdx.x % team;
  const int value = thread_in_grid() / team, head = value / layer.value_size;
  if (head >= layer.value_heads) return;  // Only whole warps return here.
  const int query_start = head / (layer.value_heads / layer.key_heads) * layer.key_size;
  const auto each_run = [&](auto visit) {
#pragma unroll
    for (int run = 0; run < kHeldRuns; ++run) {
      const int key = (run * team + member) * 4;
      if (key < layer.key_size) visit(run, key);
    }
  };

  struct Inputs {
    Floats4 queries[kHeldRuns];
    Floats4 keys[kHeldRuns];
    Pack<float, 2> gates;
    float value;
  };
  const auto inputs_of = [&](int token) {
    const float* source = row_of<float>(prepared, token);
    Inputs inputs = {};
    each_run([&](int run, int key) {
      inputs.queries[run] = load<Floats4>(source + query_start + key);
      inputs.keys[run] = load<Floats4>(source + key_channels(layer) / 2 + query_start + key);
    });
    inputs.gates = load<Pack<float, 2>>(source + channels(layer) + 2 * head);
    inputs.value = source[key_channels(layer) + value];
    return inputs;
  };
  Floats4 memory[kHeldRuns] = {};
  const auto recall = [&](const Floats4(&by)[kHeldRuns]) {
    Floats4 sums = {};
#pragma unroll
    for (int i = 0; i < kHeldRuns * 4; ++i) sums[i % 4] += by[i / 4][i % 4] * memory[i / 4][i % 4];
    return warp_reduce((sums[0] + sums[1]) + (sums[2] + sums[3]), Sum{}, team);
  };

  float* stored = pending.state + value * layer.key_size;
  if (pending.has_past) {
    each_run([&](int run, int key) { memory[run] = load<Floats4>(stored + key); });
  }
  Inputs next = inputs_of(pending.first_token);
  for (int token = pending.first_token, end = token + pending.count; token < end; ++token) {
    const Inputs now = next;
    if (token + 1 < end) next = inputs_of(token + 1);
    const float kept = now.gates[0];
    const float correction = now.gates[1] * (now.value - kept * recall(now.keys));
#pragma unroll
    for (int i = 0; i < kHeldRuns * 4; ++i) {
      memory[i / 4][i % 4] = memory[i / 4][i % 4] * kept + now.keys[i / 4][i % 4] * correction;
    }
    const float recalled = recall(now.queries);
    if (member == 0) row_of<float>(prepared, token)[key_channels(layer) + value] = recalled;
  }
  if (pending.is_stored) each_run([&](int run, int key) { store(stored + key, memory[run]); });
}

// The grid is [values of all heads][sequence], and a block may take several sequences. For a
// sequence with over `most_tokens` tokens and no drafts, this only stores the convolution's inputs.
__global__ void __launch_bounds__(kThreads, 3)
    delta_net_recur_kernel(Matrix prepared, Matrix x, DeltaNet layer, Cache cache, Batch batch,
                           const int* kept, int most_tokens) {
  follow_earlier_kernels();
  each_sequence(convolution_of(layer), x, cache, batch, kept, [&](const PendingTokens& pending) {
    if (pending.count <= most_tokens || !pending.is_stored) recur(prepared, layer, pending);
  });
}

// The grid is [token][4 value heads]. A warp takes a head, and a lane a vector of it.
__global__ void __launch_bounds__(kThreads)
    delta_net_finish_kernel(Matrix out, Matrix prepared, Matrix x, DeltaNet layer, Batch batch) {
  follow_earlier_kernels();
  const int token = blockIdx.x, head = blockIdx.y * (kThreads / kLanes) + warp_index();
  if (head >= layer.value_heads) return;
  const int within = lane_index() * kVector, column = head * layer.value_size + within;
  const bool real = within < layer.value_size && batch.token_rows[token] >= 0;
  Floats8 values = real ? load_vector(prepared, token, key_channels(layer) + column) : Floats8{};
  const float squares = warp_reduce(sum_of_squares(values), Sum{});
  if (real) {
    const float factor = norm_factor(layer.norm, squares, layer.value_size);
    values = normalized(values, layer.norm, within, factor);
    const Floats8 z = load_vector(x, token, channels(layer) + column);
#pragma unroll
    for (int i = 0; i < kVector; ++i) values[i] *= activate(Activation::kSilu, z[i]);
  }
  if (within < layer.value_size) store_vector(out, token, column, values);
}

dim3 by_heads(const Matrix& x, int heads) {
  return dim3(x.rows, ceil_div(heads, kThreads / kLanes));
}

// Launches the preparation and the recurrence, and returns the scratch as a matrix.
Matrix advance(const Context& context, Matrix x, Matrix gates, DeltaNet layer, Cache cache,
               Batch batch, const int* kept, Pointer<char> scratch, size_t scratch_bytes,
               int most_tokens) {
  require(layer.key_size % 32 == 0 && layer.key_size <= kMaxHeadSize &&
              layer.value_size % 32 == 0 && layer.value_size <= kMaxHeadSize &&
              layer.value_heads % layer.key_heads == 0,
          "delta_net: heads must be a multiple of 32 up to 256");
  const int values = layer.value_heads * layer.value_size;
  require(channels(layer) == key_channels(layer) + values && x.width == channels(layer) + values &&
              gates.type == Type::kFloat32 && gates.width == 2 * layer.value_heads,
          "delta_net: the shapes do not fit the layer");
  const Matrix prepared =
      prepared_rows(x, layer.taps, cache, scratch, scratch_bytes, prepared_width(layer));
  launch("delta_net_prepare", delta_net_prepare_kernel, context,
         by_heads(x, 2 * layer.key_heads + layer.value_heads), kThreads, 0, prepared, x, gates,
         layer, cache, batch);
  launch("delta_net_recur", delta_net_recur_kernel, context,
         dim3(ceil_div(values * team_size(layer), kThreads),
              std::min(batch.sequences, kSequencesAtOnce)),
         kThreads, 0, prepared, x, layer, cache, batch, kept, most_tokens);
  return prepared;
}

}  // namespace

size_t delta_net_scratch_bytes(DeltaNet layer, int tokens) {
  return sizeof(float) * tokens * prepared_width(layer);
}

void delta_net(const Context& context, Matrix out, Matrix x, Matrix gates, DeltaNet layer,
               Cache cache, Batch batch, Pointer<char> scratch, size_t scratch_bytes,
               int chunk_tokens) {
  require_vectors(out);
  require(out.width == layer.value_heads * layer.value_size && out.rows == x.rows,
          "delta_net: the result does not fit the layer");
  const Matrix prepared = advance(context, x, gates, layer, cache, batch, nullptr, scratch,
                                  scratch_bytes, chunk_tokens > 0 ? chunk_tokens - 1 : INT_MAX);
  if (chunk_tokens > 0) recur_in_chunks(context, prepared, layer, cache, batch, chunk_tokens);
  launch("delta_net_finish", delta_net_finish_kernel, context, by_heads(x, layer.value_heads),
         kThreads, 0, out, prepared, x, layer, batch);
}

// Other layers have overwritten the scratch, so the tokens are prepared again.
void delta_net_keep(const Context& context, Matrix x, Matrix gates, DeltaNet layer, Cache cache,
                    Batch batch, Pointer<const int> kept, Pointer<char> scratch,
                    size_t scratch_bytes) {
  advance(context, x, gates, layer, cache, batch, kept, scratch, scratch_bytes, INT_MAX);
}

}  // namespace appliance
