// One decode warp's two matrix products, for 8 query rows.
//
// The four products of an mma.m8n8k4 each take a quarter of the dims. No key or
// value is then needed by two lanes, so they go from global memory straight to
// the tensor cores, in whole sectors.
#pragma once

#include "attention/pages.h"
#include "attention/volta/fragment.h"

namespace longtail::attention::decode {

constexpr int kRowsPerBlock = 8;
constexpr int kResidentBlocks = 8;
// Each block reads the cache for itself. Prefill reads it once, and skips its empty warps.
constexpr int kMaxRows = 2 * kRowsPerBlock;

constexpr int compiled_dims(int head_dims) { return head_dims; }

// A kernel also serves head sizes below `head_dims`: the rest reads as zero.
template <int head_dims, class Chunk>
class WarpTile : public MmaLayout {
  static constexpr int kProducts = 4;
  static constexpr int kChunks = head_dims / kHalvesPerChunk;
  static constexpr int kValueSpans = ceil_div(kChunks, 2 * kProducts);

 public:
  static constexpr int kRows = kRowsPerBlock;
  // A tile of keys and one of values are in flight, in at most 64 registers.
  static constexpr int kKeys = head_dims <= 128 ? 16 : 8;
  static constexpr int kScoreFragments = kKeys / 8;
  static constexpr int kOutputFragments = 2 * kValueSpans;
  static constexpr int kKeySpans = kChunks / kProducts;
  static_assert(kKeysPerGroup % kKeys == 0, "a tile must lie in one page");
  static_assert(kChunks % kProducts == 0);

  using Scores = Fragment[kScoreFragments];
  using Products = Scores;
  using Outputs = Fragment[kOutputFragments];
  using Query = Half8[kKeySpans];
  using Keys = Chunk[kScoreFragments][kKeySpans];
  using Values = Chunk[kKeys / 4][kValueSpans];

  LT_DEVICE explicit WarpTile(int lane) : lane_(lane) {}

  LT_DEVICE int held_row(int held) const { return mma884::c_cell(lane_, 2 * held).row; }
  LT_DEVICE int held_key(int fragment, int element) const {
    return 8 * fragment + mma884::c_cell(lane_, element).column;
  }
  LT_DEVICE int held_dim(int fragment, int element) const {
    const int column = mma884::c_cell(lane_, element).column;
    return output_dim(value_chunk(fragment / 2, column), fragment, column);
  }
  LT_DEVICE bool leads_row() const { return held_dim(0, 0) == 0; }

  template <class Operation>
  LT_DEVICE static float reduce_over_row(float value, Operation combine) {
    return combine(value, arch::shuffle_xor(value, kColumnPairBit));
  }

  // `read(row, chunk)` gives a chunk.
  template <class Read>
  LT_DEVICE void keep_query(Query& query, Read read) const {
    LT_UNROLL
    for (int span = 0; span < kKeySpans; ++span) {
      query[span] = read(mma884::a_cell(lane_, 0).row, key_chunk(span));
    }
  }

  // `read(key within the tile, chunk)` gives a chunk.
  template <class Read>
  LT_DEVICE void fetch_keys(Keys& keys, Read read) const {
    const int column = mma884::b_cell(mma884::BOrder::kColumn, lane_, 0).column;
    LT_UNROLL
    for (int fragment = 0; fragment < kScoreFragments; ++fragment) {
      LT_UNROLL
      for (int span = 0; span < kKeySpans; ++span) {
        keys[fragment][span] = read(8 * fragment + column, key_chunk(span));
      }
    }
  }

  template <class Read>
  LT_DEVICE void fetch_values(Values& values, Read read) const {
    const mma884::Cell cell = mma884::b_cell(mma884::BOrder::kRow, lane_, 0);
    LT_UNROLL
    for (int quad = 0; quad < kKeys / 4; ++quad) {
      LT_UNROLL
      for (int span = 0; span < kValueSpans; ++span) {
        values[quad][span] = read(4 * quad + cell.row, value_chunk(span, cell.column));
      }
    }
  }

  // products += queries * keys^T, each product over its own dims.
  LT_DEVICE static void multiply_keys(const PageReader<Chunk>& pages, const Query& query,
                                      const Keys& keys, Products& products) {
    LT_UNROLL
    for (int span = 0; span < kKeySpans; ++span) {
      LT_UNROLL
      for (int fragment = 0; fragment < kScoreFragments; ++fragment) {
        multiply_key_chunk(products[fragment], query[span], pages.to_halves(keys[fragment][span]));
      }
    }
  }

  // Leaves the whole dot products, bit for bit the same, in all four products.
  LT_DEVICE static void sum_products(const Products& products, Scores& scores) {
    LT_UNROLL
    for (int fragment = 0; fragment < kScoreFragments; ++fragment) {
      LT_UNROLL
      for (int element = 0; element < kFragmentSize; ++element) {
        float score = products[fragment][element];
        score += arch::shuffle_xor(score, 4);
        scores[fragment][element] = score + arch::shuffle_xor(score, 8);
      }
    }
  }

  // outputs += weights * values
  LT_DEVICE void multiply_values(const PageReader<Chunk>& pages, const Scores& weights,
                                 const Values& values, Outputs& outputs) const {
    LT_UNROLL
    for (int quad = 0; quad < kKeys / 4; ++quad) {
      const Half4 quad_weights = as_operand(lane_, weights[quad / 2], quad % 2);
      LT_UNROLL
      for (int span = 0; span < kValueSpans; ++span) {
        multiply_value_chunk(outputs, span, quad_weights, pages.to_halves(values[quad][span]));
      }
    }
  }

  // Nothing to do: each output is whole in one lane.
  LT_DEVICE static void finish(Outputs& /*outputs*/) {}

 private:
  // The chunk of a query or key that the lane supplies.
  LT_DEVICE int key_chunk(int span) const { return kProducts * span + mma884::product(lane_); }
  LT_DEVICE int value_chunk(int span, int column) const {
    return kProducts * (2 * span + (column >> 2)) + mma884::product(lane_);
  }

  const int lane_;
};

}  // namespace longtail::attention::decode
