// Runs a mixture of experts in five launches: choosing, sorting into tiles, two matrix products and
// the weighted sum. Their grids do not depend on the routing, so a graph can replay them. If there
// are so few tokens that they hardly share an expert, the streamed product skips the sort.
//
// A visit is one token's use of one expert, numbered token * chosen + rank.
#include <algorithm>

#include "matmul.cuh"
#include "reduce.cuh"

namespace appliance {
namespace {

constexpr int kMaxExperts = 512;
constexpr int kThreads = 128;

struct Routing {
  int* experts;    // [visit]; -1 for padding
  float* weights;  // [visit]
  int* order;      // This lists the visits, expert by expert.
  Tile* tiles;
};

// A warp takes a token, and lane i holds the scores of experts i, i + 32, ... Unless the visits are
// to be `sorted`, each becomes a tile.
__global__ void __launch_bounds__(kThreads)
    choose_experts_kernel(Routing routing, Matrix scores, Experts layer, Batch batch, bool sorted) {
  follow_earlier_kernels();
  constexpr int kHeld = kMaxExperts / kLanes;
  const int token = warp_in_grid();
  if (token >= scores.rows) return;
  const float* own_scores = row_of<float>(scores, token);
  const auto sigmoid_of = [&](int expert) {  // It divides exactly, as near ties are common.
    const float score = own_scores[expert];
    return score > -INFINITY ? 1 / (1 + expf(-score)) : 0;
  };
  const auto ranking_of = [&](int expert) {
    const float score = own_scores[expert];
    if (!layer.choice_bias || !(score > -INFINITY)) return score;
    return sigmoid_of(expert) + layer.choice_bias[expert];
  };
  uint64_t ranks[kHeld];
  uint64_t best = 0;
#pragma unroll
  for (int i = 0; i < kHeld; ++i) {
    const int expert = i * kLanes + lane_index();
    ranks[i] = expert < layer.count ? rank_of(ranking_of(expert), expert) : 0;
    best = Max{}(best, ranks[i]);
  }
  best = warp_reduce(best, Max{});
  const float highest = score_of(best);

  uint64_t own = 0;  // Lane r keeps the r-th choice.
  for (int r = 0; r < layer.chosen; ++r) {
    if (lane_index() == r) own = best;
    uint64_t next = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) next = ranks[i] < best ? Max{}(next, ranks[i]) : next;
    best = warp_reduce(next, Max{});
  }
  const auto mass_of = [&](uint64_t rank) { return rank ? expf(score_of(rank) - highest) : 0; };
  const float mass = layer.choice_bias && own ? sigmoid_of(index_of(own)) : mass_of(own);
  float total = 1;
  if (layer.normalize) {
    total = warp_reduce(mass, Sum{}) + 1e-20f;
  } else if (!layer.choice_bias) {
    total = 0;
#pragma unroll
    for (int i = 0; i < kHeld; ++i) total += mass_of(ranks[i]);
    total = warp_reduce(total, Sum{});
  }

  if (lane_index() >= layer.chosen) return;
  const int visit = token * layer.chosen + lane_index(), expert = index_of(own);
  const bool real = batch.token_rows[token] >= 0;
  routing.experts[visit] = real ? expert : -1;
  if (!sorted) routing.tiles[visit] = {expert, visit, real ? 1 : 0}, routing.order[visit] = visit;
  routing.weights[visit] = mass / total * (layer.scales ? layer.scales[expert] : 1);
}

struct SortCells {
  int counts[kMaxExperts];
  int cursors[kMaxExperts];
  int visits[kMaxExperts / kLanes];  // This and the next are totals for each warp.
  int tiles[kMaxExperts / kLanes];
};

// Calls `use(visit, expert)` for this thread's share of the visits that are not padding. A prompt
// has tens of thousands, so a thread loads several before it waits for the first.
template <class Use>
DEVICE void each_visit(const Routing& routing, int visits, Use use) {
  constexpr int kAtOnce = 8;
  for (int first = threadIdx.x; first < visits; first += kAtOnce * kMaxExperts) {
    int experts[kAtOnce];
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      const int visit = first + i * kMaxExperts;
      experts[i] = visit < visits ? routing.experts[visit] : -1;
    }
#pragma unroll
    for (int i = 0; i < kAtOnce; ++i) {
      if (experts[i] >= 0) use(first + i * kMaxExperts, experts[i]);
    }
  }
}

