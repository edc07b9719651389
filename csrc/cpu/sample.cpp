// Draws one token from each row of logits, without sorting the vocabulary.
#include "sample.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "rowwise.h"

namespace cpu {
namespace {

template <class T>
INLINE T mix(T x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

struct Entry {
  float score;
  int token;
  // Whether this one ranks before the other.
  bool operator<(const Entry& other) const {
    return score > other.score || (score == other.score && token < other.token);
  }
};

// Holds a score for each token, padded with -inf to whole vectors. NaN becomes -inf.
class Scores {
 public:
  Scores(float* memory, const float* logits, int vocabulary)
      : data_(memory), size_(ceil_div(vocabulary, kLanes) * kLanes) {
    for (int i = 0; i < size_; i += kLanes) {
      const Vec logit = load_first(logits + i, vocabulary - i, -kInfinity);
      store(data_ + i, vmax(logit, splat(-kInfinity)));
    }
  }

  float& operator[](int token) { return data_[token]; }

  void allow_only(const int32_t* mask) {
    for (int i = 0; i < size_; i += kLanes) {
      const Ints allowed = splat_int(mask[i / 32] >> i % 32) & 1 << lane_indices();
      store(data_ + i, allowed != 0 ? at(i) : splat(-kInfinity));
    }
  }

  // Returns the `count` best tokens in order, or fewer if the others are -inf.
  std::vector<Entry> best(size_t count) const {
    std::vector<Entry> heap;  // the worst is on top
    float bar = -kInfinity;
    for (int i = 0; i < size_; i += kLanes) {
      if (!any(at(i) > bar)) continue;
      for (int token = i; token < i + kLanes; ++token) {
        if (data_[token] <= bar) continue;
        heap.push_back({data_[token], token});
        std::push_heap(heap.begin(), heap.end());
        if (heap.size() > count) {
          std::pop_heap(heap.begin(), heap.end());
          heap.pop_back();
        }
        if (heap.size() == count) bar = heap.front().score;
      }
    }
    std::sort_heap(heap.begin(), heap.end());
    return heap;
  }

  void rescale(float highest, float temperature) {
    for (int i = 0; i < size_; i += kLanes) store(data_ + i, (at(i) - highest) / temperature);
  }

  // Returns the sum of e^(score - shift) over the scores from `floor` up.
  double mass(float floor, float shift = 0) const {
    constexpr int kRun = 64 * kLanes;  // floats would lose the small terms of a longer one
    double total = 0;
    for (int first = 0; first < size_; first += kRun) {
      Vec sum{};
      for (int i = first; i < std::min(first + kRun, size_); i += kLanes) {
        sum += at(i) >= floor ? vexp(at(i) - shift) : Vec{};
      }
      total += lane_sum(sum);
    }
    return total;
  }

  // Returns the token with the highest score plus Gumbel noise, among those that score at least
  // `floor`. `leader` has to be one of them.
  int noisy_best(float floor, int leader, uint32_t key_a, uint32_t key_b) const {
    const auto noisy = [&](int token) {
      const uint32_t hash = mix(mix(token ^ key_a) + key_b);
      const double uniform = std::min((hash + 0.5) * 0x1p-32, 1 - 0x1p-24);
      return data_[token] - std::log(-std::log1p(-uniform));
    };
    double lead = noisy(leader);
    for (int i = 0; i < size_; i += kLanes) {
      // As -log1p(-u) >= u, only a token with u < e^(score - lead) can take the lead. So few need
      // the logarithms. The margin covers rounding.
      const Words hash = mix(mix(Words(lane_indices() + i) ^ key_a) + key_b);
      const Vec uniform = to_float(Ints(hash >> 1)) * 0x1p-31f;
      const Ints hopeful = (at(i) >= floor) & (uniform < vexp(at(i) - float(lead - 1e-3)));
      if (!any(hopeful)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!hopeful[lane]) continue;
        const double value = noisy(i + lane);
        if (value > lead) lead = value, leader = i + lane;
      }
    }
    return leader;
  }

 private:
  INLINE Vec at(int first) const { return load(data_ + first); }

  float* const data_;
  const int size_;
};

// `seen` has a word for each token of the vocabulary, with any contents.
void penalize(Scores& scores, const Settings& s, const int32_t* history, int length,
              int32_t* seen) {
  const int first = s.repetition == 1 ? s.prompt_length : 0;
  // Bit 0 says that a token is still to be penalized. The other bits count it in the output.
  for (int i = first; i < length; ++i) seen[history[i]] = 1;
  for (int i = s.prompt_length; i < length; ++i) seen[history[i]] += 2;
  for (int i = first; i < length; ++i) {
    const int token = history[i], count = seen[token] / 2;
    if (!std::exchange(seen[token], 0)) continue;
    float& score = scores[token];
    score = score > 0 ? score / s.repetition : score * s.repetition;
    if (count) score -= s.presence + count * s.frequency;
  }
}

int choose(Scores& scores, const Settings& s, int vocabulary, uint32_t position) {
  const bool cuts = s.temperature > 0 && s.top_k > 0 && s.top_k < vocabulary;
  const std::vector<Entry> best = scores.best(cuts ? s.top_k : 1);
  if (best.empty() || std::isinf(best[0].score)) return -1;
  if (s.temperature == 0) return best[0].token;

  scores.rescale(best[0].score, s.temperature);
  float floor = std::numeric_limits<float>::lowest();
  if (cuts) floor = std::max(floor, scores[best.back().token]);
  const double allowed_mass = s.top_p < 1 ? s.top_p * scores.mass(floor) : 0;
  if (s.min_p > 0) floor = std::max(floor, std::log(s.min_p));
  // A winner from outside the top-p set shows that the set lies wholly above it. The first winner
  // from inside is the set's own winner, as the noise stays the same.
  for (;;) {
    const int token = scores.noisy_best(floor, best[0].token, mix(s.key_low + position),
                                        mix(s.key_high ^ position));
    if (s.top_p >= 1 || scores[token] == 0) return token;
    floor = std::nextafter(scores[token], kInfinity);
    if (scores.mass(floor) < allowed_mass) return token;
  }
}

void report(Result& result, Scores logits, int alternatives) {
  const std::vector<Entry> best = logits.best(std::max(alternatives, 1));
  const float highest = best.empty() ? 0 : best[0].score;
  const float log_mass = std::log(logits.mass(-kInfinity, highest));
  result.logprob = logits[result.token] - highest - log_mass;
  for (size_t i = 0, barred = 0; i < size_t(alternatives); ++i) {
    while (i >= best.size() && logits[barred] > -kInfinity) ++barred;
    const int token = i < best.size() ? best[i].token : barred++;
    result.top_tokens[i] = token;
    result.top_logprobs[i] = logits[token] - highest - log_mass;
  }
}

class Sample final : public Op {
 public:
  Sample(Rows logits, Table<int32_t> history, const Settings* settings, const Draws& draws)
      : logits_(logits), history_(history), settings_(settings), draws_(draws) {}

