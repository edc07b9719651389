// Sorts the tokens by expert, so that each expert's weights are read once for all of its tokens.
//
// A slot is one token at one of its experts, and slots are sorted by expert. A row of a matmul does
// not depend on the rows beside it, and a token adds up its slots in the order of its own scores,
// so its result does not depend on the batch.
#include "experts.h"

#include <cmath>

#include "rowwise.h"

namespace cpu {
namespace {

struct Choice {
  int32_t expert;  // -1 for a padding token
  float weight;
  int32_t slot;
};

// Lays the slots out in the scratch memory.
struct Slots {
  static int64_t size_bytes(const Experts& layer, int tokens) {
    const int64_t each =
        (layer.width() + layer.hidden()) * sizeof(float) + sizeof(Choice) + sizeof(int32_t);
    return each * tokens * layer.chosen + (layer.count() + 1) * sizeof(int32_t);
  }

  Slots(const Experts& layer, int tokens, uint8_t* scratch) {
    const int count = tokens * layer.chosen;
    inner = {reinterpret_cast<float*>(scratch), count, layer.width(), layer.width()};
    results = {inner[count], count, layer.hidden(), layer.hidden()};
    choices = {reinterpret_cast<Choice*>(results[count]), tokens, layer.chosen, layer.chosen};
    token_of = reinterpret_cast<int32_t*>(choices[tokens]);
    starts = token_of + count;
  }

  Rows inner, results;    // by slot
  Table<Choice> choices;  // by token, best first
  int32_t* token_of;      // by slot
  int32_t* starts;        // expert e has the slots from starts[e] to starts[e + 1] - 1
};

// Ranks the experts by their `keys`, and leaves those of the chosen in `best`.
void choose_experts(Choice* choices, float* best, const float* keys, int count, int chosen) {
  for (int expert = 0; expert < count; ++expert) {
    const float key = keys[expert];
    if (expert >= chosen && key <= best[chosen - 1]) continue;
    int rank = std::min(expert, chosen - 1);
    for (; rank > 0 && key > best[rank - 1]; --rank) {
      best[rank] = best[rank - 1];
      choices[rank] = choices[rank - 1];
    }
    best[rank] = key;
    choices[rank] = {expert};
  }
}

void route(Choice* choices, const float* scores, const Experts& layer) {
  const int count = layer.count(), chosen = layer.chosen;
  float keys[kMaxExperts], best[kMaxChosen] = {}, shares[kMaxExperts];
  for (int i = 0; i < count; i += kLanes) {
    Vec key = vmax(load_first(scores + i, count - i, 0), splat(-kInfinity));
    if (layer.choice_bias) {
      const Vec share = key > -kInfinity ? sigmoid(key) : Vec{};
      store(shares + i, share);
      key = key > -kInfinity ? share + load_first(layer.choice_bias.data + i, count - i, 0) : key;
    }
    store(keys + i, key);
  }
  choose_experts(choices, best, keys, count, chosen);

  float total = 1;
  if (!layer.choice_bias) {
    const float* competing = layer.normalize ? best : keys;
    const int competitors = layer.normalize ? chosen : count;
    Vec sums{};
    for (int i = 0; i < competitors; i += kLanes) {
      sums += vexp(load_first(competing + i, competitors - i, -kInfinity) - best[0]);
    }
    total = lane_sum(sums);
  } else if (layer.normalize) {
    total = 1e-20f;
    for (int rank = 0; rank < chosen; ++rank) total += shares[choices[rank].expert];
  }
  for (int rank = 0; rank < chosen; ++rank) {
    const int expert = choices[rank].expert;
    const float share = layer.choice_bias ? shares[expert] : vexp(splat(best[rank] - best[0]))[0];
    choices[rank].weight = share / total * (layer.scales ? layer.scales.data[expert] : 1);
  }
}

// Sorts the slots by expert, with a counting sort.
void assign_slots(const Slots& slots, int experts) {
  Choice *const first = slots.choices.data, *const end = slots.choices[slots.choices.count];
  std::fill_n(slots.starts, experts + 1, 0);
  for (Choice* choice = first; choice < end; ++choice) {
    if (choice->expert >= 0) choice->slot = slots.starts[choice->expert + 1]++;
  }
  for (int expert = 0; expert < experts; ++expert) slots.starts[expert + 1] += slots.starts[expert];
  for (Choice* choice = first; choice < end; ++choice) {
    if (choice->expert < 0) continue;
    choice->slot += slots.starts[choice->expert];
    slots.token_of[choice->slot] = (choice - first) / slots.choices.width;
  }
}

// Computes `out[slot] = matrix of the slot's expert * x[picks ? picks[slot] : slot]`. A job is a
// block of one expert's slots, and a task is some strips of a job.
class GroupedLinear final : public Op {
 public:
  GroupedLinear(Rows out, Rows x, const int32_t* picks, const int32_t* starts, const Stack& stack,
                Activation activation)
      : out_(out), x_(x), picks_(picks), starts_(starts), stack_(stack), activation_(activation) {}

