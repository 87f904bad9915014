// One prefill warp's two matrix products, for 16 query rows.
//
// The four products of an mma.m8n8k4 form a 16x16 square: bit 2 of a lane picks
// the half of the rows, and bit 3 the half of the columns.
#pragma once

#include "attention/volta/fragment.h"
#include "attention/volta/prefill_traits.h"

namespace longtail::attention::prefill {

template <class Tile>
class WarpTile : public MmaLayout {
  using Shared = typename Tile::SharedMemory;
  static constexpr int kColumnHalfBit = 8;

 public:
  static constexpr int kChunksPerSpan = 4;  // of one load of values
  static constexpr int kRows = Tile::kRows, kKeys = Tile::kKeys;
  static constexpr int kScoreFragments = kKeys / 16;
  static constexpr int kOutputFragments = 2 * Tile::kChunks / kChunksPerSpan;
  using Scores = Fragment[kScoreFragments];
  using Outputs = Fragment[kOutputFragments];

  LT_DEVICE explicit WarpTile(unsigned thread)
      : lane_(thread % mma884::kLanes),
        first_row_(thread / mma884::kLanes * kRowsPerWarp + 8 * (mma884::product(lane_) & 1)) {}

  LT_DEVICE int held_row(int held) const { return first_row_ + mma884::c_cell(lane_, 2 * held).row; }
  LT_DEVICE int held_key(int fragment, int element) const {
    return key_of(fragment, column_half(), mma884::c_cell(lane_, element).column);
  }
  LT_DEVICE int held_dim(int fragment, int element) const {
    const int column = mma884::c_cell(lane_, element).column;
    return output_dim(chunk_of(fragment / 2, column), fragment, column);
  }
  LT_DEVICE bool leads_row() const { return !(lane_ & (kColumnPairBit | kColumnHalfBit)); }
  // A warp with none of the tile's first `rows` leaves the pipes to the others.
  LT_DEVICE bool scores_any_of(int rows) const { return (first_row_ & -kRowsPerWarp) < rows; }

  template <class Operation>
  LT_DEVICE static float reduce_over_row(float value, Operation combine) {
    value = combine(value, arch::shuffle_xor(value, kColumnPairBit));
    return combine(value, arch::shuffle_xor(value, kColumnHalfBit));
  }

  // The part of the lane's query row that stays in registers.
  using Query = Half8[Tile::kQueryChunksInRegisters];

  // `read(row, chunk)` gives a chunk. A barrier must come before multiply_keys().
  template <class Read>
  LT_DEVICE void keep_query(Query& query, Shared& shared, Read read) const {
    LT_UNROLL
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const Half8 value = read(supplied_row(), chunk);
      if (chunk < Tile::kQueryChunksInRegisters) {
        query[chunk] = value;
      } else if (column_half() == 0) {
        arch::store_shared(&shared.queries[shared_query_index(chunk)], value);
      }
    }
  }

  // scores += queries * keys^T
  LT_DEVICE void multiply_keys(const Query& query, const Shared& shared, Scores& scores) const {
    LT_UNROLL
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const Half8 queries = query_chunk(query, shared, chunk);
      LT_UNROLL
      for (int fragment = 0; fragment < kScoreFragments; ++fragment) {
        multiply_key_chunk(scores[fragment], queries, key_chunk(shared, fragment, chunk));
      }
    }
  }

  // outputs += weights * values
  LT_DEVICE void multiply_values(const Scores& weights, const Shared& shared, Outputs& outputs) const {
    const mma884::Cell cell = mma884::b_cell(mma884::BOrder::kRow, lane_, 0);
    const auto multiply_quad = [&](Half4 quad_weights, int key) {
      LT_UNROLL
      for (int span = 0; span < Tile::kChunks / kChunksPerSpan; ++span) {
        multiply_value_chunk(outputs, span, quad_weights,
                             arch::load_shared(&shared.values[key][chunk_of(span, cell.column)]));
      }
    };
    LT_UNROLL
    for (int fragment = 0; fragment < kScoreFragments; ++fragment) {
      LT_UNROLL
      for (int quad = 0; quad < 2; ++quad) {
        // Each column half has scored half of the keys, and needs them all.
        const Half4 own = as_operand(lane_, weights[fragment], quad);
        const Half4 other{arch::shuffle_xor(own.low, kColumnHalfBit),
                          arch::shuffle_xor(own.high, kColumnHalfBit)};
        multiply_quad(own, key_of(fragment, column_half(), 4 * quad + cell.row));
        multiply_quad(other, key_of(fragment, column_half() ^ 1, 4 * quad + cell.row));
      }
    }
  }

 protected:
  LT_DEVICE Half8 query_chunk(const Query& query, const Shared& shared, int chunk) const {
    return chunk < Tile::kQueryChunksInRegisters
               ? query[chunk]
               : arch::load_shared(&shared.queries[shared_query_index(chunk)]);
  }
  LT_DEVICE Half8 key_chunk(const Shared& shared, int fragment, int chunk) const {
    const int column = mma884::b_cell(mma884::BOrder::kColumn, lane_, 0).column;
    return arch::load_shared(&shared.keys[key_of(fragment, column_half(), column)][chunk]);
  }

  LT_DEVICE int supplied_row() const { return first_row_ + mma884::a_cell(lane_, 0).row; }
  LT_DEVICE int column_half() const { return mma884::product(lane_) >> 1; }

  // Columns may stand for keys and dims in any order. In this one, half a warp
  // reads distinct banks.
  LT_DEVICE static int key_of(int fragment, int half, int column) {
    return 16 * fragment + 2 * (column & 4) + 4 * half + (column & 3);
  }
  LT_DEVICE int chunk_of(int span, int column) const {
    return kChunksPerSpan * span + 2 * (column >> 2) + column_half();
  }

  // Bits 2 and 3 of the row trade places, again for distinct banks.
  LT_DEVICE static int row_place(int row) { return (row & ~12) | (row & 4) << 1 | (row & 8) >> 1; }
  LT_DEVICE int shared_query_index(int chunk) const {
    return (chunk - Tile::kQueryChunksInRegisters) * kRows + row_place(supplied_row());
  }

  const int lane_, first_row_;
};

}  // namespace longtail::attention::prefill
