// Lays out attention's workspace, and lists the items for the kernel in csrc/triton/attention.py.
#include <algorithm>
#include <climits>

#include "attention_plan.cuh"

namespace appliance {
namespace {

constexpr int kThreads = 128;
// Two blocks of the paged kernel are resident on a multiprocessor, so this makes two waves.
constexpr int kPagedBlocksPerMultiprocessor = 4;
// The chunks' keys are cut into at most so many items for each tile, within these numbers of waves.
// Each program that finds no item costs a little, so a small batch must not have a large grid.
constexpr int kItemsPerTile = 5, kFewestWaves = 2, kMostWaves = 10;
constexpr int kMinSplitPages = 16;
// An item costs about as much as reading so many more pages. A split one also writes partial
// results, which the merge reads. These two are worked out from bandwidths, and not measured.
constexpr int kItemCostPages = 4, kSplitCostPages = 24;

// Shares out `items` among the tiles, by their pages. Rounding down keeps the slots within that.
struct Splitter {
  int items;
  int64_t all_pages;

  DEVICE int operator()(int pages) const {
    const auto share = static_cast<int>(int64_t{pages} * items / max(all_pages, int64_t{1}));
    return max(1, min(share, pages / kMinSplitPages));
  }
};

// Estimates the kernel's time with these splits, in the time that a page takes.
DEVICE float estimate_time(const Splitter& splits_of, const Plan& plan, const ChunkTiles& tiles,
                           int programs_at_once, const Attention& layer, const Batch& batch) {
  int items = 0;
  float total = 0, longest = 0;
  for (int sequence = lane_index(); sequence < batch.sequences; sequence += kLanes) {
    const SequenceSize size = size_of(sequence, plan, tiles.rows, layer, batch);
    if (size.tiles == 0) continue;
    const int splits = splits_of(size.pages);
    const int fixed_cost = splits > 1 ? kSplitCostPages : kItemCostPages;
    // Without a window, the mean tile does not see the later half of the chunk.
    const int count = batch.offsets[sequence + 1] - batch.offsets[sequence];
    const float mean_pages = size.pages - (layer.window > 0 ? 0 : count / (2 * kBlockTokens));
    items += size.tiles * splits;
    total += size.tiles * (mean_pages + splits * fixed_cost);
    longest = fmaxf(longest, ceil_div(size.pages, splits) + fixed_cost);
  }
  const int programs_each = layer.kv_heads * tiles.slices;
  const int waves = ceil_div(warp_total(items) * programs_each, programs_at_once);
  longest = warp_reduce(longest, Max{});
  // Equal items run in whole waves. Unequal ones leave a gap of at most one item at the end.
  const float even = warp_reduce(total, Sum{}) * programs_each / programs_at_once;
  return fminf(waves * longest, even + longest);
}

// A warp describes one item. Each warp first finds the splits that the whole batch uses, by
// trying those that fill one wave of programs, two waves, and so on.
__global__ void __launch_bounds__(kThreads)
    plan_chunks_kernel(Attention layer, Batch batch, ChunkTiles tiles, int programs_at_once,
                       Division division) {
  follow_earlier_kernels();
  const int index = warp_in_grid();
  if (index >= division.chunk_items) return;
  const Plan& plan = division.chunks;
  Splitter best{0, count_pages(plan, tiles.rows, layer, batch)};
  float best_time = estimate_time(best, plan, tiles, programs_at_once, layer, batch);
  for (int waves = 1, items = 0; items < plan.target; ++waves) {
    items = min(plan.target, max(1, waves * programs_at_once / (layer.kv_heads * tiles.slices)));
    const Splitter other{items, best.all_pages};
    const float time = estimate_time(other, plan, tiles, programs_at_once, layer, batch);
    if (time < best_time) best = other, best_time = time;
  }

  const Item item = find_item(index, plan, tiles.rows, layer, batch, best);
  WorkItem work = {};
  if (item.sequence >= 0) {
    work = work_of(item, tiles.rows, tiles.keys, layer, batch);
    if (item.split == 0) write_partitions(item, work.rows, tiles.rows, layer, division.partials);
  }
  if (lane_index() == 0) store(reinterpret_cast<WorkItem*>(division.items) + index, work);
}

}  // namespace

// The workspace holds the partial outputs, their log sums, the partitions, and the chunks' items.
Division divide(const Context& context, const Attention& layer, const Batch& batch, int tokens,
                const ChunkTiles& tiles) {
  const bool has_chunks = tiles.fewest_tokens > 0;
  const int paged_target =
      ceil_div(kPagedBlocksPerMultiprocessor * context.multiprocessors, layer.kv_heads);
  Division division{{1, has_chunks ? tiles.fewest_tokens - 1 : INT_MAX, paged_target, 0}};
  // The paged kernel rounds its splits up, which can double their number.
  int partial_rows = 2 * paged_target * layer.kv_heads * kPagedTileRows;
  int tile_count = 0, wanted_slots = 0, slot_rows = 1;
  if (has_chunks) {
    const int sequences = std::min(batch.sequences, tokens / tiles.fewest_tokens);
    const auto items_in = [&](int waves) {
      const int programs = waves * tiles.resident * context.multiprocessors;
      return ceil_div(programs, layer.kv_heads * tiles.slices);
    };
    tile_count = sequences > 0 ? most_tiles(layer, tokens, sequences, tiles.rows) : 0;
    wanted_slots =
        std::clamp(kItemsPerTile * tile_count, items_in(kFewestWaves), items_in(kMostWaves));
    slot_rows = layer.kv_heads * tiles.rows;
    partial_rows = ceil_div(partial_rows, slot_rows) * slot_rows;
  }
  const int64_t row_bytes = (layer.head_size + 1) * sizeof(float);
  const int64_t lists_bytes =
      tokens * sizeof(Partition) + (tile_count + wanted_slots) * sizeof(WorkItem);
  const int64_t spare_bytes =
      static_cast<int64_t>(context.workspace_bytes) - lists_bytes - partial_rows * row_bytes;
  require(spare_bytes >= 0, "attend: the workspace is too small");
  const int slots = std::min<int64_t>(wanted_slots, spare_bytes / (slot_rows * row_bytes));
  division.chunks = {tiles.fewest_tokens, INT_MAX, slots, partial_rows / slot_rows};
  division.chunk_items = tile_count > 0 ? tile_count + slots : 0;

  partial_rows += slots * slot_rows;
  auto* floats = reinterpret_cast<float*>(context.workspace.raw);
  auto* partitions = reinterpret_cast<Partition*>(context.workspace + partial_rows * row_bytes);
  division.partials = {floats, floats + int64_t{partial_rows} * layer.head_size, partitions};
  division.items = reinterpret_cast<char*>(partitions + tokens);
  return division;
}

ChunkPlan plan_chunks(const Context& context, Attention layer, Cache cache, Batch batch, int tokens,
                      ChunkTiles tiles) {
  require_attention(layer, cache);
  require(
      tiles.fewest_tokens > 0 && tiles.rows % kPagedTileRows == 0 && tiles.keys % kBlockTokens == 0,
      "plan_chunks: the tiles do not fit the pages");
  const Division division = divide(context, layer, batch, tokens, tiles);
  launch("plan_chunks", plan_chunks_kernel, context,
         blocks_for(division.chunk_items, kThreads / kLanes), kThreads, 0, layer, batch, tiles,
         tiles.resident * context.multiprocessors, division);
  const auto address = [](void* pointer) { return reinterpret_cast<uintptr_t>(pointer); };
  return {division.chunk_items, address(division.items), address(division.partials.outputs),
          address(division.partials.log_sums)};
}

}  // namespace appliance
