// Attention for sequences with many query tokens: a block takes a tile of rows, and
// all its keys or a share of them.
#pragma once

#include "attention/prefill/kv_tile.h"
#include "attention/prefill/splits.h"
#include "attention/products.h"
#include "attention/row_tile.h"

namespace longtail::attention::prefill {

template <class Tile, class Chunk, bool adjusts_scores, class Warp = WarpTile<Tile>,
          class Mover = KvTileMover<Tile, Chunk>>
LT_DEVICE void attend(const PrefillParams& params) {
  const AttentionParams& attention = params.attention;
  const BlockWork<Tile::kRows> work(params);
  if (!work.exists) return;

  const int thread = arch::thread_index();
  auto& shared = arch::shared_memory<typename Tile::SharedMemory>();
  work.keep_destination(shared.destination);
  const Warp warp(thread);
  RowTile<Warp, adjusts_scores> rows(attention, work.sequence, warp, work.origin);
  const bool has_rows = warp.scores_any_of(work.rows_left(attention));
  const KeyRange keys = work.share_of(rows.keys(), Tile::kKeys);
  const int start = keys.begin - keys.begin % Tile::kKeys;

  Mover mover({attention, work.sequence, work.origin.kv_head, keys}, thread);
  mover.fetch(attention.cache, mover.locate(start), start);
  auto places = mover.locate(start + Tile::kKeys);
  typename Warp::Query query;
  warp.keep_query(query, shared,
                  [&](int row, int chunk) { return rows.read_query(work.origin, row, chunk); });

  // The next tile travels while this one is multiplied.
  LT_NO_UNROLL
  for (int first_key = start; first_key < keys.end; first_key += Tile::kKeys) {
    arch::block_barrier();  // the last tile has been read
    mover.store(shared);
    arch::block_barrier();  // this tile is ready
    const int next_key = first_key + Tile::kKeys;
    const auto later_places = mover.locate(next_key + Tile::kKeys);
    arch::fetch_ahead(next_key < keys.end, [&] { mover.fetch(attention.cache, places, next_key); });
    places = later_places;
    if (!has_rows) continue;

    typename Warp::Scores scores = {};
    warp.multiply_keys(query, shared, scores);
    rows.weigh(scores, first_key);
    warp.multiply_values(scores, shared, rows.outputs);
  }
  shared.destination.write(params, rows);
}

// Grid: as prefill/splits.h numbers the blocks.
template <int head_dims, class Chunk, bool adjusts_scores>
LT_KERNEL(TilingFor<head_dims>::kThreads) void prefill_attention(const PrefillParams params) {
  attend<TilingFor<head_dims>, Chunk, adjusts_scores>(params);
}

}  // namespace longtail::attention::prefill
