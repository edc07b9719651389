// Declares the functions that Python calls to implement the operators of
// appliance/ops/interface.py.
//
// A launcher enqueues on the context's stream and returns. It never allocates or waits, so it can
// be captured. It throws std::invalid_argument for a shape that its kernel would get wrong.
#pragma once

#include <cstddef>
#include <cstdint>
#include <stdexcept>
#include <string>

#ifdef __CUDACC__
#define HOST_AND_DEVICE __host__ __device__
#else
#define HOST_AND_DEVICE
#endif

namespace appliance {

constexpr int kBlockTokens = 16;
// The context's workspace and counters must hold at least this much for each multiprocessor.
constexpr size_t kWorkspaceBytesPerMultiprocessor = 512 << 10;
constexpr int kCountersPerMultiprocessor = 512;

enum class Type { kBfloat16, kFloat16, kFloat32, kInt32 };
enum class Format { kDense, kInt8, kInt4, kFp8, kFp4 };
enum class Activation { kNone, kSilu, kGeluTanh, kSigmoid, kRelu, kRelu2, kClampedSwiglu };

// The kernels that multiply by a packed matrix. docs/internals/cuda.md says how one is chosen.
enum class Product {
  kTiled,     // This is matvec.cu up to eight tokens, and matmul.cu beyond.
  kStreamed,  // This is matvec.cu, with its loads begun early and kept out of L2.
};

// An address that Python passes as an integer. Null stands for "none".
template <class T>
struct Pointer {
  T* raw;
  HOST_AND_DEVICE operator T*() const { return raw; }
};

struct Context {
  uintptr_t stream;
  int multiprocessors;
  Pointer<char> workspace;  // Any operator may overwrite it, and none relies on its contents.
  size_t workspace_bytes;
  Pointer<int> counters;  // Each kernel leaves them at zero.
};

struct Matrix {
  Pointer<char> data;
  Type type;
  int rows;
  int width;
  int64_t stride;  // The distance between rows, in bytes.
};

struct Norm {
  Pointer<const float> weight;
  float eps;
};

struct Batch {
  int sequences;
  Pointer<const int> rows;
  Pointer<const int> offsets;
  Pointer<const int> lengths;
  Pointer<const int> token_rows;
  Pointer<const int> positions;
  Pointer<const int> drafted;  // If it is null, no sequence has drafts.
  Pointer<const int> rope_rows;
  Pointer<const int> visible_ends;  // If it is null, attention is causal.
};

struct Cache {
  Pointer<char> blocks;
  int64_t block_stride;  // The distance between blocks, in bytes.
  Matrix table;
};

struct Attention {
  int heads;
  int kv_heads;
  int head_size;
  float scale;
  int window;
  bool is_fp8;  // This says whether the layer's cache is FP8.
  float least_key_scale;
  float least_value_scale;
  Pointer<const float> sinks;
};

// The tiles of the attention kernel for chunks, csrc/triton/attention.py, on this GPU.
struct ChunkTiles {
  int fewest_tokens;  // It takes the sequences with at least so many tokens, or none if this is 0.
  int rows;
  int keys;
  int slices;    // The programs that share a KV head of an item.
  int resident;  // The programs that fit a multiprocessor at once.
};

// What that kernel needs for a launch. The addresses lie in the workspace.
struct ChunkPlan {
  int item_count;
  uintptr_t items;
  uintptr_t partial_outputs;
  uintptr_t partial_log_sums;
};

// One matrix, or a stack of them, in a layout of weights.cuh.
struct Weights {
  Format format;
  bool by_rows;  // Otherwise the codes lie in strips.
  int outputs;
  int inputs;
  int groups;
  Pointer<const char> codes;
  Pointer<const char> scales;
  Pointer<const float> output_scales;  // Only FP4 has these.
  Pointer<const float> bias;
};

// Activations as FP8 codes. A token has one scale, or one for each 128 of its values.
struct Rounded {
  Pointer<char> codes;    // [token][value]. If it is null, nothing is rounded.
  Pointer<float> scales;  // [group][token]
  int groups;
};

struct Experts {
  Weights gate_up;
  Weights down;
  int count;
  int chosen;
  Activation activation;
  bool normalize;
  Pointer<const float> scales;
  Pointer<const float> choice_bias;
};

// What the products between `route_experts` and `sum_experts` need. The first three are byte
// offsets into the scratch, whose start is where the products must leave their results.
struct RoutedExperts {
  size_t inner;
  size_t tiles;
  size_t order;
  int tile_count;
};

struct DeltaNet {
  int key_heads;
  int value_heads;
  int key_size;
  int value_size;
  Matrix taps;
  Pointer<const float> decay;
  Pointer<const float> decay_bias;
  Norm norm;
};

struct Mamba {
  int heads;
  int groups;
  int head_size;
  int state_size;
  Matrix taps;
  Pointer<const float> taps_bias;
  Pointer<const float> decay;
  Pointer<const float> step_bias;
  Pointer<const float> skip;
  Norm norm;
};

struct Draws {
  Pointer<const int> rows;
  Pointer<const int> positions;
  Pointer<const int> mask_rows;
  Matrix masks;
  Matrix results;
  Matrix scratch;
};

// A Triton kernel that the driver has loaded. It stays loaded until the process ends.
struct Cubin {
  std::string name;
  void* function;
  int warps;
  int shared_bytes;
};

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// gpu/runtime.cu
void use_device(int index);
// From this call on, no kernel of this process starts before the one before it has ended.
void forbid_dependent_launch();
// Says whether kernels may start early. The code that this GPU runs must have been compiled with
// the wait for earlier kernels, and dependent launch must not have been forbidden.
bool kernels_follow();
void* driver_function(const char* name);
uintptr_t pin(Pointer<void> host, size_t size_bytes);  // Returns the address that kernels use.
void unpin(Pointer<void> host);
void copy(uintptr_t stream, Pointer<void> target, Pointer<const void> source, size_t size_bytes);

// gpu/cubin.cpp
Cubin load_cubin(const char* image, const char* name, int warps, int shared_bytes);
// Each of the arguments begins a slot of eight bytes.
void launch_cubin(const Context& context, const Cubin& cubin, unsigned x, unsigned y, unsigned z,
                  const char* arguments, size_t size_bytes);

// elementwise.cu
void add_norm(const Context& context, Matrix out, Matrix residual, Matrix delta, Norm norm,
              Norm delta_norm, float scale, Rounded rounded);
void gate(const Context& context, Matrix out, Matrix x, Matrix gates, Activation activation);
void gate_interleaved(const Context& context, Matrix out, Matrix x, Activation activation);
void soft_cap(const Context& context, Matrix logits, float cap);
void take(const Context& context, Matrix out, Matrix x, Pointer<const int> index);
void put_rows(const Context& context, Matrix target, Pointer<const int> index, Matrix x);
void take_columns(const Context& context, Matrix out, Matrix x, Pointer<const int> index);
void put(const Context& context, Pointer<int> target, Pointer<const int> index,
         Pointer<const int> values, int count);
void add_at(const Context& context, Pointer<int> words, Pointer<const int> table,
            Pointer<const int> index, int count);
void copy_words(uintptr_t stream, Pointer<int> target, Pointer<const int> source,
                size_t size_bytes);

// fp8.cu
void round_to_fp8(const Context& context, Rounded rounded, Matrix x, Activation activation);

// cache.cu
void rope_store(const Context& context, Matrix qkv, Attention layer, Matrix rope,
                Pointer<const float> query_scales, Norm q_norm, Norm k_norm, Norm v_norm,
                bool stores, Cache cache, Batch batch);
void gather(const Context& context, Matrix keys, Matrix values, Pointer<int> query_offsets,
            Pointer<int> key_offsets, Attention layer, Cache cache, Batch batch, int first_sequence,
            int first_head, int most_keys);

// attention_plan.cu
ChunkPlan plan_chunks(const Context& context, Attention layer, Cache cache, Batch batch, int tokens,
                      ChunkTiles tiles);

// attention.cu
// The batch's sequences have the first `tokens` tokens. Later ones are left alone, but for padding.
// If `tiles` takes any sequences, its kernel must have been launched: this merges its splits too.
void attend(const Context& context, Matrix out, Matrix qkv, Attention layer, Cache cache,
            Batch batch, int tokens, ChunkTiles tiles);

// weights.cu
void embed(const Context& context, Matrix out, Weights table, Type type, Matrix history,
           Batch batch, float scale);
void rescore(const Context& context, Matrix logits, Matrix x, Weights head, int classes);
void dequantize(const Context& context, Matrix out, Weights weights, int first_output);

// matmul.cu
void linear(const Context& context, Matrix out, Matrix x, Weights weights, Activation activation,
            Product product);

// experts.cu
size_t experts_scratch_bytes(Experts layer, int tokens);
void mix_experts(const Context& context, Matrix out, Matrix x, Matrix scores, Experts layer,
                 Matrix shared, Batch batch, Pointer<char> scratch, size_t scratch_bytes,
                 Product product);
RoutedExperts route_experts(const Context& context, Matrix scores, Experts layer, Batch batch,
                            Pointer<char> scratch, size_t scratch_bytes, int tile_tokens);
void sum_experts(const Context& context, Matrix out, Matrix scores, Experts layer, Matrix shared,
                 Batch batch, Pointer<char> scratch, size_t scratch_bytes);

// delta_net.cu
size_t delta_net_scratch_bytes(DeltaNet layer, int tokens);
// The chunked kernels take the sequences with at least `chunk_tokens` tokens, or none if that is 0.
void delta_net(const Context& context, Matrix out, Matrix x, Matrix gates, DeltaNet layer,
               Cache cache, Batch batch, Pointer<char> scratch, size_t scratch_bytes,
               int chunk_tokens);
void delta_net_keep(const Context& context, Matrix x, Matrix gates, DeltaNet layer, Cache cache,
                    Batch batch, Pointer<const int> kept, Pointer<char> scratch,
                    size_t scratch_bytes);

// mamba.cu
size_t mamba_scratch_bytes(Mamba layer, int tokens);
void mamba(const Context& context, Matrix out, Matrix x, Matrix gates, Mamba layer, Cache cache,
           Batch batch, Pointer<char> scratch, size_t scratch_bytes);
void mamba_keep(const Context& context, Matrix x, Matrix gates, Mamba layer, Cache cache,
                Batch batch, Pointer<const int> kept, Pointer<char> scratch, size_t scratch_bytes);

// sampler.cu
void sample(const Context& context, Matrix logits, Matrix history, Matrix settings, Draws draws);
void accept(const Context& context, Pointer<int> kept, Draws draws, Pointer<const int> drafts,
            int count);

}  // namespace appliance
