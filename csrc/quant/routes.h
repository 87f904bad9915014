// Which rows a block multiplies, and by which expert.
#pragma once

#include "arch/arch.h"
#include "quant/params.h"

namespace longtail::quant {

// Sorted routes come with a table of tiles for each power of two between these, so
// that one sort serves products of any variants.
#ifdef LONGTAIL_FAMILY_GCN
constexpr int kMinTileRows = 1;
#else
constexpr int kMinTileRows = 8;
#endif
constexpr int kMaxTileRows = 64;
template <int rows>
constexpr bool kHasTable = kMinTileRows <= rows && rows <= kMaxTileRows;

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
  template <class Activations>
  LT_DEVICE float finished(const MatmulParams& params, float sum, int output_row, int column,
                           bool exists) const {
    if (params.bias) {
      const Half* bias = params.bias + int64_t(expert()) * params.weights.columns;
      sum += Activations::to_float(arch::load_global(bias + column, exists));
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
