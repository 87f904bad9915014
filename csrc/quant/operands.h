// Fetches one stage of inputs and of weights into registers, ahead of their use.
#pragma once

#include "quant/routes.h"
#include "quant/traits.h"

namespace longtail::quant {

// The block's threads share the inputs out, and pass them on through shared memory.
template <class Tile>
class InputMover {
  static constexpr int kRowsPerPass = Tile::kThreads / Tile::kChunksPerStage;
  static constexpr int kPasses = ceil_div(Tile::kRows, kRowsPerPass);
  static_assert(Tile::kThreads % Tile::kChunksPerStage == 0);

 public:
  LT_DEVICE InputMover(const MatmulParams& params, const BlockRows& rows, unsigned thread)
      : params_(params),
        first_row_(thread / Tile::kChunksPerStage),
        chunk_(thread % Tile::kChunksPerStage) {
    LT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      sources_[pass] = is_spare(pass) ? -1 : rows.input_row(first_row_ + pass * kRowsPerPass);
    }
  }

  // Whatever lies past the last row, or from `inner_end` on, is zero.
  LT_DEVICE void fetch(int first_step, int inner_end) {
    const int offset = first_step * kStepSize + chunk_ * kHalvesPerChunk;
    LT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const Half* source = params_.input + offset + int64_t(sources_[pass]) * params_.input_stride;
      staged_[pass] = arch::load_global(reinterpret_cast<const Half8*>(source),
                                        sources_[pass] >= 0 && offset < inner_end);
    }
  }

  LT_DEVICE void store(typename Tile::InputTile& tile) const {
    LT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      if (is_spare(pass)) return;
      arch::store_shared(&tile[first_row_ + pass * kRowsPerPass][chunk_], staged_[pass]);
    }
  }

 private:
  LT_DEVICE bool is_spare(int pass) const {
    const int rows_left = Tile::kRows - pass * kRowsPerPass;
    return rows_left < kRowsPerPass && first_row_ >= rows_left;
  }

  const MatmulParams& params_;
  const int first_row_, chunk_;
  int sources_[kPasses];
  Half8 staged_[kPasses];
};

// One of a lane's columns, for its team's steps of one stage.
template <class Tile>
struct PackedColumn {
  Half8 pieces[Tile::kStepsPerTeam][Tile::Format::kPieces];
  // Set only at the first step, and where a group begins.
  Half scales[Tile::kStepsPerTeam];
  uint8_t zeros[Tile::kStepsPerTeam];
};

LT_DEVICE bool begins_group(const Weights& weights, int step) {
  return (step & ((1 << weights.group_shift) - 1)) == 0;
}

// Of fp4 weights. Zero past the last panel.
LT_DEVICE float load_column_scale(const Weights& weights, int expert, unsigned column) {
  const int panel = column / kPanelColumns;
  const unsigned first = unsigned(expert * weights.panels() + panel) * weights.scale_rows;
  const auto* scales = reinterpret_cast<const float*>(weights.scales + first * kPanelColumns);
  return arch::load_global(scales + column % kPanelColumns, panel < weights.panels());
}

// No two lanes need the same weight, so weights skip shared memory.
template <class Tile>
class ColumnReader {
  using Format = typename Tile::Format;

 public:
  ColumnReader() = default;
  LT_DEVICE ColumnReader(const Weights& weights, int expert, int panel, int column) {
    if constexpr (Format::kIsPacked) {
      // The op has checked that the scales, and so the panels, count in 32 bits.
      const unsigned index = expert * weights.panels() + panel;
      exists_ = panel < weights.panels();
      data_ = weights.data + uint64_t(index) * (weights.steps() * Format::kPieces * kPanelColumns) +
              column;
      first_group_ = index * weights.scale_rows * kPanelColumns + column;
      if constexpr (kIsFp4<Format>) first_group_ += kColumnScaleRows * kPanelColumns;
    } else {
      const int64_t index = int64_t(expert) * weights.columns + panel * kPanelColumns + column;
      exists_ = panel * kPanelColumns + column < weights.columns;
      data_ = weights.data + index * (weights.inner / kHalvesPerChunk);
    }
  }

  LT_DEVICE PackedColumn<Tile> fetch(const Weights& weights, int first_step, int inner_end) const {
    constexpr int kPieceStride = Format::kIsPacked ? kPanelColumns : 1;
    const Half8* first_piece = data_ + first_step * Format::kPieces * kPieceStride;
    PackedColumn<Tile> column{};
    LT_UNROLL
    for (int ahead = 0; ahead < Tile::kStepsPerTeam; ++ahead) {
      const int step = first_step + ahead;
      const auto exists = [&](int chunk) {
        return exists_ && step * kStepSize + chunk * kHalvesPerChunk < inner_end;
      };
      LT_UNROLL
      for (int piece = 0; piece < Format::kPieces; ++piece) {
        column.pieces[ahead][piece] =
            arch::load_global(first_piece + (ahead * Format::kPieces + piece) * kPieceStride,
                              exists(Format::kIsPacked ? 0 : piece));
      }
      if constexpr (Format::kIsPacked) {
        const unsigned group = first_group_ + (step >> weights.group_shift) * kPanelColumns;
        const bool is_new = exists(0) && (ahead == 0 || begins_group(weights, step));
        column.scales[ahead] = arch::load_global(weights.scales + group, is_new);
        if constexpr (Format::kSymmetricZero != 0) {
          column.zeros[ahead] = arch::load_global(weights.zeros + group, is_new && weights.zeros);
        }
      }
    }
    return column;
  }

 private:
  bool exists_;
  const Half8* data_;
  unsigned first_group_;
};

// Calls multiply(chunk within the stage, that chunk of each of the lane's columns as operands).
template <class Tile, class Multiply>
LT_DEVICE void for_each_chunk(const Weights& weights,
                              const PackedColumn<Tile> (&columns)[Tile::kColumnsPerLane],
                              int stage_step, int first_step, Multiply multiply) {
  using Format = typename Tile::Format;
  Half2 scales[Tile::kColumnsPerLane] = {};
  uint32_t zeros[Tile::kColumnsPerLane] = {};
  LT_UNROLL
  for (int step = 0; step < Tile::kStepsPerTeam; ++step) {
    LT_UNROLL
    for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
      if (step == 0 || begins_group(weights, stage_step + first_step + step)) {
        scales[index] = columns[index].scales[step].bits * (kIsFp4<Format> ? 1 : kBoth);
        zeros[index] = weights.zeros ? columns[index].zeros[step] : Format::kSymmetricZero;
      }
    }
    LT_UNROLL
    for (int chunk = 0; chunk < kChunksPerStep; ++chunk) {
      Half8 operands[Tile::kColumnsPerLane];
      LT_UNROLL
      for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
        Half2 scale = scales[index];
        if constexpr (kIsFp4<Format>) {
          scale = Fp4::scale_of(scale, weights.group_shift, stage_step + first_step + step, chunk);
        }
        operands[index] = Format::chunk(columns[index].pieces[step], chunk, zeros[index]);
        if constexpr (Format::kIsPacked) {
          operands[index] = Tile::Activations::template scaled<kIsFp4<Format>>(operands[index], scale);
        }
      }
      multiply((first_step + step) * kChunksPerStep + chunk, operands);
    }
  }
}

}  // namespace longtail::quant
