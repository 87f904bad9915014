// Which rows and keys each block of prefill takes.
//
// A tile is some rows of one KV head. A sequence's blocks are those of its whole
// tiles, then those that share its split tiles, which hold its first rows.
#pragma once

#include "attention/sequence.h"

namespace longtail::attention::prefill {

// Numbers the blocks of a batch with no splits, and needs no prefix sum: a sequence's
// first tile is its first row's, plus one spare for every sequence before it.
LT_ANYWHERE int unsplit_blocks_before(const AttentionParams& params, int tile_rows, int sequence,
                                      int token) {
  return (unsigned(token * params.heads_per_kv_head) / tile_rows + sequence) * params.kv_heads;
}

// For each KV head. A decode has none.
LT_DEVICE int row_tiles(const AttentionParams& params, int tile_rows, const Sequence& sequence) {
  return sequence.is_decode(params) ? 0 : ceil_div<unsigned>(sequence.rows(params), tile_rows);
}

// The last sequence whose `first_of(sequence)` is at most `item`.
template <class FirstOf>
LT_DEVICE int find_sequence(const AttentionParams& params, int item, FirstOf first_of) {
  int low = 0, high = params.sequences;
  while (high - low > 1) {
    const int middle = (low + high) / 2;
    if (first_of(middle) <= item) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return low;
}

// Deals a sequence's split blocks to its split tiles, as evenly as they go.
struct SplitTiles {
  unsigned tiles, blocks;

  LT_DEVICE int first_block(int tile) const { return tile * blocks / tiles; }
  LT_DEVICE int splits(int tile) const { return first_block(tile + 1) - first_block(tile); }
  LT_DEVICE int tile_of(int block) const { return ((block + 1) * tiles - 1) / blocks; }
};

// Where a block's results go. It waits in shared memory, as the main loop takes every register.
struct Destination {
  TileOrigin origin;
  int first_partial;  // negative if the tile is whole

  template <class Rows>
  LT_DEVICE void write(const PrefillParams& params, const Rows& rows) const {
    arch::block_barrier();  // a block with no keys has met no other
    const TileOrigin from = arch::load_shared(&origin);
    const int first = arch::load_shared(&first_partial);
    if (first < 0) return rows.write_output(from);
    const int group = params.attention.heads_per_kv_head;
    rows.write_partial(from, params.partials, [&](QueryRow row) {
      return first + (row.token - from.kv_head) * group + row.head - from.first_row;
    });
  }
};

template <int tile_rows>
class BlockWork {
 public:
  LT_DEVICE explicit BlockWork(const PrefillParams& params)
      : sequence(params.attention,
                 find_sequence(params.attention, arch::block_index().x,
                               [&](int index) { return first_block(params, index); })) {
    const unsigned kv_heads = params.attention.kv_heads;
    const SequenceSplits plan =
        params.sequences ? arch::load_global(params.sequences + sequence.index) : SequenceSplits{};
    const int block = arch::block_index().x - first_block(params, sequence.index);
    const int tiles = row_tiles(params.attention, tile_rows, sequence) * kv_heads;
    const int split_block = block - (tiles - plan.split_tiles);
    exists = block >= 0 && split_block < plan.split_blocks;

    // Later rows see more keys; starting with them shortens the grid's tail.
    int tile = tiles - 1 - block;
    if (exists && split_block >= 0) {
      const SplitTiles dealt{unsigned(plan.split_tiles), unsigned(plan.split_blocks)};
      tile = dealt.tile_of(split_block);
      split_ = split_block - dealt.first_block(tile);
      splits_ = dealt.splits(tile);
      slot_ = plan.first_slot + split_block;
    }
    origin = sequence.tile_from(tile % kv_heads, tile / kv_heads * tile_rows);
  }

  // Those of the sequence from the tile's first on.
  LT_DEVICE int rows_left(const AttentionParams& params) const {
    return sequence.rows(params) - origin.first_row;
  }

  // The block's share of the keys that its rows see. Shares meet at multiples of
  // `tile_keys`, so the rows' masks need not know of them.
  LT_DEVICE KeyRange share_of(KeyRange keys, int tile_keys) const {
    const int start = keys.begin - keys.begin % tile_keys;
    const unsigned tiles = ceil_div(max_of(0, keys.end - start), tile_keys);
    const auto edge = [&](unsigned split) -> int {
      return start + (split * (tiles / splits_) + min_of(split, tiles % splits_)) * tile_keys;
    };
    return keys.within({edge(split_), edge(split_ + 1)});
  }

  LT_DEVICE void keep_destination(Destination& destination) const {
    if (arch::thread_index() != 0) return;
    arch::store_shared(&destination.origin, origin);
    arch::store_shared(&destination.first_partial, slot_ * tile_rows);
  }

  const Sequence sequence;
  bool exists;  // the grid is an upper bound
  TileOrigin origin;

 private:
  LT_DEVICE static int first_block(const PrefillParams& params, int sequence) {
    if (params.sequences) return arch::load_global(&params.starts[sequence].block);
    const int first_token = arch::load_global(params.attention.query_starts + sequence);
    return unsplit_blocks_before(params.attention, tile_rows, sequence, first_token);
  }

  unsigned split_ = 0, splits_ = 1;
  int slot_ = -1;  // among the partial results
};

}  // namespace longtail::attention::prefill
