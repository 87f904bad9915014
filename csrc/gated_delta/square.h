// The four products of an mma.m8n8k4, as one result of 16 rows by 16 columns.
#pragma once

#include "arch/arch.h"
#include "gated_delta/params.h"

namespace longtail::gated_delta {

constexpr int kSquare = 16;
constexpr int kFragmentSize = 8;
using Fragment = float[kFragmentSize];

// A lane holds two rows by four columns of the result. Rows and columns may stand for
// anything in any order. In this order a lane's columns are neighbours, and the lanes
// that are served together use distinct banks.
class Square {
 public:
  LT_DEVICE explicit Square(unsigned thread) : lane_(thread % mma884::kLanes) {}

  LT_DEVICE int supplied_row() const { return row_of(mma884::a_cell(lane_, 0).row); }
  LT_DEVICE int supplied_column() const {
    return column_of(mma884::b_cell(mma884::BOrder::kColumn, lane_, 0).column);
  }
  LT_DEVICE int held_row(int held) const { return row_of(mma884::c_cell(lane_, 0).row) + 4 * held; }
  LT_DEVICE int first_held_column() const { return column_of(mma884::c_cell(lane_, 0).column); }

  // The element of a fragment for one of the lane's rows and one of its columns.
  LT_DEVICE static constexpr int element(int held, int column) {
    return 4 * (column / 2) + 2 * held + column % 2;
  }

  LT_DEVICE int lane() const { return lane_; }
  LT_DEVICE int column_half() const { return mma884::product(lane_) >> 1; }

 private:
  LT_DEVICE int row_of(int row) const {
    return (row & 1) + 2 * (mma884::product(lane_) & 1) + 2 * (row & 6);
  }
  LT_DEVICE int column_of(int column) const {
    return (column & 1) + (column & 4) / 2 + 2 * (column & 2) + 8 * column_half();
  }

  const int lane_;
};

// sums += rows * columns^T, over four inner elements.
LT_DEVICE void multiply(Fragment& sums, Half4 row, Half4 column) {
  arch::mma_m8n8k4<mma884::BOrder::kColumn>(sums, row, column);
}

LT_DEVICE Half4 pack(float first, float second, float third, float fourth) {
  return {arch::pack_halves(first, second), arch::pack_halves(third, fourth)};
}

}  // namespace longtail::gated_delta
