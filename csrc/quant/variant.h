// One compiled kernel, and what launching it takes.
#pragma once

#include <string>

#include "quant/kernel.h"
#include "quant/launch.h"

namespace longtail::quant {

struct Variant {
  const char* format_name;
  const char* tiling_name;
  const char* kernel_name;
  void (*kernel)(MatmulParams);
  BlockTile tile;
  int threads;
  size_t shared_bytes;

  // Distinct within a library, such as "int4_rows8".
  std::string name() const { return std::string(format_name) + "_" + tiling_name; }

  int64_t blocks(const MatmulParams& params) const {
    return int64_t(ceil_div(params.rows, tile.rows)) *
           ceil_div(params.weights.columns, tile.columns);
  }
};

template <class Format, template <class> class Shape, class Tile = Tiling<Format, Shape<Format>>>
constexpr Variant kTiled{
    .format_name = Format::kName,
    .tiling_name = Shape<Format>::kName,
    .kernel_name = "weight_only_matmul",
    .kernel = weight_only_matmul<Tile>,
    .tile = {.rows = Tile::kRows,
             .columns = Tile::kColumns,
             .inner = Tile::kStepsPerStage * kStepSize},
    .threads = Tile::kThreads,
    .shared_bytes = sizeof(typename Tile::SharedMemory),
};

}  // namespace longtail::quant
