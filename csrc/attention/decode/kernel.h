// Attention for sequences with few query tokens: one-warp blocks split the keys.
#pragma once

#include "attention/decode/splits.h"
#include "attention/products.h"
#include "attention/row_tile.h"

namespace longtail::attention::decode {

template <int head_dims, class Chunk, bool adjusts_scores>
LT_DEVICE void attend(const AttentionParams& params, const Sequence& sequence, TileOrigin origin,
                      KeyRange keys, WarpTile<head_dims, Chunk> warp,
                      RowTile<WarpTile<head_dims, Chunk>, adjusts_scores>& rows) {
  using Warp = WarpTile<head_dims, Chunk>;
  const PageReader<Chunk> pages(params, sequence, origin.kv_head, keys);
  const auto reader = [&](const PagedTensor& source, CachePlace place, int first_key) {
    return [&, place, first_key](int ahead, int chunk) {
      return pages.read(source, place, first_key, ahead, chunk);
    };
  };
  const int start = keys.begin - keys.begin % Warp::kKeys;
  const CachePlace first_place = pages.locate(start);
  CachePlace place = pages.locate(start + Warp::kKeys);

  typename Warp::Query query;
  warp.keep_query(query, [&](int row, int chunk) { return rows.read_query(origin, row, chunk); });
  typename Warp::Keys key_tile;
  typename Warp::Values value_tile;
  // In the loop's order, or its waits would be for the later of the two.
  arch::fetch_ahead(true, [&] {
    warp.fetch_keys(key_tile, reader(params.cache.keys, first_place, start));
  });
  arch::fetch_ahead(true, [&] {
    warp.fetch_values(value_tile, reader(params.cache.values, first_place, start));
  });

  // A tile is fetched as soon as the one before it has left the registers, so
  // keys and values are in flight together. Pages are looked up a tile earlier.
  LT_NO_UNROLL
  for (int first_key = start; first_key < keys.end; first_key += Warp::kKeys) {
    const int next_key = first_key + Warp::kKeys;
    const CachePlace next_place = pages.locate(next_key + Warp::kKeys);
    typename Warp::Products products = {};
    Warp::multiply_keys(pages, query, key_tile, products);
    arch::fetch_ahead(next_key < keys.end, [&] {
      warp.fetch_keys(key_tile, reader(params.cache.keys, place, next_key));
    });
    typename Warp::Scores scores;
    Warp::sum_products(products, scores);
    rows.weigh(scores, first_key);
    warp.multiply_values(pages, scores, value_tile, rows.outputs);
    arch::fetch_ahead(next_key < keys.end, [&] {
      warp.fetch_values(value_tile, reader(params.cache.values, place, next_key));
    });
    place = next_place;
  }
  Warp::finish(rows.outputs);
}

// Grid: (sequence and row tile, KV head, split).
template <int head_dims, class Chunk, bool adjusts_scores>
LT_KERNEL(arch::kWarpSize)
void decode_attention(const DecodeParams params) {
  const AttentionParams& attention = params.attention;
  const Index3 block = arch::block_index();
  const Sequence sequence(attention, block.x / params.plan.row_tiles);
  if (!sequence.is_decode(attention)) return;
  const KeySplits splits(params, sequence);
  const int kv_head = block.y, split = block.z;
  if (split >= splits.count()) return;

  // Loops only if the sequence has more rows than the plan expected.
  LT_NO_UNROLL
  for (int first_row = block.x % params.plan.row_tiles * kRowsPerBlock;
       first_row < sequence.rows(attention); first_row += params.plan.row_tiles * kRowsPerBlock) {
    const WarpTile<head_dims, Chunk> warp(arch::thread_index());
    const TileOrigin origin = sequence.tile_from(kv_head, first_row);
    RowTile<WarpTile<head_dims, Chunk>, adjusts_scores> rows(attention, sequence, warp, origin);
    attend(attention, sequence, origin, rows.keys().within(splits.keys(split)), warp, rows);
    if (splits.count() == 1) {
      rows.write_output(origin);
    } else {
      rows.write_partial(origin, params.partials, [&](QueryRow row) {
        return first_partial(params, sequence, row.token, row.head) + split;
      });
    }
  }
}

}  // namespace longtail::attention::decode
