// One lane's sums: every row of the tile, in its own columns.
#pragma once

#include "arch/dot.h"
#include "quant/traits.h"

namespace longtail::quant {

template <class Tile>
class WarpTile {
 public:
  LT_DEVICE explicit WarpTile(TeamPlace<Tile> team) : team_(team) {}

  // Within each of the team's runs of columns.
  LT_DEVICE int supplied_column() const { return team_.lane; }

  LT_DEVICE void multiply(const typename Tile::InputTile& inputs, int chunk,
                          const Half8 (&operands)[Tile::kColumnsPerLane]) {
    const auto multiply_row = [&](int row, Half8 input) {
      LT_UNROLL
      for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
        sums_[row][index] = dot_chunks(input, operands[index], sums_[row][index]);
      }
    };
    // With few rows, several waves share a SIMD and cover for each other.
    constexpr int kLoadLead = Tile::kRows <= 8 ? 0 : Tile::kResidentBlocks > 1 ? 1 : 4;
    for_each_loaded<Tile::kRows, kLoadLead>(
        [&](int row) { return arch::load_shared(&inputs[row][chunk]); }, multiply_row);
  }

  // Hands one band of sums to the block.
  LT_DEVICE void publish(int band, typename Tile::SharedMemory& shared) const {
    LT_UNROLL
    for (int row = 0; row < Tile::kRowsPerBand; ++row) {
      LT_UNROLL
      for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
        const unsigned column = team_.first_column(index) + team_.lane;
        Float2& pair = shared.sums[team_.along].band[row][column / 2];
        arch::store_shared(column % 2 ? &pair.y : &pair.x,
                           sums_[band * Tile::kRowsPerBand + row][index]);
      }
    }
  }

 private:
  const TeamPlace<Tile> team_;
  float sums_[Tile::kRows][Tile::kColumnsPerLane] = {};
};

}  // namespace longtail::quant
