// Cuts attention into tasks, and merges each query's segments.
//
// Segments are always merged one by one from the first, by the same formula, whether one thread
// computed them all or several threads shared a long context. So the result is the same.
#include <array>
#include <vector>

#include "attention_tiles.h"

namespace cpu {
namespace {

constexpr int kPieceQueries = 8 * kTileQueries;  // queries that share one read of the cache
constexpr int kTasksPerThread = 4;

template <class Cell>
constexpr std::array kTiles = {attend_tile<Cell, 1>, attend_tile<Cell, 2>, attend_tile<Cell, 3>,
                               attend_tile<Cell, 4>, attend_tile<Cell, 5>, attend_tile<Cell, 6>};
static_assert(kTiles<Half>.size() == kTileQueries);

void merge(Partial total, Partial part, int head_size) {
  if (part.mass() == 0) return;
  if (total.mass() == 0) {
    std::copy_n(part.data, Partial::floats(head_size), total.data);
    return;
  }
  const float highest = std::max(total.highest(), part.highest());
  const Vec old_share = vexp(splat(total.highest() - highest));
  const Vec new_share = vexp(splat(part.highest() - highest));
  for (int i = 0; i < head_size; i += kLanes) {
    store(total.sums() + i,
          fma(load(part.sums() + i), new_share, load(total.sums() + i) * old_share));
  }
  total.mass() = total.mass() * old_share[0] + part.mass() * new_share[0];
  total.highest() = highest;
}

// A Piece is some queries of one sequence that share a KV head. Query q is head `q % group` of
// token `q / group`.
struct Piece {
  int row, kv_head;
  int first_token, first_position;  // where the sequence's chunk starts
  int first_query, queries;
  int begin, end;  // the positions that any of them sees
  // If several tasks share the piece, they leave [segments][queries] partials at this offset.
  int64_t shared_offset = -1;
  int unfinished = 0;

  int first_segment() const { return begin / kSegmentTokens; }
  int segments() const { return ceil_div(end, kSegmentTokens) - first_segment(); }
};

struct Task {
  int piece;
  Share segments;
};

class Attend final : public Op {
 public:
  Attend(Rows out, Rows qkv, const Attention& layer, const LayerCache& cache, const Batch& batch)
      : out_(out),
        qkv_(qkv),
        layer_(layer),
        cache_(cache),
        batch_(batch),
        group_(layer.heads / layer.kv_heads),
        partial_floats_(Partial::floats(layer.head_size)) {}

  int plan(int threads, Buffer& shared) override {
    for (int token = batch_.offsets[batch_.sequences]; token < out_.count; ++token) {
      std::fill_n(out_[token], out_.width, 0.0f);
    }
    cut_pieces();
    int64_t work = 0, shared_floats = 0;
    for (const Piece& piece : pieces_) work += piece.segments() * piece.queries;
    const int task_work = std::max(ceil_div(work, threads * kTasksPerThread), 1);
    tasks_.clear();
    // The last queries attend to the most keys, so they go first.
    for (int index = pieces_.size() - 1; index >= 0; --index) {
      Piece& piece = pieces_[index];
      const int segments = piece.segments();
      const int wanted = threads == 1 ? 1 : ceil_div(segments * piece.queries, task_work);
      // The parts are a multiple of the threads, so that none waits while another does the last.
      const int parts = std::min(wanted == 1 ? 1 : ceil_div(wanted, threads) * threads, segments);
      if (parts > 1) {
        piece.shared_offset = shared_floats;
        piece.unfinished = parts;
        shared_floats += int64_t{segments} * piece.queries * partial_floats_;
      }
      for (int part = 0; part < parts; ++part) tasks_.push_back({index, {segments, parts, part}});
    }
    shared_ = shared.reserve<float>(shared_floats);
    return tasks_.size();
  }

  void run(int index, Worker& worker) override {
    const Task& task = tasks_[index];
    Piece& piece = pieces_[task.piece];
    const int64_t set_floats = piece.queries * partial_floats_;
    float* totals = worker.scratch.reserve<float>(3 * set_floats);
    float *parts = totals + set_floats, *queries = parts + set_floats;
    const auto merge_all = [&](float* set) {
      for (int64_t at = 0; at < set_floats; at += partial_floats_) {
        merge({totals + at}, {set + at}, layer_.head_size);
      }
    };
    for (int query = 0; query < piece.queries; ++query)
      start({totals + query * partial_floats_}, piece, query);
    load_queries(piece, queries);

    const bool alone = piece.shared_offset < 0;
    for (int segment = task.segments.begin; segment < task.segments.end; ++segment) {
      float* set = alone ? parts : shared_ + piece.shared_offset + segment * set_floats;
      attend_segment(task.piece, piece.first_segment() + segment, queries, set);
      if (alone) merge_all(set);
    }
    if (!alone) {
      if (--std::atomic_ref(piece.unfinished) > 0) return;
      for (int segment = 0; segment < piece.segments(); ++segment) {
        merge_all(shared_ + piece.shared_offset + segment * set_floats);
      }
    }
    for (int query = 0; query < piece.queries; ++query) {
      const Partial total{totals + query * partial_floats_};
      float* target = head_of(out_, piece, query);
      const float inverse = 1 / total.mass();
      for (int i = 0; i < layer_.head_size; i += kLanes) {
        store(target + i, load(total.sums() + i) * inverse);
      }
    }
  }

