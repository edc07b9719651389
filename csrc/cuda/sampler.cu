// Samples tokens by the numbered steps of appliance/ops/sampling.py. A block samples one token.
#include "selection.cuh"

namespace appliance {
namespace {

constexpr int kThreads = kSelectThreads;
constexpr int kMaxBiases = 1024;
constexpr int kMaxTopLogprobs = 20;
constexpr float kLn2 = 0.6931471806f;

struct Settings {
  float temperature, top_p, min_p, presence, frequency, repetition;
  int top_k;
  uint32_t key_low, key_high;
  int prompt_length, logprobs, bias_count;
};

struct Bias {
  int token;
  float amount;
};

struct Result {
  int token;
  float logprob;
  int top_tokens[kMaxTopLogprobs];
  float top_logprobs[kMaxTopLogprobs];
};

// Applies steps 2 to 4, and writes the result to `scores`. Until then, `scores` counts each token's
// uses: twice its count after the prompt, plus one if it is in the prompt.
DEVICE void adjust(float* scores, const float* logits, int size, const int* history, int seen,
                   const Settings& settings, const Bias* biases, const uint32_t* mask) {
  int* uses = reinterpret_cast<int*>(scores);
  for (int token = threadIdx.x; token < size; token += kThreads) uses[token] = 0;
  __syncthreads();
  const int first = settings.repetition == 1 ? settings.prompt_length : 0;
  for (int position = first + threadIdx.x; position < seen; position += kThreads) {
    if (position < settings.prompt_length) {
      atomicOr(&uses[history[position]], 1);
    } else {
      atomicAdd(&uses[history[position]], 2);
    }
  }
  __syncthreads();

  const auto adjusted = [&](int token, float score, int used) {
    if (used > 0) score = score > 0 ? score / settings.repetition : score * settings.repetition;
    if (used > 1) score -= settings.presence + __fmul_rn(used / 2, settings.frequency);
    return !mask || mask[token / 32] >> token % 32 & 1 ? score : -INFINITY;
  };
  // Biased tokens are computed while their counts are still there, and are written at the end.
  const auto each_own_bias = [&](auto visit) {
    for (int i = threadIdx.x, held = 0; held < kMaxBiases / kThreads; i += kThreads, ++held) {
      if (i < settings.bias_count) visit(held, biases[i]);
    }
  };
  float biased[kMaxBiases / kThreads];
  each_own_bias([&](int held, Bias bias) {
    biased[held] = adjusted(bias.token, logits[bias.token] + bias.amount, uses[bias.token]);
  });
  __syncthreads();
  constexpr int kInFlight = 8;
  for (int start = threadIdx.x; start < size; start += kInFlight * kThreads) {
    float held[kInFlight];
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int token = start + i * kThreads;
      if (token < size) held[i] = adjusted(token, logits[token], uses[token]);
    }
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      if (start + i * kThreads < size) scores[start + i * kThreads] = held[i];
    }
  }
  __syncthreads();
  each_own_bias([&](int held, Bias bias) { scores[bias.token] = biased[held]; });
  __syncthreads();
}

DEVICE uint32_t mix(uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6b;
  x = (x ^ x >> 13) * 0xc2b2ae35;
  return x ^ x >> 16;
}

DEVICE float gumbel(uint32_t hash) {
  const float uniform = fminf((hash + 0.5f) * 0x1p-32f, 1 - 0x1p-24f);
  return -logf(-log1pf(-uniform));
}

// Returns exp(z) in units of 2^-40, whose sum over 2^24 tokens cannot overflow. Masses are integers
// so that the order of a shortlist, which varies from run to run, cannot change their sum.
DEVICE uint64_t mass_of(float z) {
  const uint32_t bits = __float_as_uint(expf(z));
  const int halvings = min(127 - static_cast<int>(bits >> 23), 63);
  return uint64_t{(bits & 0x7fffff) | 0x800000} << (40 - 23) >> halvings;
}

