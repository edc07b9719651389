// Runs every CPU operator on fixed pseudo-random inputs, and prints each result as a named line.
// It needs no Python, so it also runs under qemu-user and under ASan.
#include <cstdio>
#include <deque>
#include <string>

#include "attention.h"
#include "delta_net.h"
#include "elementwise.h"
#include "experts.h"
#include "mamba.h"
#include "packing.h"
#include "rowwise.h"
#include "sample.h"

using namespace cpu;

namespace {

constexpr int kTokens = 301;  // one sequence of 300, which is more than a segment, and one of 1
constexpr int32_t kRows[] = {1, 0}, kOffsets[] = {0, 1, kTokens}, kLengths[] = {1, kTokens - 1};

class Tour {
 public:
  Tour() {
    const Table<int32_t> places = table<int32_t>(2, kTokens);
    places[0][0] = 1;
    for (int token = 1; token < kTokens; ++token) places[1][token] = token - 1;
    batch_ = {2, kRows, kOffsets, kLengths, places[0], places[1]};
  }

  void matmuls(Format format) {
    const std::string name = "format" + std::to_string(int(format));
    for (int rows : {1, 2, 5, 29}) {
      const Rows x = floats(rows, 128), plain = floats(rows, 101), gated = floats(rows, 96);
      add_linear(program_, plain, x, matrix(format, 101, 128, false), Activation::kNone);
      add_linear(program_, gated, x, matrix(format, 192, 128, true), Activation(rows % 3));
      show("linear_" + name, plain);
      show("gated_" + name, gated);
    }
    batches(format);
    const Table<int32_t> history = table<int32_t>(2, kTokens);
    for (int i = 0; i < 2 * kTokens; ++i) history.data[i] = next() % 101;
    const Rows out = floats(9, 128);
    add_embed(program_, out, matrix(format, 101, 128, false), history, batch_, 3);
    show("embed_" + name, out);
    const Rows logits = floats(2, 101), x = floats(2, 128);
    add_rescore(program_, logits, x, matrix(format, 101, 128, false), 32);
    show("rescored", logits);
  }

  void attention(int size, int window, bool fp8 = false) {
    Attention layer{6,          2,          size, 0.2f, window, floats(kTokens, 16),
                    norm(size), norm(size), {},   true, fp8};
    if (window && !fp8) layer.sinks = floats(1, 6), layer.query_scales = floats(1, kTokens);
    const LayerCache blocks = cache(19, 2 * layer.head_bytes());
    const Rows qkv = floats(kTokens, 10 * size), out = floats(kTokens, 6 * size);
    add_rope_store(program_, qkv, layer, blocks, batch_);
    add_attend(program_, out, qkv, layer, blocks, batch_);
    show("attention", out);
  }

  void delta_net() {
    const Convolution convolution{floats(4, 128)};
    const DeltaNet layer{1, 2, 32, 32, convolution, decays(2), floats(1, 2), norm(32)};
    recurrence("delta_net", add_delta_net, layer, 64, 32, 4);
  }

  void mamba() {
    const Convolution convolution{floats(4, 320), floats(1, 320)};
    const Mamba layer{4, 2, 48, 32, convolution, decays(4), floats(1, 4), floats(1, 4), norm(192)};
    recurrence("mamba", add_mamba, layer, 192, 32, 4);
  }

  // Only "relu2" has no gate, and it gets the sigmoid router.
  void experts(Activation activation) {
    const bool gated = activation != Activation::kRelu2;
    Stack gate_up, down;
    for (int expert = 0; expert < 5; ++expert) {
      gate_up.matrices.push_back(matrix(Format::kFp16, 64 << gated, 64, gated));
      down.matrices.push_back(matrix(Format::kFp16, 64, 64, false));
    }
    const Experts layer{&gate_up, &down, 2, activation, true, {}, gated ? Rows{} : floats(1, 5)};
    const Rows out = floats(kTokens, 64), x = floats(kTokens, 64);
    const Rows scores = floats(kTokens, 5 + gated), shared = floats(kTokens, 64);
    add_mix_experts(program_, out, x, scores, layer, shared, batch_,
                    table<uint8_t>(1, layer.scratch_bytes(kTokens)));
    show("experts", out);
  }

