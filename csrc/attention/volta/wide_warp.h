// One warp's two matrix products, for heads whose outputs would not fit its registers.
//
// The warps divide the dims, and each has all 32 rows: eight for each of the four products
// of an mma.m8n8k4. They add up their scores through shared memory. Each thread then takes
// the softmax of four keys of one row, and the weights go back the same way.
#pragma once

#include "attention/volta/fragment.h"
#include "attention/volta/wide_traits.h"

namespace longtail::attention::prefill {

template <class Tile>
class WideWarp {
  using Shared = typename Tile::SharedMemory;
  static constexpr int kKeyChunks = Tile::kChunks / Tile::kWarps;         // the warp's
  static constexpr int kValueChunks = Tile::kValueChunks / Tile::kWarps;  // likewise
  static constexpr int kKeysPerThread = 4, kThreadsPerRow = Tile::kKeys / kKeysPerThread;
  static_assert(kKeyChunks * Tile::kWarps == Tile::kChunks);
  static_assert(Tile::kRows * kThreadsPerRow == Tile::kThreads);

 public:
  static constexpr int kRows = Tile::kRows, kKeys = Tile::kKeys;
  static constexpr int kHeldRows = 1, kOutputRows = 2;
  static constexpr int kScoreFragments = 1, kOutputFragments = kValueChunks;
  using Scores = float[kScoreFragments][kKeysPerThread];
  using Outputs = Fragment[kOutputFragments];
  using Query = Half8[kKeyChunks];

  LT_DEVICE explicit WideWarp(unsigned thread) : thread_(thread) {}

  LT_DEVICE int held_row(int /*held*/) const { return thread_ / kThreadsPerRow; }
  LT_DEVICE static constexpr int held_row_of(int /*element*/) { return 0; }
  LT_DEVICE int held_key(int /*fragment*/, int element) const {
    return kKeysPerThread * held_quad() + element;
  }
  LT_DEVICE static constexpr int output_row_of(int fragment, int element) {
    return MmaLayout::output_row_of(fragment, element);
  }
  LT_DEVICE int held_dim(int fragment, int element) const {
    const int column = mma884::c_cell(lane(), element).column;
    return output_dim(value_chunk(fragment / 2, column), fragment, column);
  }
  LT_DEVICE bool leads_row() const { return held_quad() == 0; }
  LT_DEVICE static constexpr bool scores_any_of(int /*rows*/) { return true; }

  template <class Operation>
  LT_DEVICE static float reduce_over_row(float value, Operation combine) {
    LT_UNROLL
    for (int bit = 1; bit < kThreadsPerRow; bit *= 2) {
      value = combine(value, arch::shuffle_xor(value, bit));
    }
    return value;
  }

  // For the whole block at once, as are both products.
  template <class Item>
  LT_DEVICE void spread_over_outputs(const Item (&held)[kHeldRows], Item (&spread)[kOutputRows]) const {
    static_assert(sizeof(Item) == sizeof(uint32_t));
    Item* const by_row = reinterpret_cast<Item*>(arch::shared_memory<Shared>().by_row);
    arch::store_shared(by_row + held_row(0), held[0]);
    arch::block_barrier();  // every row's item is there
    LT_UNROLL
    for (int index = 0; index < kOutputRows; ++index) {
      spread[index] = arch::load_shared(by_row + output_row(index));
    }
    arch::block_barrier();  // the items have been read
  }

  // `read(row, chunk)` gives a chunk.
  template <class Read>
  LT_DEVICE void keep_query(Query& query, Shared& /*shared*/, Read read) const {
    LT_UNROLL
    for (int chunk = 0; chunk < kKeyChunks; ++chunk) {
      query[chunk] = read(supplied_row(), warp() * kKeyChunks + chunk);
    }
  }

