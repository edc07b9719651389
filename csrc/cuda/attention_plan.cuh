// Divides paged attention among blocks. This happens on the device, from the batch's lengths.
//
// A tile is some (token, query head) rows of one sequence that share a KV head. An item is a tile
// and one split of its keys, and takes a block for each KV head. Splits are cut so that the items
// have about equal sizes, however uneven the contexts are. So the grid and the workspace depend on
// no context length, and one captured graph serves them all.
#pragma once

#include "cache.cuh"
#include "reduce.cuh"

namespace appliance {

// One kernel's part of the batch: the sequences that have `fewest_tokens` to `most_tokens` in it.
struct Plan {
  int fewest_tokens;
  int most_tokens;
  int target;      // The most items that the batch's keys are cut into.
  int first_slot;  // The slots before this one belong to the other kernel.
};

// Tells the merge where a token's partial results lie.
struct alignas(16) Partition {
  int splits;
  int first_slot;  // The first slot of the token's sequence.
  int first_row;   // The token's first row among those of its sequence.
  int tile_rows;
};

// A partial row is numbered [slot][kv head][row of the tile], so each kernel has its own slot size.
struct Partials {
  float* outputs;   // [partial row][head size], each normalized by itself
  float* log_sums;  // [partial row], in base 2
  Partition* partitions;
};

// How `attend` and `plan_chunks` divide the batch and the workspace between the two kernels.
struct Division {
  Plan paged;
  Plan chunks;
  Partials partials;
  int chunk_items;  // An upper bound, for which the workspace has room at `items`.
  char* items;
};

constexpr int kPagedTileRows = 16;

Division divide(const Context& context, const Attention& layer, const Batch& batch, int tokens,
                const ChunkTiles& tiles);

inline int most_tiles(const Attention& layer, int tokens, int sequences, int tile_rows) {
  return (tokens * (layer.heads / layer.kv_heads) + (tile_rows - 1) * sequences) / tile_rows;
}

struct SequenceSize {
  int tiles;
  int pages;  // The most that one of its tiles reads.
};

DEVICE SequenceSize size_of(int sequence, const Plan& plan, int tile_rows, const Attention& layer,
                            const Batch& batch) {
  if (sequence >= batch.sequences) return {0, 0};
  const int count = batch.offsets[sequence + 1] - batch.offsets[sequence];
  if (count < plan.fewest_tokens || count > plan.most_tokens) return {0, 0};
  const int length = batch.lengths[sequence], group = layer.heads / layer.kv_heads;
  const int first_key = first_seen(layer, length - min(count, ceil_div(tile_rows, group)));
  return {ceil_div(count * group, tile_rows),
          ceil_div(length, kBlockTokens) - first_key / kBlockTokens};
}

// Returns the pages that all tiles read together. Like `find_item`, it takes a whole warp.
DEVICE int64_t count_pages(const Plan& plan, int tile_rows, const Attention& layer,
                           const Batch& batch) {
  int64_t pages = 0;
  for (int sequence = lane_index(); sequence < batch.sequences; sequence += kLanes) {
    const SequenceSize size = size_of(sequence, plan, tile_rows, layer, batch);
    pages += int64_t{size.tiles} * size.pages;
  }
  return warp_reduce(pages, Sum{});
}

struct Item {
  int sequence;  // It is -1 for an index beyond the last item, as the grid is an upper bound.
  int tile;
  int split;
  int splits;
  // Only split tiles have partial results. Tile i of the sequence has `splits` slots for them, from
  // first_slot + i * splits on.
  int first_slot;
};

// `splits_of` says into how many splits a tile of so many pages is cut.
template <class SplitsOf>
DEVICE Item find_item(int index, const Plan& plan, int tile_rows, const Attention& layer,
                      const Batch& batch, SplitsOf splits_of) {
  int first_slot = plan.first_slot;
  for (int first = 0; first < batch.sequences; first += kLanes) {
    const SequenceSize size = size_of(first + lane_index(), plan, tile_rows, layer, batch);
    const int splits = splits_of(size.pages);
    const int items = size.tiles * splits;
    const int slots = splits > 1 ? items : 0;
    const int all_items = warp_total(items);
    if (index < all_items) {
      const bool earlier = warp_running_sum(items) <= index;
      const int owner = warp_total(earlier);
      index -= warp_total(earlier ? items : 0);
      first_slot += warp_total(earlier ? slots : 0);
      const int own_splits = shuffle(splits, owner);
      // Later tiles see more keys, and the longest items should start first.
      const int tile = shuffle(size.tiles, owner) - 1 - index / own_splits;
      return {first + owner, tile, index % own_splits, own_splits, first_slot};
    }
    index -= all_items;
    first_slot += warp_total(slots);
  }
  return {-1, 0, 0, 0, 0};
}

// A tile's rows among those of its sequence, and where that sequence's tokens begin.
struct alignas(16) TileRows {
  int first;
  int all;
  int first_token;
  int first_position;

