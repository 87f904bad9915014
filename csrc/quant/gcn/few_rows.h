// output = input * fp16 weights, for so few rows that bandwidth is the limit.
//
// Unpacked weights are contiguous along the inner dimension, so a wave's lanes
// divide that, and each of its loads is one contiguous kilobyte. Inputs come
// through the cache.
#pragma once

#include "arch/dot.h"
#include "quant/activations.h"
#include "quant/routes.h"

namespace longtail::quant {

struct FewRowSizes {
  int rows;
  int columns_per_warp;
  int loads;  // of each of a wave's columns, in flight at once
};

template <class Shape>
struct FewRowTiling {
  static constexpr int kRows = Shape::kSizes.rows;
  static constexpr int kColumnsPerWarp = Shape::kSizes.columns_per_warp;
  static constexpr int kLoads = Shape::kSizes.loads;
  static constexpr int kWarps = 4;
  static constexpr int kThreads = kWarps * arch::kWarpSize, kColumns = kWarps * kColumnsPerWarp;
  static constexpr int kInnerPerIteration = kLoads * arch::kWarpSize * kHalvesPerChunk;
  static_assert(kRows * kColumnsPerWarp <= arch::kWarpSize, "a lane writes one output");
};

// Grid: (row tile, column tile).
template <class Tile>
LT_KERNEL(Tile::kThreads)
void few_row_matmul(const MatmulParams params) {
  static_assert(kHasTable<Tile::kRows>);
  constexpr int kColumns = Tile::kColumnsPerWarp;
  const BlockRows rows(params, arch::block_index().x);
  if (rows.count() <= 0) return;
  if (!rows.has_weights()) {
    return write_zeros<Tile>(params, rows, arch::block_index().y * Tile::kColumns);
  }
  const Weights& weights = params.weights;
  const unsigned thread = arch::thread_index();
  const int lane = thread % arch::kWarpSize;
  const int first_column =
      arch::block_index().y * Tile::kColumns + thread / arch::kWarpSize * kColumns;
  if (first_column >= weights.columns) return;

  const int chunks = weights.inner / kHalvesPerChunk;
  const Half8* first_weight =
      weights.data + (int64_t(rows.expert()) * weights.columns + first_column) * chunks;
  int sources[Tile::kRows];
  LT_UNROLL
  for (int row = 0; row < Tile::kRows; ++row) sources[row] = rows.input_row(row);

  float sums[Tile::kRows][kColumns] = {};
  LT_NO_UNROLL
  for (int first_chunk = 0; first_chunk < chunks; first_chunk += Tile::kLoads * arch::kWarpSize) {
    Half8 operands[Tile::kLoads][kColumns], inputs[Tile::kLoads][Tile::kRows];
    LT_UNROLL
    for (int load = 0; load < Tile::kLoads; ++load) {
      const int chunk = first_chunk + load * arch::kWarpSize + lane;
      LT_UNROLL
      for (int column = 0; column < kColumns; ++column) {
        operands[load][column] =
            arch::load_global(first_weight + (int64_t(column) * chunks + chunk),
                              chunk < chunks && first_column + column < weights.columns);
      }
      LT_UNROLL
      for (int row = 0; row < Tile::kRows; ++row) {
        const Half* input = params.input + int64_t(sources[row]) * params.input_stride;
        inputs[load][row] = arch::load_global(reinterpret_cast<const Half8*>(input) + chunk,
                                              chunk < chunks && sources[row] >= 0);
      }
    }
    arch::keep_order();
    LT_UNROLL
    for (int load = 0; load < Tile::kLoads; ++load) {
      LT_UNROLL
      for (int row = 0; row < Tile::kRows; ++row) {
        LT_UNROLL
        for (int column = 0; column < kColumns; ++column) {
          sums[row][column] = dot_chunks(inputs[load][row], operands[load][column], sums[row][column]);
        }
      }
    }
  }

  float own = 0;
  LT_UNROLL
  for (int item = 0; item < Tile::kRows * kColumns; ++item) {
    const float total = sum_over_lanes<1, arch::kWarpSize>(sums[item / kColumns][item % kColumns]);
    if (item == lane) own = total;
  }
  const int row = lane / kColumns, column = first_column + lane % kColumns;
  const int output_row = rows.output_row(row);
  const bool exists = row < Tile::kRows && output_row >= 0 && column < weights.columns;
  const float total = rows.finished<Float16>(params, own, output_row, column, exists);
  const Half2 result = Float16::pack(total, 0);
  arch::store_global(params.output + int64_t(output_row) * params.output_stride + column,
                     Half{uint16_t(result)}, exists);
}

}  // namespace longtail::quant
