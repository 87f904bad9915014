// One compiled kernel, and what launching it takes.
#pragma once

#include <string>

#include "quant/kernel.h"
#include "quant/launch.h"

namespace longtail::quant {

constexpr char kBfloat16Suffix[] = "_bf16";

struct Variant {
  const char* format_name;
  const char* tiling_name;
  const char* kernel_name;
  void (*kernel)(MatmulParams);
  BlockTile tile;
  int threads;
  size_t shared_bytes;
  int band_rows = kMaxBandRows;  // a dense layer's tiles have a multiple of this, if they can
  bool is_bfloat16 = false;

  // Distinct within a library, such as "int4_rows8" or "int4_matrix16_bf16".
  std::string name() const {
    return std::string(format_name) + "_" + tiling_name + (is_bfloat16 ? kBfloat16Suffix : "");
  }

  // Before any split. Experts' tiles are an estimate: only the device knows the routes.
  int64_t blocks(const MatmulParams& params) const {
    const int busy_experts = min_of(params.rows, params.routing.experts);
    return int64_t(max_of(ceil_div(params.rows, tile.rows), busy_experts)) *
           ceil_div(params.weights.columns, tile.columns);
  }

  SplitPlan split_plan(const MatmulParams& params, int multiprocessors) const {
    const int stages = ceil_div(params.weights.inner, tile.inner);
    const int most_splits = tile.min_split_inner ? params.weights.inner / tile.min_split_inner : 1;
    return plan_splits(blocks(params), stages, most_splits, multiprocessors);
  }
};

// A matrix that fills less of the card with wide blocks is better off with narrow ones,
// though each of those reads all the inputs.
constexpr int kNarrowPercent = 50;

// Whether half of a `narrow` block's warps, which divide the inner dimension, would be idle.
inline bool are_short_experts(const MatmulParams& params, const Variant& narrow) {
  return params.routing.experts > 0 && 2 * params.weights.inner <= narrow.tile.inner;
}

template <class Format, template <class> class Shape, class Activations = Float16,
          class Tile = Tiling<Format, Shape<Format>, Activations>>
constexpr Variant kTiled{
    .format_name = Format::kName,
    .tiling_name = Shape<Format>::kName,
    .kernel_name = "weight_only_matmul",
    .kernel = weight_only_matmul<Tile>,
    .tile = {.rows = Tile::kRows,
             .columns = Tile::kColumns,
             .inner = Tile::kStepsPerStage * kStepSize,
             .min_split_inner = Shape<Format>::kSizes.min_split_inner,
             .fewer_rows = {Tile::template kFewerRows<0>, Tile::template kFewerRows<1>,
                            Tile::template kFewerRows<2>, Tile::template kFewerRows<3>}},
    .threads = Tile::kThreads,
    .shared_bytes = sizeof(typename Tile::SharedMemory),
    .band_rows = Tile::kRowsPerBand,
    .is_bfloat16 = Activations::kIsBfloat16,
};

}  // namespace longtail::quant