// Applies steps 5 and 6, with top-p by rejection. It takes the token with the best noisy score. If
// the likelier tokens hold too much mass, it rejects that token and all less likely ones, and tries
// again. The first token that passes is the best of the nucleus, and is usually the first one
// tried.
DEVICE int choose(Candidates candidates, const Settings& settings, int position) {
  const Candidate own = candidates.own_best();
  const uint64_t best = over_block(rank_of(own.score, own.token), Max{});
  const float highest = score_of(best);
  if (highest == -INFINITY) return -1;
  if (highest == INFINITY) {
    uint64_t finite = 0;
    candidates.each_in_row([&](float score, int) { finite |= score < INFINITY; });
    if (over_block(finite, Max{}) == 0) return -1;
  }
  if (settings.temperature == 0) return index_of(best);

  float cutoff = -INFINITY;
  if (settings.top_k > 0 && settings.top_k < candidates.size) {
    cutoff = floor_of_top(settings.top_k, own.score, highest);
    candidates.narrow(cutoff, [](float) {});
    cutoff =
        find_cutoff([&](auto visit) { candidates.each(visit); }, settings.top_k, cutoff, highest);
  }

  const uint32_t inner = mix(settings.key_low + position),
                 outer = mix(settings.key_high ^ position);
  const auto hash_of = [&](int token) { return mix(mix(token ^ inner) + outer); };
  const float coldness = 1 / settings.temperature, lowest_z = logf(settings.min_p);
  // The likeliest token is always kept, so the winner must reach its noisy score. The noise is
  // below -log(u), which the hash's leading zeros bound. That saves the logarithms for most tokens.
  const float to_beat = gumbel(hash_of(index_of(best)));
  const bool has_top_p = settings.top_p < 1;
  int token = -1;
  uint64_t all_mass = 0;
  while (true) {
    uint64_t winner = 0, mass = 0;
    candidates.each([&](float score, int other) {
      if (score < cutoff) return;
      const float z = score == highest ? 0 : (score - highest) * coldness;
      if (has_top_p) mass += mass_of(z);
      const uint32_t hash = hash_of(other);
      if (z < lowest_z || z + (__clz(hash) + 2) * kLn2 < to_beat) return;
      winner = Max{}(winner, rank_of(z + gumbel(hash), other));
    });
    if (has_top_p) mass = over_block(mass, Sum{});
    if (token < 0) all_mass = mass;
    if (token >= 0 && mass < all_mass * double{settings.top_p}) return token;
    token = index_of(over_block(winner, Max{}));
    if (!has_top_p || candidates.scores[token] == highest) return token;
    cutoff = nextafterf(candidates.scores[token], INFINITY);
  }
}

// Applies step 7.
DEVICE void report(Result& result, Candidates logits, int token, int alternatives) {
  const float own = logits.own_best().score;
  const float highest = over_block(own, Max{});
  float total = 0;
  logits.narrow(alternatives > 0 ? floor_of_top(alternatives, own, highest) : INFINITY,
                [&](float logit) { total += expf(logit - highest); });
  const float log_total = logf(over_block(total, Sum{}));
  if (threadIdx.x == 0) result.logprob = logits.scores[max(token, 0)] - highest - log_total;

  uint64_t last = ~uint64_t{0};
  for (int i = 0; i < min(alternatives, logits.size); ++i) {
    uint64_t next = 0;
    const auto consider = [&](float logit, int other) {
      const uint64_t rank = rank_of(logit, other);
      if (rank < last) next = Max{}(next, rank);
    };
    logits.each(consider);
    // If the finite logits run out, the list goes on with the first tokens of probability 0.
    if (const int other = threadIdx.x; other < min(2 * kMaxTopLogprobs, logits.size)) {
      consider(logits.scores[other], other);
    }
    last = over_block(next, Max{});
    if (threadIdx.x == 0) {
      result.top_tokens[i] = index_of(last);
      result.top_logprobs[i] = score_of(last) - highest - log_total;
    }
  }
}

