// How paged attention is shared out among blocks, decided on the device from the batch's lengths.
//
// A tile is 16 (token, query head) rows of one sequence that share a KV head. An item is a tile and
// one split of its pages, and takes a block for each KV head. Splits are cut so that the whole
// batch makes about `target` items of equal size, however uneven its contexts are. So the grid and
// the workspace depend on no context length, and one captured graph serves them all.
#pragma once

#include "cache.cuh"
#include "reduce.cuh"

namespace appliance {

constexpr int kTileRows = 16;
constexpr int kMinSplitPages = 8;  // shorter ones cost more to merge than they save

struct Item {
  int sequence;  // -1: the grid is an upper bound, and this block has no work
  int tile;
  int split;
  int splits;
  // Only split tiles have partial results. Tile i of the sequence has `splits` slots for them, from
  // first_slot + i * splits on.
  int first_slot;
};

// A split sequence has more than `span` pages, so rounding up at most doubles its share of
// `target`.
inline int most_slots(int target) { return 2 * target; }

inline int most_items(int tokens, int sequences, int group, int target) {
  return (tokens * group + (kTileRows - 1) * sequences) / kTileRows + target;
}

// Every warp works the answer out for itself, which is cheaper than a launch to do it once.
DEVICE Item find_item(int item, int target, const Attention& layer, const Batch& batch) {
  struct Size {
    int tiles;
    int pages;
  };
  const auto size_of = [&](int sequence) -> Size {
    if (sequence >= batch.sequences) return {0, 0};
    const int count = batch.offsets[sequence + 1] - batch.offsets[sequence];
    const int length = batch.lengths[sequence];
    return {ceil_div(count * (layer.heads / layer.kv_heads), kTileRows),
            ceil_div(length, kBlockTokens) - first_seen(layer, length - count) / kBlockTokens};
  };

  int64_t all_pages = 0;
  for (int sequence = lane_index(); sequence < batch.sequences; sequence += kLanes) {
    const Size size = size_of(sequence);
    all_pages += int64_t{size.tiles} * size.pages;
  }
  all_pages = warp_reduce(all_pages, Sum{});
  const int64_t even_share = ceil_div<int64_t>(all_pages, target);
  const int span = max(kMinSplitPages, static_cast<int>(min(even_share, int64_t{1} << 30)));

  int first_slot = 0;
  for (int first = 0; first < batch.sequences; first += kLanes) {
    const Size size = size_of(first + lane_index());
    const int splits = ceil_div(size.pages, span);
    const int items = size.tiles * splits;
    const int slots = splits > 1 ? items : 0;
    const int all_items = warp_total(items);
    if (item < all_items) {
      const bool earlier = warp_running_sum(items) <= item;
      const int owner = warp_total(earlier);
      item -= warp_total(earlier ? items : 0);
      first_slot += warp_total(earlier ? slots : 0);
      const int own_splits = shuffle(splits, owner);
      return {first + owner, item / own_splits, item % own_splits, own_splits, first_slot};
    }
    item -= all_items;
    first_slot += warp_total(slots);
  }
  return {-1, 0, 0, 0, 0};
}

}  // namespace appliance
