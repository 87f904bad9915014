// Which rows a block multiplies, and by which expert.
#pragma once

#include "arch/arch.h"
#include "quant/params.h"

namespace longtail::quant {

// Numbers the tiles with no prefix sum over the experts. Those before `expert`
// need no more than a tile for each route, nor than one spare each.
LT_ANYWHERE int tiles_before(int expert, int routes, int rows_per_tile) {
  return min_of(routes, routes / rows_per_tile + expert);
}

// Sorted routes come with a table of tiles for each power of two between these, so
// that one sort serves products of any variants.
#ifdef LONGTAIL_FAMILY_GCN
constexpr int kMinTileRows = 1, kMaxTileRows = 32;
#else
constexpr int kMinTileRows = 8, kMaxTileRows = 64;
#endif
template <int rows>
constexpr bool kHasTable = kMinTileRows <= rows && rows <= kMaxTileRows;

// What sort_routes writes, in words: the routes by expert, and then those tables.
// Routes with no valid expert come last, as if they had one more.
struct SortedLayout {
  int routes, experts;

  LT_ANYWHERE int tiles(int rows_per_tile) const {
    return tiles_before(experts + 1, routes, rows_per_tile);
  }
  LT_ANYWHERE int64_t table(int rows_per_tile) const {
    int64_t words = routes;
    for (int size = kMinTileRows; size < rows_per_tile; size *= 2) {
      words += tiles(size) * int64_t(sizeof(RouteTile) / sizeof(int32_t));
    }
    return words;
  }
  LT_ANYWHERE int64_t words() const { return table(2 * kMaxTileRows); }
};

struct SortParams {
  int32_t* sorted;
  const int32_t* expert_ids;
  SortedLayout layout;
};

// Grid: (expert, and one more), one warp each. Rows do not affect each other, so their
// order within an expert is free.
static LT_KERNEL(arch::kWarpSize) void sort_routes(const SortParams params) {
  const SortedLayout& layout = params.layout;
  const int lane = arch::thread_index(), expert = arch::block_index().x;
  const auto for_each_route = [&](auto visit) {
    LT_UNROLL_BY_8
    for (int route = lane; route < layout.routes; route += arch::kWarpSize) {
      const unsigned id = arch::load_global(params.expert_ids + route);
      visit(route, int(min_of(id, unsigned(layout.experts))));
    }
  };
  int first = 0, rows = 0;
  for_each_route([&](int, int id) {
    first += id < expert;
    rows += id == expert;
  });
  int of_earlier_lanes = 0;
  LT_UNROLL
  for (int bit = 1; bit < arch::kWarpSize; bit *= 2) {
    first += arch::shuffle_xor(first, bit);
    const int others = arch::shuffle_xor(rows, bit);
    if (lane & bit) of_earlier_lanes += others;
    rows += others;
  }

  int next = first + of_earlier_lanes;
  for_each_route([&](int route, int id) {
    arch::store_global(params.sorted + next, route, id == expert);
    next += id == expert;
  });

  LT_UNROLL
  for (int size = kMinTileRows; size <= kMaxTileRows; size *= 2) {
    RouteTile* tiles = reinterpret_cast<RouteTile*>(params.sorted + layout.table(size));
    const int begin = tiles_before(expert, first, size);
    const int end = tiles_before(expert + 1, first + rows, size);
    LT_NO_UNROLL
    for (int tile = begin + lane; tile < end; tile += arch::kWarpSize) {
      const int skipped = min_of(tile - begin, ceil_div(rows, size)) * size;
      arch::store_global(&tiles[tile].expert, expert);
      arch::store_global(&tiles[tile].first, first + skipped);
      arch::store_global(&tiles[tile].rows, min_of(size, rows - skipped));
    }
  }
}

class BlockRows {
 public:
  LT_DEVICE BlockRows(const MatmulParams& params, int index) : routing_(params.routing) {
    if (!routing_.expert_ids) {
      const int first = index * params.rows_per_tile;
      tile_ = {0, first, min_of(params.rows_per_tile, params.rows - first)};
    } else if (routing_.tiles) {
      const RouteTile* tile = routing_.tiles + index;
      tile_ = {arch::load_global(&tile->expert), arch::load_global(&tile->first),
               arch::load_global(&tile->rows)};
    } else {
      tile_ = {arch::load_global(routing_.expert_ids + index), index, 1};
    }
  }

  LT_DEVICE int count() const { return tile_.rows; }
  LT_DEVICE int expert() const { return tile_.expert; }
  // Routes of padding, and those to other ranks' experts, have none.
  LT_DEVICE bool has_weights() const {
    return !routing_.expert_ids || unsigned(tile_.expert) < unsigned(routing_.experts);
  }

  // Both are negative past the tile's last row.
  LT_DEVICE int output_row(int row) const {
    const bool exists = row < tile_.rows;
    const int route = routing_.sorted_routes
                          ? arch::load_global(routing_.sorted_routes + tile_.first + row, exists)
                          : tile_.first + row;
    return exists ? route : -1;
  }
  LT_DEVICE int input_row(int row) const {
    const int route = output_row(row);
    return route < 0 ? -1 : int(unsigned(route) / routing_.routes_per_input_row);
  }

  // An output, from its sum: with the bias, and weighted by its route.
  LT_DEVICE float finished(const MatmulParams& params, float sum, int output_row, int column,
                           bool exists) const {
    if (params.bias) {
      const Half* bias = params.bias + int64_t(expert()) * params.weights.columns;
      sum += arch::to_float(arch::load_global(bias + column, exists));
    }
    return routing_.weights ? sum * arch::load_global(routing_.weights + output_row, exists) : sum;
  }

 private:
  const Routing& routing_;
  RouteTile tile_;
};

// What rows with no weights get, so that a token's routes can be summed with no mask.
template <class Tile>
LT_DEVICE void write_zeros(const MatmulParams& params, const BlockRows& rows, int first_column) {
  constexpr int kChunks = Tile::kColumns / kHalvesPerChunk;
  LT_NO_UNROLL
  for (int item = arch::thread_index(); item < rows.count() * kChunks; item += Tile::kThreads) {
    const int column = first_column + item % kChunks * kHalvesPerChunk;
    Half* row = params.output + int64_t(rows.output_row(item / kChunks)) * params.output_stride;
    arch::store_global(reinterpret_cast<Half8*>(row + column), Half8{},
                       column < params.weights.columns);
  }
}

}  // namespace longtail::quant
