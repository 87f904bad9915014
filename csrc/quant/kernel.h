// output = input * weights, for a dense layer or a layer's experts.
#pragma once

#include "quant/operands.h"
#include "quant/splits.h"

#ifdef LONGTAIL_FAMILY_GCN
#include "quant/gcn/warp_tile.h"
#else
#include "quant/volta/warp_tile.h"
#endif

namespace longtail::quant {

template <class Tile>
class MatrixTile;

// Ahead of the main loop, so that the end of a block does not wait for memory.
template <class Tile>
LT_DEVICE void stage_column_scales(const Weights& weights, int expert, int first_column,
                                   typename Tile::SharedMemory& shared) {
  LT_UNROLL
  for (int first = 0; first < Tile::kColumns; first += Tile::kThreads) {
    const unsigned column = first + arch::thread_index();
    if (column >= Tile::kColumns) return;
    Float2& pair = shared.column_scales[column / 2];
    arch::store_shared(column % 2 ? &pair.y : &pair.x,
                       load_column_scale(weights, expert, first_column + column));
  }
}

// Adds up the teams' sums for one band of rows, in a fixed order, and writes them.
template <class Tile>
LT_DEVICE void write_rows(const MatmulParams& params, const BlockRows& rows, int first_row,
                          int first_column, const typename Tile::SharedMemory& shared) {
  using Activations = typename Tile::Activations;
  constexpr int kPairs = Tile::kColumns / 2;
  LT_NO_UNROLL
  for (unsigned item = arch::thread_index(); item < Tile::kRowsPerBand * kPairs;
       item += Tile::kThreads) {
    const int row = item / kPairs, pair = item % kPairs, column = first_column + 2 * pair;
    const int output_row = rows.output_row(first_row + row);
    const bool exists = output_row >= 0 && column < params.weights.columns;
    Float2 sum{0, 0};
    LT_UNROLL
    for (int along = 0; along < Tile::kSumsAlong; ++along) {
      const Float2 part = arch::load_shared(&shared.sums[along].band[row][pair]);
      sum = {sum.x + part.x, sum.y + part.y};
    }
    if constexpr (kIsFp4<typename Tile::Format>) {
      const Float2 scales = arch::load_shared(&shared.column_scales[pair]);
      sum = {sum.x * scales.x, sum.y * scales.y};
    }
    if (Tile::kSplits && params.splits.sums) {
      arch::store_global(split_sum(params, arch::block_index().z, output_row, column), sum, exists);
      continue;
    }
    const auto finished = [&](float total, int ahead) {
      return rows.finished<Activations>(params, total, output_row, column + ahead, exists);
    };
    Half* output = params.output + int64_t(output_row) * params.output_stride + column;
    arch::store_global(reinterpret_cast<Half2*>(output),
                       Activations::pack(finished(sum.x, 0), finished(sum.y, 1)), exists);
  }
}

template <class Tile>
LT_DEVICE void multiply_tile(const MatmulParams& params, const BlockRows& rows, int first_column) {
  const Weights& weights = params.weights;
  const int begin = Tile::kSplits ? arch::block_index().z * params.splits.steps : 0;
  const int end =
      Tile::kSplits ? min_of(weights.steps(), begin + params.splits.steps) : weights.steps();
  const int inner_end = Tile::kSplits ? min_of(weights.inner, end * kStepSize) : weights.inner;
  auto& shared = arch::shared_memory<typename Tile::SharedMemory>();
  const TeamPlace<Tile> team(arch::thread_index());
  std::conditional_t<Tile::kUsesMatrixCores, MatrixTile<Tile>, WarpTile<Tile>> warp(team);

  ColumnReader<Tile> readers[Tile::kColumnsPerLane];
  PackedColumn<Tile> next[Tile::kColumnsPerLane];
  LT_UNROLL
  for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
    const unsigned run = team.first_column(index);
    readers[index] = {weights, rows.expert(), int(first_column / kPanelColumns + run / kPanelColumns),
                      int(run % kPanelColumns + warp.supplied_column())};
    next[index] = readers[index].fetch(weights, begin + team.first_step(), inner_end);
  }
  InputMover<Tile> inputs(params, rows, arch::thread_index());
  inputs.fetch(begin, inner_end);
  if constexpr (kIsFp4<typename Tile::Format>) {
    stage_column_scales<Tile>(weights, rows.expert(), first_column, shared);
  }

  // The next stage travels while this one is multiplied. With two buffers, one
  // barrier both publishes this stage's and frees the other.
  int buffer = 0;
  LT_NO_UNROLL
  for (int step = begin; step < end; step += Tile::kStepsPerStage, buffer ^= Tile::kInputBuffers - 1) {
    if constexpr (Tile::kInputBuffers == 1) arch::block_barrier();  // the one buffer is free
    inputs.store(shared.inputs[buffer]);
    arch::block_barrier();  // inputs are ready
    const int next_step = step + Tile::kStepsPerStage;
    inputs.fetch(next_step, inner_end);
    PackedColumn<Tile> current[Tile::kColumnsPerLane];
    LT_UNROLL
    for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
      current[index] = next[index];
      next[index] = readers[index].fetch(weights, next_step + team.first_step(), inner_end);
    }
    if constexpr (Tile::kUsesMatrixCores) MatrixTile<Tile>::keep_order();
    // A matrix instruction needs every lane, so there a team past the end supplies zeros.
    if (Tile::kUsesMatrixCores || step + team.first_step() < end) {
      for_each_chunk(weights, current, step, team.first_step(), [&](int chunk, const auto& operands) {
        warp.multiply(shared.inputs[buffer], chunk, operands);
      });
    }
    if constexpr (Tile::kUsesMatrixCores) MatrixTile<Tile>::keep_order();
  }

  // Found again, since the main loop has no registers to spare for them.
  const BlockRows own_rows(params, arch::block_index().x);
  LT_NO_UNROLL
  for (int band = 0; band < Tile::kBands; ++band) {
    arch::block_barrier();  // shared memory is free
    LT_UNROLL
    for (int constant = 0; constant < Tile::kBands; ++constant) {
      if (constant == band) warp.publish(constant, shared);  // registers take no other index
    }
    arch::block_barrier();  // sums are ready
    write_rows<Tile>(params, own_rows, Tile::kRowsPerBand * band, first_column, shared);
  }
}

// Runs the code for the fewest rows that hold the block's.
template <class Tile, int index = 0>
LT_DEVICE void multiply_rows(const MatmulParams& params, const BlockRows& rows, int first_column) {
  constexpr int kFewer = Tile::template kFewerRows<index>;
  if constexpr (kFewer == 0) {
    multiply_tile<Tile>(params, rows, first_column);
  } else if (rows.count() <= kFewer) {
    multiply_tile<typename Tile::template WithRows<kFewer>>(params, rows, first_column);
  } else {
    multiply_rows<Tile, index + 1>(params, rows, first_column);
  }
}

// Grid: (row tile, column tile, split).
template <class Tile>
LT_KERNEL_RESIDENT(Tile::kThreads, Tile::kResidentBlocks)
void weight_only_matmul(const MatmulParams params) {
  static_assert(kHasTable<Tile::kRows>);
  const BlockRows rows(params, arch::block_index().x);
  if (rows.count() <= 0) return;
  const int first_column = arch::block_index().y * Tile::kColumns;
  if (!rows.has_weights()) return write_zeros<Tile>(params, rows, first_column);
  multiply_rows<Tile>(params, rows, first_column);
}

}  // namespace longtail::quant