  int plan(int, Buffer&) override { return logits_.count; }

  void run(int draw, Worker& worker) override {
    const int row = draws_.rows[draw], position = draws_.positions[draw];
    const int vocabulary = logits_.width, padded = vocabulary + kLanes;
    const Settings& s = settings_[row];
    Result& result = draws_.results[draw];
    float* memory = worker.scratch.reserve<float>(2 * padded);
    if (position + 1 < s.prompt_length) {
      result.token = history_[row][position + 1];
    } else {
      Scores scores(memory, logits_[draw], vocabulary);
      for (int i = 0; i < s.bias_count; ++i) scores[s.biases[i].token] += s.biases[i].value;
      if (s.repetition != 1 || s.presence != 0 || s.frequency != 0) {
        penalize(scores, s, history_[row], position + 1,
                 reinterpret_cast<int32_t*>(memory + padded));
      }
      if (draws_.mask_rows[draw] >= 0) scores.allow_only(draws_.masks[draws_.mask_rows[draw]]);
      result.token = choose(scores, s, vocabulary, position);
    }
    if (s.logprobs >= 0 && result.token >= 0) {
      report(result, {memory, logits_[draw], vocabulary}, std::min(s.logprobs, vocabulary));
    }
  }

 private:
  const Rows logits_;
  const Table<int32_t> history_;
  const Settings* const settings_;
  const Draws draws_;
};

}  // namespace

void add_sample(Program& program, Rows logits, Table<int32_t> history, const Settings* settings,
                const Draws& draws) {
  program.push_back(std::make_unique<Sample>(logits, history, settings, draws));
  add_rowwise(program, logits.count, 1, [=](int draw) {
    history[draws.rows[draw]][draws.positions[draw] + 1] = std::max(draws.results[draw].token, 0);
  });
}

void add_accept(Program& program, int32_t* kept, const int32_t* rows, Table<Result> results,
                const int32_t* drafts) {
  add_rowwise(program, results.count, 1, [=](int first) {
    if (first > 0 && rows[first - 1] == rows[first]) return;
    int draw = first;
    while (draw + 1 < results.count && drafts[draw] >= 0 &&
           results.data[draw].token == drafts[draw])
      ++draw;
    kept[rows[first]] = 1 + draw - first;
  });
}

}  // namespace cpu
