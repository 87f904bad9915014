// Sorts a layer's routes by expert, and divides them into tiles.
#pragma once

#include "quant/routes.h"

namespace longtail::quant {

// Numbers the tiles with no prefix sum over the experts. Those before `expert`
// need no more than a tile for each route, nor than one spare each.
LT_ANYWHERE int tiles_before(int expert, int routes, int rows_per_tile) {
  return min_of(routes, routes / rows_per_tile + expert);
}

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

}  // namespace longtail::quant