 private:
  void cut_pieces() {
    pieces_.clear();
    for (int sequence = 0; sequence < batch_.sequences; ++sequence) {
      const int offset = batch_.offsets[sequence], count = batch_.offsets[sequence + 1] - offset;
      for (int first = 0; first < count * group_; first += kPieceQueries) {
        for (int kv_head = 0; kv_head < layer_.kv_heads; ++kv_head) {
          Piece piece{.row = batch_.rows[sequence],
                      .kv_head = kv_head,
                      .first_token = offset,
                      .first_position = batch_.lengths[sequence] - count,
                      .first_query = first,
                      .queries = std::min(kPieceQueries, count * group_ - first)};
          piece.begin = window_start(position_of(piece, 0));
          piece.end = visible_end(piece, piece.queries - 1);
          pieces_.push_back(piece);
        }
      }
    }
  }

  int position_of(const Piece& piece, int query) const {
    return piece.first_position + (piece.first_query + query) / group_;
  }

  int token_of(const Piece& piece, int query) const {
    return piece.first_token + (piece.first_query + query) / group_;
  }

  // The position after the last key that a query sees. Within an image, it sees later keys too.
  int visible_end(const Piece& piece, int query) const {
    if (layer_.bidirectional && batch_.visible_ends) {
      return batch_.visible_ends[token_of(piece, query)];
    }
    return position_of(piece, query) + 1;
  }

  int window_start(int position) const {
    return layer_.window ? std::max(position - layer_.window + 1, 0) : 0;
  }

  int head_index(const Piece& piece, int query) const {
    return piece.kv_head * group_ + (piece.first_query + query) % group_;
  }

  float* head_of(Rows rows, const Piece& piece, int query) const {
    return rows[token_of(piece, query)] + head_index(piece, query) * layer_.head_size;
  }

  // A sink is a key that comes before all segments, with a value of zeros.
  void start(Partial total, const Piece& piece, int query) const {
    total.mass() = layer_.sinks ? 1 : 0;
    if (!layer_.sinks) return;
    total.highest() = layer_.sinks.data[head_index(piece, query)];
    std::fill_n(total.sums(), layer_.head_size, 0.0f);
  }

  // Scales the queries and interleaves those of each tile.
  void load_queries(const Piece& piece, float* queries) const {
    const int tiles = ceil_div(piece.queries, kTileQueries), size = layer_.head_size;
    const float scale = layer_.scale;
    for (int index = 0; index < tiles; ++index) {
      const Share tile(piece.queries, tiles, index);
      for (int query = tile.begin; query < tile.end; ++query) {
        const float* source = head_of(qkv_, piece, query);
        float* target = queries + tile.begin * size + query - tile.begin;
        for (int d = 0; d < size; ++d) target[d * tile.size()] = source[d] * scale;
      }
    }
  }

  Segment locate(int piece_index, int index) const {
    const auto keys = [&](const Piece& piece, int segment, int block) {
      const int entry = std::clamp(segment * kSegmentBlocks + block, piece.begin / kBlockTokens,
                                   (piece.end - 1) / kBlockTokens);
      return keys_of(layer_, cache_, piece.row, entry, piece.kv_head);
    };
    // A thread takes neighbouring tasks, so after a piece it most likely starts the one before it.
    const Piece& piece = pieces_[piece_index];
    const bool moves_on = (index + 1) * kSegmentTokens >= piece.end && piece_index > 0;
    const Piece& next = pieces_[piece_index - moves_on];
    Segment segment;
    for (int block = 0; block < kSegmentBlocks; ++block) {
      segment.keys[block] = keys(piece, index, block);
      segment.ahead[2 * block] = keys(next, moves_on ? next.first_segment() : index + 1, block);
      segment.ahead[2 * block + 1] = segment.ahead[2 * block] + layer_.tile_bytes();
    }
    return segment;
  }

  void attend_segment(int piece_index, int index, const float* queries, float* partials) const {
    const Piece& piece = pieces_[piece_index];
    const Segment segment = locate(piece_index, index);
    const auto within = [&](int position) {
      return std::clamp(position - index * kSegmentTokens, 0, kSegmentTokens);
    };
    const int tiles = ceil_div(piece.queries, kTileQueries);
    for (int part = 0; part < tiles; ++part) {
      const Share share(piece.queries, tiles, part);
      QueryTile tile{.queries = queries + share.begin * layer_.head_size,
                     .head_size = layer_.head_size,
                     .partials = partials + share.begin * partial_floats_};
      for (int r = 0; r < share.size(); ++r) {
        tile.begin[r] = within(window_start(position_of(piece, share.begin + r)));
        tile.end[r] = within(visible_end(piece, share.begin + r));
      }
      (layer_.is_fp8 ? kTiles<Fp8> : kTiles<Half>)[share.size() - 1](tile, segment);
    }
  }

  const Rows out_, qkv_;
  const Attention layer_;
  const LayerCache cache_;
  const Batch batch_;
  const int group_, partial_floats_;
  std::vector<Piece> pieces_;
  std::vector<Task> tasks_;
  float* shared_ = nullptr;
};

}  // namespace

void add_attend(Program& program, Rows out, Rows qkv, const Attention& layer,
                const LayerCache& cache, const Batch& batch) {
  program.push_back(std::make_unique<Attend>(out, qkv, layer, cache, batch));
}

}  // namespace cpu
