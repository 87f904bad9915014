// A chunk's keys and queries in shared memory.
#pragma once

#include "gated_delta/square.h"

namespace longtail::gated_delta {

struct Tile {
  // The padding and place() put the rows that half a warp reads in distinct banks.
  Half8 keys[kChunkTokens][kHeadVectors + 1];
  Half8 queries[kChunkTokens][kHeadVectors + 1];

  LT_DEVICE static int place(int token) { return token ^ (token >> 2 & 2); }

  LT_DEVICE Half8 key(int token, int vector) const {
    return arch::load_shared(&keys[place(token)][vector]);
  }

  // Multiplies 16 rows by the keys and by the queries of 16 tokens. The lane supplies
  // `token`, and the row of which `row_vector(index)` gives a vector.
  template <class RowVector>
  LT_DEVICE void multiply_rows(RowVector row_vector, int token, Fragment& by_keys,
                               Fragment& by_queries) const {
    // Four independent sums, so that an mma need not wait for the one before it.
    Fragment sums[4] = {};
    LT_UNROLL
    for (int vector = 0; vector < kHeadVectors; ++vector) {
      const Half8 row = row_vector(vector);
      const Half8 key_vector = key(token, vector);
      const Half8 query_vector = arch::load_shared(&queries[place(token)][vector]);
      multiply(sums[0], row.low, key_vector.low);
      multiply(sums[1], row.high, key_vector.high);
      multiply(sums[2], row.low, query_vector.low);
      multiply(sums[3], row.high, query_vector.high);
    }
    LT_UNROLL
    for (int element = 0; element < kFragmentSize; ++element) {
      by_keys[element] = sums[0][element] + sums[1][element];
      by_queries[element] = sums[2][element] + sums[3][element];
    }
  }
};

// One thread's share of a tile, on its way from global memory.
template <int threads>
class TileLoader {
  static constexpr int kTokensPerPass = threads / kHeadVectors;
  static constexpr int kPasses = kChunkTokens / kTokensPerPass;
  static_assert(kPasses * threads == kChunkTokens * kHeadVectors);

 public:
  LT_DEVICE explicit TileLoader(unsigned thread)
      : token_(thread / kHeadVectors), vector_(thread % kHeadVectors) {}

  // Tokens from `end` on belong to another sequence, and are taken as zeros.
  LT_DEVICE void fetch(const Params& params, int key_head, int first, int end) {
    const Half* key = params.key.row(first + token_, key_head);
    const Half* query = params.query.row(first + token_, key_head);
    LT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const bool exists = first + token_ + pass * kTokensPerPass < end;
      keys_[pass] = arch::load_global(reinterpret_cast<const Half8*>(key) + vector_, exists);
      queries_[pass] = arch::load_global(reinterpret_cast<const Half8*>(query) + vector_, exists);
      key += kTokensPerPass * params.key.token_stride;
      query += kTokensPerPass * params.query.token_stride;
    }
  }

  LT_DEVICE void store(Tile& tile) const {
    LT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      const int place = Tile::place(token_ + pass * kTokensPerPass);
      arch::store_shared(&tile.keys[place][vector_], keys_[pass]);
      arch::store_shared(&tile.queries[place][vector_], queries_[pass]);
    }
  }

 private:
  const int token_, vector_;
  Half8 keys_[kPasses] = {}, queries_[kPasses] = {};
};

}  // namespace longtail::gated_delta