  // Spare rows repeat the last.
  DEVICE int at(int tile_row) const { return min(first + tile_row, all - 1); }
};

// The positions that any row of a tile sees, and those that all of its rows see.
struct alignas(16) TileKeys {
  int begin;
  int end;
  int common_begin;
  int common_end;
};

struct alignas(16) Split {
  int begin;  // This is the start of a page.
  int end;    // It lies past `begin` even if the split has no key that the tile sees.
  int table_row;
  int slot;  // It is -1 if the tile has no other split, and so writes its final result.
};

// All that a block needs to know of its item. csrc/triton/attention.py reads it word by word.
struct WorkItem {
  TileRows rows;
  TileKeys keys;
  Split split;
};

// The positions that a row sees.
struct alignas(8) Range {
  int begin;
  int end;

  DEVICE bool holds(int position) const { return begin <= position && position < end; }
};

DEVICE Range range_of(const TileRows& rows, int tile_row, const Attention& layer,
                      const Batch& batch) {
  const int token = rows.at(tile_row) / (layer.heads / layer.kv_heads);
  const int position = rows.first_position + token;
  return {first_seen(layer, position),
          batch.visible_ends ? batch.visible_ends[rows.first_token + token] : position + 1};
}

// A split has a multiple of `step` keys, unless it is the tile's last.
DEVICE WorkItem work_of(const Item& item, int tile_rows, int step, const Attention& layer,
                        const Batch& batch) {
  const int first_token = batch.offsets[item.sequence];
  const int count = batch.offsets[item.sequence + 1] - first_token;
  const TileRows rows{item.tile * tile_rows, count * (layer.heads / layer.kv_heads), first_token,
                      batch.lengths[item.sequence] - count};
  const Range first = range_of(rows, 0, layer, batch);
  const Range last = range_of(rows, tile_rows - 1, layer, batch);
  const int origin = first.begin / kBlockTokens * kBlockTokens;
  const int keys = ceil_div(last.end - origin, item.splits * step) * step;
  const int begin = origin + item.split * keys;
  const int slot = item.splits > 1 ? item.first_slot + item.tile * item.splits + item.split : -1;
  return {rows,
          {first.begin, last.end, last.begin, first.end},
          {begin, max(begin + 1, min(last.end, begin + keys)), batch.rows[item.sequence], slot}};
}

// A warp of each tile's first split calls this, for the tokens whose first row is in the tile.
DEVICE void write_partitions(const Item& item, const TileRows& rows, int tile_rows,
                             const Attention& layer, const Partials& partials) {
  const int group = layer.heads / layer.kv_heads, end = min(rows.first + tile_rows, rows.all);
  for (int row = rows.first + lane_index(); row < end; row += kLanes) {
    if (row % group != 0) continue;
    const Partition partition{item.splits, item.first_slot, row, tile_rows};
    store(partials.partitions + rows.first_token + row / group, partition);
  }
}

}  // namespace appliance