  void rowwise() {
    const Rows out = floats(70, 96);
    const Rows residual = floats(70, 96), delta = floats(70, 96);
    const Norm before = norm(96), after = norm(96);
    add_add_norm(program_, out, residual, delta, after, before, 0.7f);
    add_gate(program_, out, out, floats(70, 96), Gate::kSigmoid);
    add_soft_cap(program_, out, 0.5f);
    show("rowwise", out);
  }

  void sampler() {
    constexpr int kDraws = 24, kVocabulary = 1003;
    const Table<Settings> settings = table<Settings>(1, kDraws);
    const Table<int32_t> draws = table<int32_t>(3, kDraws), masks = table<int32_t>(1, 32);
    for (int word = 0; word < 32; ++word) masks[0][word] = next();
    for (int i = 0; i < kDraws; ++i) {
      settings.data[i] = {i % 4 * 0.3f, i % 3 ? 1 : 0.6f, 0.01f,  0.5f, 0.1f, 1.2f,
                          i % 5 * 9,    next(),           next(), 2,    3};
      draws[0][i] = i, draws[1][i] = 4, draws[2][i] = -(i % 2);
    }
    Result* results = table<Result>(1, kDraws).data;
    add_sample(program_, floats(kDraws, kVocabulary), table<int32_t>(kDraws, 6), settings.data,
               {draws[0], draws[1], draws[2], masks, results});
    const Rows tokens = floats(1, kDraws), logprobs = floats(1, kDraws);
    add_rowwise(program_, kDraws, 1, [=](int i) {
      tokens[0][i] = results[i].token, logprobs[0][i] = results[i].top_logprobs[2];
    });
    show("tokens", tokens);
    show("logprobs", logprobs);
  }

 private:
  // Ends the program if a row's result depends on the size of its batch.
  void batches(Format format) {
    constexpr int kAll = 69;
    const Matrix weights = matrix(format, 200, 192, false);
    const Rows x = floats(kAll, 192), whole = floats(kAll, 200), pieces = floats(kAll, 200);
    add_linear(program_, whole, x, weights, Activation::kNone);
    int first = 0;
    for (int rows : {1, 3, 16, 17, 32}) {
      add_linear(program_, {pieces[first], rows, 200, 200}, {x[first], rows, 192, 192}, weights,
                 Activation::kNone);
      first += rows;
    }
    show("linear_format" + std::to_string(int(format)), whole);
    if (!std::equal(whole[0], whole[kAll], pieces[0])) std::abort();
  }

  // A prompt, then five drafts of which three are kept, and then those tokens once more.
  template <class Layer, class Add>
  void recurrence(const char* name, Add add, const Layer& layer, int width, int depth, int gates) {
    const int channels = layer.convolution.channels();
    RecurrentPass pass{floats(kTokens, width),
                       floats(kTokens, channels + width),
                       floats(kTokens, gates),
                       cache(1, (width * depth + 3 * channels) * sizeof(float)),
                       batch_,
                       {},
                       table<uint8_t>(1, layer.convolution.scratch_bytes(kTokens))};
    add(program_, layer, pass);
    show(name, pass.out);

    static constexpr int32_t kDraftOffsets[] = {0, 1, 6}, kLater[] = {2, 305}, kDrafted[] = {0, 1};
    pass.batch.offsets = kDraftOffsets, pass.batch.lengths = kLater, pass.batch.drafted = kDrafted;
    pass.out.count = 6;
    RecurrentPass keep = pass;
    keep.out = {}, keep.kept = table<int32_t>(1, 2), keep.kept.data[0] = 3;
    for (const RecurrentPass& step : {pass, keep, pass}) add(program_, layer, step);
    show(name, pass.out);
  }

