// Prefill that moves values while it multiplies keys, and keys while it multiplies values.
// No warp then waits at a barrier for a tile to be stored, and half as much is in registers.
#pragma once

#include "attention/prefill/kv_tile.h"
#include "attention/row_tile.h"
#include "attention/volta/overlapped_warp.h"

namespace longtail::attention::prefill {

// Grid: as prefill/splits.h numbers the blocks.
template <int head_dims, class Chunk, bool adjusts_scores>
LT_KERNEL(OverlappedTilingFor<head_dims>::kThreads)
void prefill_attention_overlapped(const PrefillParams params) {
  using Tile = OverlappedTilingFor<head_dims>;
  using Warp = OverlappedWarp<Tile>;
  const AttentionParams& attention = params.attention;
  const BlockWork<Tile::kRows> work(params);
  if (!work.exists) return;

  const int thread = arch::thread_index();
  auto& shared = arch::shared_memory<typename Tile::SharedMemory>();
  work.keep_destination(shared.destination);
  const Warp warp(thread, shared);
  RowTile<Warp, adjusts_scores> rows(attention, work.sequence, warp, work.origin);
  const bool scores_rows = warp.scores_any_of(work.rows_left(attention));
  const bool sums_rows = warp.sums_any_of(work.rows_left(attention));
  const KeyRange keys = work.share_of(rows.keys(), Tile::kKeys);
  const int start = keys.begin - keys.begin % Tile::kKeys;

  using Mover = KvTileMover<Tile, Chunk>;
  Mover mover({attention, work.sequence, work.origin.kv_head, keys}, thread);
  typename Mover::Chunks moving;
  const auto store_keys = [&] {
    mover.store(moving, [&](int key, int chunk) { return &shared.keys[key][chunk]; });
  };
  auto places = mover.locate(start);
  mover.fetch(attention.cache.keys, places, start, moving);
  typename Warp::Query query;
  warp.keep_query(query, shared,
                  [&](int row, int chunk) { return rows.read_query(work.origin, row, chunk); });
  store_keys();
  mover.fetch(attention.cache.values, places, start, moving);
  places = mover.locate(start + Tile::kKeys);

  LT_NO_UNROLL
  for (int first_key = start; first_key < keys.end; first_key += Tile::kKeys) {
    const int next_key = first_key + Tile::kKeys;
    const bool has_next = next_key < keys.end;
    arch::block_barrier();  // the keys are ready, and the last values have been read
    mover.store(moving, [&](int key, int chunk) { return &shared.values[Tile::place_of(key)][chunk]; });
    arch::fetch_ahead(has_next, [&] { mover.fetch(attention.cache.keys, places, next_key, moving); });
    if (scores_rows) {
      typename Warp::Scores scores = {};
      warp.multiply_keys(query, scores);
      float shrink[Warp::kHeldRows];
      rows.to_weights(scores, first_key, shrink);
      warp.offer_weights(scores);
      warp.offer(shrink);
    }

    arch::block_barrier();  // the weights and values are ready, and the keys have been read
    store_keys();
    arch::fetch_ahead(has_next, [&] { mover.fetch(attention.cache.values, places, next_key, moving); });
    places = mover.locate(next_key + Tile::kKeys);
    // Rows that no warp has scored sum whatever shared memory holds, and are never written.
    if (sums_rows) {
      float shrink[Warp::kOutputRows];
      warp.collect(shrink);
      rows.rescale(shrink);
      warp.multiply_values(rows.outputs);
    }
  }
  shared.destination.write(params, rows);
}

}  // namespace longtail::attention::prefill
