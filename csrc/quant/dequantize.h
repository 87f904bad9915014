// Writes packed weights out as fp16 or bf16, for a library's GEMM.
#pragma once

#include "quant/operands.h"

namespace longtail::quant {

// A thread unpacks one step of one column, as it would to multiply it.
struct DequantizedPanel {
  static constexpr TileSizes kSizes{.rows = 1, .team_lanes = kPanelColumns, .teams_along = 8};
};

template <class Format>
struct DequantizeTiling : Tiling<Format, DequantizedPanel> {
  // The spare chunk puts neighbouring columns in different banks.
  using SharedMemory = Half8[kPanelColumns][DequantizeTiling::kChunksPerStage + 1];

  LT_ANYWHERE static int stages(const Weights& weights) {
    return ceil_div(weights.steps(), DequantizeTiling::kStepsPerStage);
  }
};

struct DequantizeParams {
  Half8* output;  // [column][inner]
  Weights weights;
};

// Grid: (each stage of each panel). Packed weights are contiguous across the
// columns and the output along them, so shared memory turns the tile.
template <class Tile, class Output>
LT_KERNEL(Tile::kThreads)
void dequantize(const DequantizeParams params) {
  const Weights& weights = params.weights;
  const unsigned block = arch::block_index().x, thread = arch::thread_index();
  const int panel = block / Tile::stages(weights);
  const int first_step = block % Tile::stages(weights) * Tile::kStepsPerStage;
  auto& shared = arch::shared_memory<typename Tile::SharedMemory>();

  const TeamPlace<Tile> team(thread);
  const ColumnReader<Tile> reader(weights, 0, panel, team.lane);
  const PackedColumn<Tile> packed[] = {
      reader.fetch(weights, first_step + team.first_step(), weights.inner)};
  // The library's sums would overflow fp16 if this scale were left until after them.
  constexpr bool kIsScaled = kIsFp4<typename Tile::Format>;
  const float scale = kIsScaled ? load_column_scale(weights, 0, panel * kPanelColumns + team.lane) : 1;
  for_each_chunk(weights, packed, first_step, team.first_step(), [&](int chunk, const auto& values) {
    const auto convert = [&](Half2 pair) {
      if (!kIsScaled && !Output::kIsBfloat16) return pair;
      return Output::pack(first_of(pair) * scale, second_of(pair) * scale);
    };
    arch::store_shared(&shared[team.lane][chunk], for_each_pair(values[0], convert));
  });
  arch::block_barrier();  // the tile is unpacked

  constexpr int kColumnsPerPass = Tile::kThreads / Tile::kChunksPerStage;
  const int chunks = weights.inner / kHalvesPerChunk, own = thread % Tile::kChunksPerStage;
  const int chunk = first_step * kChunksPerStep + own;
  LT_UNROLL
  for (int pass = 0; pass < kPanelColumns / kColumnsPerPass; ++pass) {
    const int in_panel = pass * kColumnsPerPass + thread / Tile::kChunksPerStage;
    const int column = panel * kPanelColumns + in_panel;
    arch::store_global(params.output + int64_t(column) * chunks + chunk,
                       arch::load_shared(&shared[in_panel][own]),
                       column < weights.columns && chunk < chunks);
  }
}

}  // namespace longtail::quant