// This is a counting sort in one block, with a thread for each expert. The order within an expert
// varies from run to run, and no result depends on it.
__global__ void __launch_bounds__(kMaxExperts)
    sort_experts_kernel(Routing routing, int visits, int tile_tokens, int most_tiles) {
  follow_earlier_kernels();
  auto& shared = shared_memory<SortCells>();
  const int expert = threadIdx.x;
  store_shared(shared.counts[expert], 0);
  __syncthreads();
  each_visit(routing, visits, [&](int, int to) { atomicAdd(&shared.counts[to], 1); });
  __syncthreads();

  const int count = load_shared(shared.counts[expert]), tiles = ceil_div(count, tile_tokens);
  int first = warp_running_sum(count), first_tile = warp_running_sum(tiles);
  if (lane_index() == kLanes - 1) {
    store_shared(shared.visits[warp_index()], first);
    store_shared(shared.tiles[warp_index()], first_tile);
  }
  __syncthreads();
  first -= count, first_tile -= tiles;
  int all_tiles = 0;
  for (int warp = 0; warp < kMaxExperts / kLanes; ++warp) {
    if (warp < warp_index()) {
      first += load_shared(shared.visits[warp]);
      first_tile += load_shared(shared.tiles[warp]);
    }
    all_tiles += load_shared(shared.tiles[warp]);
  }
  store_shared(shared.cursors[expert], first);
  for (int i = 0; i < tiles; ++i) {
    const int done = i * tile_tokens;
    routing.tiles[first_tile + i] = {expert, first + done, min(tile_tokens, count - done)};
  }
  for (int i = all_tiles + threadIdx.x; i < most_tiles; i += kMaxExperts) routing.tiles[i] = {};
  __syncthreads();

  each_visit(routing, visits,
             [&](int visit, int to) { routing.order[atomicAdd(&shared.cursors[to], 1)] = visit; });
}

// The grid is [token][part of its width].
__global__ void mix_experts_kernel(Matrix out, Matrix results, Routing routing, Matrix scores,
                                   Experts layer, Matrix shared, Batch batch) {
  follow_earlier_kernels();
  const int token = blockIdx.x, column = (blockIdx.y * kThreads + threadIdx.x) * kVector;
  if (column >= out.width) return;
  Floats8 total = {};
  const auto add = [&](float weight, const Floats8& values) {
#pragma unroll
    for (int i = 0; i < kVector; ++i) total[i] += weight * values[i];
  };
  if (batch.token_rows[token] >= 0) {
#pragma unroll 4
    for (int visit = token * layer.chosen; visit < (token + 1) * layer.chosen; ++visit) {
      const auto result = load<Words>(row_of<uint16_t>(results, visit) + column);
      add(routing.weights[visit], unpack(results.type, result));
    }
    if (shared.data) {
      const bool has_gate = scores.width > layer.count;
      add(has_gate ? sigmoid(row_of<float>(scores, token)[layer.count]) : 1,
          load_vector(shared, token, column));
    }
  }
  store_vector(out, token, column, total);
}

// Every tile has a visit, and only an expert's last tile is not full.
int most_tiles(const Experts& layer, int visits, int tile_tokens) {
  return std::min(visits, layer.count + visits / tile_tokens);
}

// These are byte offsets into the scratch, which begins with the results. The results' area can
// also hold the inner values, and theirs a copy of x, since Triton's products may need such copies.
struct Scratch {
  size_t inner, tiles, experts, weights, order, size;

  Scratch(const Experts& layer, size_t tokens) {
    const size_t visits = tokens * layer.chosen;
    const size_t hidden = layer.down.outputs, width = layer.down.inputs;
    inner = visits * std::max(hidden, width) * sizeof(uint16_t);
    tiles = inner + std::max(visits * width, tokens * hidden) * sizeof(uint16_t);
    experts = tiles + most_tiles(layer, visits, kThinTile) * sizeof(Tile);
    weights = experts + visits * sizeof(int);
    order = weights + visits * sizeof(float);
    size = order + visits * sizeof(int);
  }

  Routing routing(char* scratch, size_t scratch_bytes) const {
    require(is_aligned(scratch) && size <= scratch_bytes,
            "mix_experts: the scratch is too small or not aligned");
    return {reinterpret_cast<int*>(scratch + experts), reinterpret_cast<float*>(scratch + weights),
            reinterpret_cast<int*>(scratch + order), reinterpret_cast<Tile*>(scratch + tiles)};
  }
};