  // scores += queries * keys^T
  LT_DEVICE void multiply_keys(const Query& query, Shared& shared, Scores& scores) const {
    constexpr int kFragments = kKeys / 8;
    const int key = key_of(mma884::b_cell(mma884::BOrder::kColumn, lane(), 0).column);
    Fragment products[kFragments] = {};
    LT_UNROLL
    for (int chunk = 0; chunk < kKeyChunks; ++chunk) {
      LT_UNROLL
      for (int fragment = 0; fragment < kFragments; ++fragment) {
        multiply_key_chunk(
            products[fragment], query[chunk],
            arch::load_shared(&shared.keys[8 * fragment + key][warp() * kKeyChunks + chunk]));
      }
    }

    if constexpr (Tile::kProductsReplaceKeys) arch::block_barrier();  // the keys have been read
    const int own_quad = key_of(mma884::c_cell(lane(), 0).column) / kKeysPerThread;
    LT_UNROLL
    for (int fragment = 0; fragment < kFragments; ++fragment) {
      LT_UNROLL
      for (int index = 0; index < kOutputRows; ++index) {
        const float* of_row = products[fragment] + 2 * index;
        arch::store_shared(product_at(shared, warp(), output_row(index), 2 * fragment + own_quad),
                           Float4{{of_row[0], of_row[1], of_row[4], of_row[5]}});
      }
    }
    arch::block_barrier();  // every warp's products are there
    LT_UNROLL
    for (int part = 0; part < Tile::kWarps; ++part) {
      const Float4 four = arch::load_shared(product_at(shared, part, held_row(0), held_quad()));
      LT_UNROLL
      for (int index = 0; index < kKeysPerThread; ++index) scores[0][index] += four.items[index];
    }
  }

  // outputs += weights * values
  LT_DEVICE void multiply_values(const Scores& weights, Shared& shared, Outputs& outputs) const {
    Half8& own = shared.weights[held_quad() / 2][held_row(0)];
    arch::store_shared(reinterpret_cast<Half4*>(&own) + held_quad() % 2,
                       Half4{arch::pack_halves(weights[0][0], weights[0][1]),
                             arch::pack_halves(weights[0][2], weights[0][3])});
    arch::block_barrier();  // every row's weights are there
    const mma884::Cell cell = mma884::b_cell(mma884::BOrder::kRow, lane(), 0);
    LT_UNROLL
    for (int chunk = 0; chunk < kKeys / kHalvesPerChunk; ++chunk) {
      const Half8 of_row = arch::load_shared(&shared.weights[chunk][supplied_row()]);
      LT_UNROLL
      for (int quad = 0; quad < 2; ++quad) {
        const int key = kHalvesPerChunk * chunk + 4 * quad + cell.row;
        LT_UNROLL
        for (int span = 0; span < kValueChunks / 2; ++span) {
          multiply_value_chunk(outputs, span, quad ? of_row.high : of_row.low,
                               arch::load_shared(shared.value(key, value_chunk(span, cell.column))));
        }
      }
    }
  }

 private:
  LT_DEVICE int lane() const { return thread_ % mma884::kLanes; }
  LT_DEVICE int warp() const { return thread_ / mma884::kLanes; }
  LT_DEVICE int held_quad() const { return thread_ % kThreadsPerRow; }

  // The tile's row that a row of the lane's product stands for. In this order, neighbouring
  // lanes write their products and read their weights in distinct banks.
  LT_DEVICE int row_of(int row) const {
    const int product = mma884::product(lane());
    return (row & 1) | (product & 1) << 1 | (row & 6) << 1 | (product & 2) << 3;
  }
  LT_DEVICE int supplied_row() const { return row_of(mma884::a_cell(lane(), 0).row); }
  LT_DEVICE int output_row(int index) const { return row_of(mma884::c_cell(lane(), 2 * index).row); }

  // Bits 1 and 2 trade places, so that a lane's four columns stand for neighbouring keys.
  LT_DEVICE static int key_of(int column) { return (column & 1) | (column & 2) << 1 | (column & 4) >> 1; }
  LT_DEVICE int value_chunk(int span, int column) const {
    return warp() * kValueChunks + 2 * span + (column >> 2);
  }
  // Each row's items are turned, again for distinct banks.
  LT_DEVICE static Float4* product_at(Shared& shared, int warp, int row, int quad) {
    return &shared.products.of[warp][row][quad ^ 2 * (row & 3)];
  }

  const unsigned thread_;
};

using LatentWarp = WideWarp<LatentTiling>;

}  // namespace longtail::attention::prefill