__global__ void __launch_bounds__(kThreads, 2)
    sample_kernel(Matrix logits, Matrix history, Matrix all_settings, Draws draws) {
  follow_earlier_kernels();
  const int draw = blockIdx.x, row = draws.rows[draw], position = draws.positions[draw];
  const Settings* stored = row_of<Settings>(all_settings, row);
  const Settings settings = *stored;
  const int* tokens = row_of<int>(history, row);
  const Candidates untouched{row_of<float>(logits, draw), logits.width};

  int token;
  if (position + 1 < settings.prompt_length) {
    token = tokens[position + 1];
  } else {
    Candidates candidates = untouched;
    const int mask_row = draws.mask_rows[draw];
    if (mask_row >= 0 || settings.bias_count > 0 || settings.repetition != 1 ||
        settings.presence != 0 || settings.frequency != 0) {
      float* scores = row_of<float>(draws.scratch, draw);
      adjust(scores, untouched.scores, logits.width, tokens, position + 1, settings,
             reinterpret_cast<const Bias*>(stored + 1),
             mask_row >= 0 ? row_of<uint32_t>(draws.masks, mask_row) : nullptr);
      candidates.scores = scores;
    }
    token = choose(candidates, settings, position);
  }
  Result& result = *row_of<Result>(draws.results, draw);
  if (threadIdx.x == 0) result.token = token;
  if (settings.logprobs >= 0) report(result, untouched, token, settings.logprobs);
}

// This needs its own launch, since a row's other draws read the drafts that it overwrites.
__global__ void append_kernel(Matrix history, Draws draws, int count) {
  follow_earlier_kernels();
  const int draw = thread_in_grid();
  if (draw >= count) return;
  const int token = row_of<Result>(draws.results, draw)->token;
  row_of<int>(history, draws.rows[draw])[draws.positions[draw] + 1] = max(token, 0);
}

// The thread of a row's first draw walks through the row's others.
__global__ void accept_kernel(int* kept, Draws draws, const int* drafts, int count) {
  follow_earlier_kernels();
  const int first = thread_in_grid();
  if (first >= count || (first > 0 && draws.rows[first - 1] == draws.rows[first])) return;
  int draw = first;
  const auto is_right = [&] { return drafts[draw] == row_of<Result>(draws.results, draw)->token; };
  while (draw + 1 < count && drafts[draw] >= 0 && is_right()) ++draw;
  kept[draws.rows[first]] = 1 + draw - first;
}

}  // namespace

void sample(const Context& context, Matrix logits, Matrix history, Matrix settings, Draws draws) {
  require(settings.width * sizeof(int) == sizeof(Settings) + kMaxBiases * sizeof(Bias) &&
              draws.results.width * sizeof(int) == sizeof(Result),
          "sample: the kernels were built for another layout of settings and results");
  require(logits.type == Type::kFloat32 && draws.scratch.type == Type::kFloat32 &&
              draws.scratch.rows >= logits.rows && draws.scratch.width >= logits.width &&
              draws.results.rows >= logits.rows && draws.masks.width * 32 >= logits.width,
          "sample: the shapes do not fit the logits");
  launch("sample", sample_kernel, context, dim3(logits.rows), kThreads, sizeof(SelectCells), logits,
         history, settings, draws);
  launch("append", append_kernel, context, blocks_for(logits.rows, kLanes), kLanes, 0, history,
         draws, logits.rows);
}

void accept(const Context& context, Pointer<int> kept, Draws draws, Pointer<const int> drafts,
            int count) {
  require(draws.results.rows >= count, "accept: there are more drafts than results");
  launch("accept", accept_kernel, context, blocks_for(count, kLanes), kLanes, 0, kept.raw, draws,
         drafts.raw, count);
}

}  // namespace appliance