  int plan(int threads, Buffer&) override {
    constexpr int kTasksPerThread = 4;
    const int block_rows = rows_per_block(stack_.matrices[0]);
    jobs_.clear();
    for (int expert = 0; expert < std::ssize(stack_.matrices); ++expert) {
      const int count = starts_[expert + 1] - starts_[expert], blocks = ceil_div(count, block_rows);
      for (int block = 0; block < blocks; ++block) {
        const Share rows(count, blocks, block);
        jobs_.push_back({expert, starts_[expert] + rows.begin, rows.size()});
      }
    }
    if (jobs_.empty()) return 0;
    // The largest go first, so that the threads finish together.
    std::ranges::sort(jobs_, std::greater{}, &Job::count);
    const int wanted = ceil_div(kTasksPerThread * threads, jobs_.size());
    parts_ = std::min({wanted, threads, stack_.matrices[0].strips()});
    return jobs_.size() * parts_;
  }

  void run(int task, Worker& worker) override {
    const auto [expert, first, count] = jobs_[task / parts_];
    const Matrix& matrix = stack_.matrices[expert];
    if (worker.holds != first) {
      const Rows x = picks_ ? x_ : Rows{x_[first], count, x_.width, x_.stride};
      convert_rows(matrix, x, picks_ ? picks_ + first : nullptr, count, worker);
      worker.holds = first;
    }
    const Share strips(matrix.strips(), parts_, task % parts_);
    multiply_strips(matrix, activation_, worker, {out_[first], count, out_.width, out_.stride},
                    strips.begin, strips.end);
  }

 private:
  struct Job {
    int expert, first, count;
  };

  const Rows out_, x_;
  const int32_t *const picks_, *const starts_;
  const Stack& stack_;
  const Activation activation_;
  std::vector<Job> jobs_;
  int parts_ = 0;
};

void combine(float* out, const Choice* choices, int chosen, Rows results, const float* shared,
             Vec shared_weight) {
  if (choices[0].expert < 0) return static_cast<void>(std::fill_n(out, results.width, 0.0f));
  for (int i = 0; i < results.width; i += kLanes) {
    Vec sum = shared ? shared_weight * load(shared + i) : Vec{};
    for (int rank = 0; rank < chosen; ++rank) {
      sum = fma(splat(choices[rank].weight), load(results[choices[rank].slot] + i), sum);
    }
    store(out + i, sum);
  }
}

}  // namespace

int64_t Experts::scratch_bytes(int tokens) const { return Slots::size_bytes(*this, tokens); }

void add_mix_experts(Program& program, Rows out, Rows x, Rows scores, const Experts& layer,
                     Rows shared, const Batch& batch, Table<uint8_t> scratch) {
  const Slots slots(layer, x.count, scratch.data);
  add_rowwise(program, x.count, layer.count(), [=](int token) {
    if (batch.token_rows[token] < 0) {
      std::fill_n(slots.choices[token], layer.chosen, Choice{-1});
    } else {
      route(slots.choices[token], scores[token], layer);
    }
  });
  add_rowwise(program, 1, 1, [=](int) { assign_slots(slots, layer.count()); });
  program.push_back(std::make_unique<GroupedLinear>(slots.inner, x, slots.token_of, slots.starts,
                                                    *layer.gate_up, layer.activation));
  program.push_back(std::make_unique<GroupedLinear>(slots.results, slots.inner, nullptr,
                                                    slots.starts, *layer.down, Activation::kNone));
  add_rowwise(program, x.count, out.width, [=](int token) {
    combine(out[token], slots.choices[token], layer.chosen, slots.results,
            shared ? shared[token] : nullptr,
            scores.width > layer.count() ? sigmoid(splat(scores[token][layer.count()])) : splat(1));
  });
}

}  // namespace cpu