Matrix per_visit(char* data, Type type, int visits, int width) {
  return {{data}, type, visits, width, int64_t{width} * 2};
}

// Returns the number of tiles, of which some may be empty.
int route(const Context& context, const Routing& routing, Matrix scores, const Experts& layer,
          Batch batch, int tile_tokens, bool sorted) {
  require(layer.count <= kMaxExperts && layer.chosen <= std::min(layer.count, kLanes),
          "mix_experts: over 512 experts, or too many chosen");
  require(scores.type == Type::kFloat32 && scores.width >= layer.count,
          "mix_experts: the scores do not fit the layer");
  const int visits = scores.rows * layer.chosen, tiles = most_tiles(layer, visits, tile_tokens);
  launch("choose_experts", choose_experts_kernel, context,
         blocks_for(scores.rows, kThreads / kLanes), kThreads, 0, routing, scores, layer, batch,
         sorted);
  if (sorted) {
    launch("sort_experts", sort_experts_kernel, context, dim3(1), kMaxExperts, sizeof(SortCells),
           routing, visits, tile_tokens, tiles);
  }
  return tiles;
}

}  // namespace

size_t experts_scratch_bytes(Experts layer, int tokens) { return Scratch(layer, tokens).size; }

RoutedExperts route_experts(const Context& context, Matrix scores, Experts layer, Batch batch,
                            Pointer<char> scratch, size_t scratch_bytes, int tile_tokens) {
  require(tile_tokens >= kThinTile, "route_experts: the scratch has no room for such small tiles");
  const Scratch at(layer, scores.rows);
  const Routing routing = at.routing(scratch, scratch_bytes);
  return {at.inner, at.tiles, at.order,
          route(context, routing, scores, layer, batch, tile_tokens, true)};
}

void sum_experts(const Context& context, Matrix out, Matrix scores, Experts layer, Matrix shared,
                 Batch batch, Pointer<char> scratch, size_t scratch_bytes) {
  require_vectors(out, shared);
  require(out.rows == scores.rows && out.width == layer.down.outputs &&
              (!shared.data || same_shape(out, shared)),
          "mix_experts: the shapes do not fit the layer");
  const Routing routing = Scratch(layer, out.rows).routing(scratch, scratch_bytes);
  const Matrix results = per_visit(scratch, out.type, out.rows * layer.chosen, out.width);
  launch("mix_experts", mix_experts_kernel, context,
         dim3(out.rows, ceil_div(out.width, kThreads * kVector)), kThreads, 0, out, results,
         routing, scores, layer, shared, batch);
}

void mix_experts(const Context& context, Matrix out, Matrix x, Matrix scores, Experts layer,
                 Matrix shared, Batch batch, Pointer<char> scratch, size_t scratch_bytes,
                 Product product) {
  require(same_shape(out, x) && out.type == x.type && scores.rows == x.rows,
          "mix_experts: the shapes do not fit the layer");
  const Scratch at(layer, x.rows);
  const Routing routing = at.routing(scratch, scratch_bytes);
  if (x.rows == 0) return;

  const int visits = x.rows * layer.chosen;
  const Matrix inner = per_visit(scratch + at.inner, x.type, visits, layer.down.inputs);
  const Matrix results = per_visit(scratch, x.type, visits, layer.down.outputs);
  // Routing is uneven, so an expert's usual share should fill only half of a tile.
  const int tile_tokens = tile_for(ceil_div(2 * visits, layer.count), product);
  const bool sorted = product != Product::kStreamed || (x.rows > 1 && 4 * visits > layer.count);
  const int tiles = route(context, routing, scores, layer, batch, tile_tokens, sorted);
  multiply(context, inner, x, layer.gate_up, Nonlinearity(layer.activation),
           Tiling{product, tile_tokens, tiles, routing.tiles, routing.order, layer.chosen});
  multiply(context, results, inner, layer.down, Nonlinearity(Activation::kNone),
           Tiling{product, tile_tokens, tiles, routing.tiles, routing.order, 1});
  sum_experts(context, out, scores, layer, shared, batch, scratch, scratch_bytes);
}

}  // namespace appliance