  Rows decays(int heads) {
    const Rows decay = floats(1, heads);
    for (int head = 0; head < heads; ++head) decay[0][head] -= 1;
    return decay;
  }

  // At most one argument of a call may draw from this: compilers differ in their order.
  uint32_t next() { return (state_ = state_ * 6364136223846793005 + 1442695040888963407) >> 32; }

  template <class T>
  Table<T> table(int count, int width) {
    void* data = memory_.emplace_back(sizeof(T) * count * width).data();
    return {static_cast<T*>(data), count, width, width};
  }

  Rows floats(int count, int width) {
    const Rows rows = table<float>(count, width);
    for (int i = 0; i < count * width; ++i) rows.data[i] = int32_t(next()) * 0x1p-31f;
    return rows;
  }

  Norm norm(int width) { return {floats(1, width).data, 1e-5f}; }

  LayerCache cache(int entries, int block_bytes) {
    const Table<int32_t> blocks = table<int32_t>(2, entries);
    for (int i = 0; i < 2 * entries; ++i) blocks.data[i] = 2 * entries - 1 - i;
    return {table<uint8_t>(2 * entries, block_bytes), blocks};
  }

  Matrix matrix(Format format, int outputs, int inputs, bool gated) {
    Matrix m{format, outputs, inputs,
             format == Format::kNvFp4   ? 16
             : format == Format::kMxFp4 ? 32
             : is_scaled(format)        ? 64
                                        : inputs,
             gated};
    // Codes that are valid and of modest size in their format.
    constexpr uint16_t kKeep[] = {0x81ff, 0x8fff, 0xb7b7, 0xffff, 0x0f0f, 0x0f0f, 0x0f0f, 0x0f0f};
    constexpr uint16_t kSet[] = {0x3c00, 0x2000, 0, 0, 0, 0, 0, 0};
    const Table<uint16_t> codes = table<uint16_t>(outputs, inputs / (is_scaled(format) + 1));
    for (int i = 0; i < outputs * codes.width; ++i) {
      codes.data[i] = (next() & kKeep[int(format)]) | kSet[int(format)];
      if (format == Format::kBf16 && i % 3 == 0) codes.data[i] -= next() % 12 << 8;  // for patches
    }
    const Table<uint8_t> zeros = table<uint8_t>(outputs, inputs / m.group);
    for (int i = 0; i < outputs * zeros.width; ++i) zeros.data[i] = next() % 16;
    m.data = table<uint8_t>(1, m.size_bytes()).data;
    m.bias = floats(1, outputs).data;
    const void* scales = floats(outputs, zeros.width).data;
    if (is_fp4(format)) {
      const int least = format == Format::kMxFp4 ? 112 : 0;
      for (int i = 0; i < outputs * zeros.width; ++i) zeros.data[i] += least;
      scales = zeros.data;
      m.output_scales = floats(1, outputs).data;
    }
    add_pack(program_, m, {codes.data, scales, zeros.data});
    return m;
  }

  void show(const std::string& name, Rows rows) {
    pool_.run(program_);
    program_.clear();
    std::fputs(name.c_str(), stdout);
    for (int i = 0; i < rows.count * rows.width; ++i) std::printf(" %.9g", rows.data[i]);
    std::puts("");
  }

  uint64_t state_ = 1;
  std::deque<std::vector<uint8_t>> memory_;
  Batch batch_;
  Program program_;
  Pool pool_{3};
};

}  // namespace

int main() {
  Tour tour;
  for (int format = 0; format <= int(Format::kMxFp4); ++format) tour.matmuls(Format(format));
  tour.attention(64, 0);
  tour.attention(96, 40);
  tour.attention(96, 40, true);
  tour.delta_net();
  tour.mamba();
  tour.experts(Activation::kSilu);
  tour.experts(Activation::kRelu2);
  tour.rowwise();
  tour.sampler();
}
