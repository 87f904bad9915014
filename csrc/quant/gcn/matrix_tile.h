// One wave's sums, on the matrix cores. The instruction adds up the products of its four
// groups of lanes. Each group is a team with steps of its own, so the packed weights and
// the inputs are read just as they are for dot products.
#pragma once

#include "arch/matrix.h"
#include "quant/traits.h"

namespace longtail::quant {

template <class Tile>
class MatrixTile {
  static_assert(Tile::kTeamLanes == mma16::kSize && Tile::kTeamsPerSum == mma16::kGroups &&
                Tile::kRowsPerBand == mma16::kSize);

 public:
  LT_DEVICE explicit MatrixTile(TeamPlace<Tile> team) : team_(team) {}

  // For each side of a stage's products. Or the compiler would start the next stage's
  // loads after them, or wait for those loads before them.
  LT_DEVICE static void keep_order() { arch::keep_order(); }

  // Within each of the team's runs of columns.
  LT_DEVICE int supplied_column() const { return team_.lane; }

  LT_DEVICE void multiply(const typename Tile::InputTile& inputs, int chunk,
                          const Half8 (&operands)[Tile::kColumnsPerLane]) {
    constexpr bool kIsBfloat16 = Tile::Activations::kIsBfloat16;
    LT_UNROLL
    for (int band = 0; band < Tile::kBands; ++band) {
      const Half8 input = arch::load_shared(&inputs[mma16::kSize * band + team_.lane][chunk]);
      // In this order no instruction needs the result of the one before.
      LT_UNROLL
      for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
        arch::multiply_matrices<kIsBfloat16>(sums_[band][index], input.low, operands[index].low);
      }
      LT_UNROLL
      for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
        arch::multiply_matrices<kIsBfloat16>(sums_[band][index], input.high, operands[index].high);
      }
    }
  }

  // Hands one band of sums to the block.
  LT_DEVICE void publish(int band, typename Tile::SharedMemory& shared) const {
    const int lane = unsigned(arch::thread_index()) % mma16::kLanes;
    auto& rows = shared.sums[unsigned(team_.along) / mma16::kGroups].band;
    LT_UNROLL
    for (int index = 0; index < Tile::kColumnsPerLane; ++index) {
      LT_UNROLL
      for (int element = 0; element < mma16::kSumsPerLane; ++element) {
        const mma16::Cell cell = mma16::result_cell(arch::matrix_instruction(), lane, element);
        const unsigned column = team_.first_column(index) + cell.column;
        Float2& pair = rows[cell.row][column / 2];
        arch::store_shared(column % 2 ? &pair.y : &pair.x, sums_[band][index][element]);
      }
    }
  }

 private:
  const TeamPlace<Tile> team_;
  float sums_[Tile::kBands][Tile::kColumnsPerLane][mma16::kSumsPerLane] = {};
};

}  // namespace longtail::quant
