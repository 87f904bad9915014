// Computes the ChunkTerms, which do not depend on the state, for all chunks at once.
//
// A block takes one chunk and one key head. Its warps multiply the keys by the keys and
// by the queries. Then each warp takes a value head, and each lane a token.
#pragma once

#include "gated_delta/tile.h"

namespace longtail::gated_delta::prepare {

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * mma884::kLanes;
constexpr float kLog2E = 1.4426950408889634f;
static_assert(kChunkTokens == mma884::kLanes && kChunkTokens == 2 * kSquare);

struct SharedMemory {
  Tile tile;
  // [j][i], with rows padded for distinct banks.
  Float4 key_products[kChunkTokens][kChunkTokens / 4 + 2];    // k_j.k_i
  Float4 query_products[kChunkTokens][kChunkTokens / 4 + 2];  // k_j.q_i
  float log2_decay[kWarps][kChunkTokens], beta[kWarps][kChunkTokens];
};

LT_ANYWHERE int blocks_per_key_head(const Params& params) {
  return ceil_div(params.group(), kWarps);
}

// The last sequence whose slots begin at or before `slot`.
LT_DEVICE int sequence_of(const Params& params, int slot) {
  int low = 0, high = params.sequences - 1;
  LT_NO_UNROLL
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (first_slot(middle, arch::load_constant(params.query_starts + middle, true)) <= slot) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// Each warp computes one quarter of both products.
LT_DEVICE void multiply_tile(SharedMemory& shared, unsigned thread) {
  const Square square(thread);
  const int warp = thread / mma884::kLanes;
  const int first_row = warp / 2 * kSquare, first_column = warp % 2 * kSquare;
  Fragment by_keys, by_queries;
  shared.tile.multiply_rows(
      [&](int vector) { return shared.tile.key(first_row + square.supplied_row(), vector); },
      first_column + square.supplied_column(), by_keys, by_queries);
  LT_UNROLL
  for (int held = 0; held < 2; ++held) {
    Float4 keys, queries;
    LT_UNROLL
    for (int column = 0; column < 4; ++column) {
      keys.at[column] = by_keys[Square::element(held, column)];
      queries.at[column] = by_queries[Square::element(held, column)];
    }
    const int row = first_row + square.held_row(held);
    const int quad = (first_column + square.first_held_column()) / 4;
    arch::store_shared(&shared.key_products[row][quad], keys);
    arch::store_shared(&shared.query_products[row][quad], queries);
  }
}

// One row of the inverse, by substitution in fp32: a series in powers of the matrix
// would cancel badly when keys repeat. The decay is left out, since it multiplies each
// element of the inverse as it does each element of the matrix. With keys of unit
// length and beta up to 2, no element exceeds 2.
LT_DEVICE void invert(const SharedMemory& shared, int warp, int token, float (&row)[kChunkTokens]) {
  LT_UNROLL
  for (int column = 0; column < kChunkTokens; ++column) row[column] = column == token;
  LT_UNROLL
  for (int known = kChunkTokens - 1; known > 0; --known) {
    const float weight = -row[known] * arch::load_shared(&shared.beta[warp][known]);
    LT_UNROLL
    for (int quad = 0; quad < kChunkTokens / 4; ++quad) {
      if (4 * quad >= known) continue;
      const Float4 products = arch::load_shared(&shared.key_products[known][quad]);
      LT_UNROLL
      for (int index = 0; index < 4; ++index) {
        if (4 * quad + index < known) row[4 * quad + index] += weight * products.at[index];
      }
    }
  }
}

LT_DEVICE Half8 pack_vector(const float (&x)[kVectorHalves]) {
  return {pack(x[0], x[1], x[2], x[3]), pack(x[4], x[5], x[6], x[7])};
}

// Every exponent is a sum over its own tokens. A difference of running sums would lose
// the weak decays that follow a strong one.
LT_DEVICE void write_terms(const SharedMemory& shared, int warp, int token, ChunkTerms& terms) {
  float row[kChunkTokens];
  invert(shared, warp, token, row);
  float up_to_token = 0, after_token = 0;
  LT_UNROLL
  for (int vector = kChunkVectors - 1; vector >= 0; --vector) {
    float inverse[kVectorHalves], scores[kVectorHalves];
    LT_UNROLL
    for (int index = kVectorHalves - 1; index >= 0; --index) {
      const int column = vector * kVectorHalves + index;
      const bool is_seen = column <= token;
      const float decay = is_seen ? arch::fast_exp2(up_to_token) : 0.0f;
      inverse[index] = decay * row[column];
      scores[index] =
          decay * arch::load_shared(&shared.query_products[column][token / 4].at[token % 4]);
      const float log2_decay = arch::load_shared(&shared.log2_decay[warp][column]);
      up_to_token += is_seen ? log2_decay : 0.0f;
      after_token += is_seen ? 0.0f : log2_decay;
    }
    arch::store_global(&terms.inverse[vector][token], pack_vector(inverse));
    arch::store_global(&terms.scores[vector][token], pack_vector(scores));
  }
  arch::store_global(&terms.beta[token], arch::load_shared(&shared.beta[warp][token]));
  arch::store_global(&terms.decay_from_start[token], arch::fast_exp2(up_to_token));
  arch::store_global(&terms.decay_to_end[token], arch::fast_exp2(after_token));
}

// Grid: chunk slots, key heads, blocks_per_key_head().
LT_KERNEL_RESIDENT(kThreads, 3) void gated_delta_prepare(Params params) {
  SharedMemory& shared = arch::shared_memory<SharedMemory>();
  const auto [slot, key_head, part] = arch::block_index();
  const int sequence = sequence_of(params, slot);
  const int start = arch::load_constant(params.query_starts + sequence, true);
  const int end = arch::load_constant(params.query_starts + sequence + 1, true);
  const int first = start + (slot - first_slot(sequence, start)) * kChunkTokens;
  if (first < start || first >= end) return;

  const unsigned thread = arch::thread_index();
  const int warp = thread / mma884::kLanes, token = thread % mma884::kLanes;
  const int member = part * kWarps + warp, head = key_head * params.group() + member;
  const bool has_head = member < params.group();

  TileLoader<kThreads> loader(thread);
  loader.fetch(params, key_head, first, end);
  // A missing token neither decays the state nor adds to it.
  const bool exists = has_head && first + token < end;
  const int64_t gate = int64_t(first + token) * params.value_heads + head;
  const float log_decay = arch::load_global(params.log_decay + gate, exists);
  const float beta = arch::load_global(params.beta + gate, exists);
  loader.store(shared.tile);
  arch::store_shared(&shared.log2_decay[warp][token], log_decay * kLog2E);
  arch::store_shared(&shared.beta[warp][token], beta);
  arch::block_barrier();  // the tile is ready

  multiply_tile(shared, thread);
  arch::block_barrier();  // the products are ready

  if (has_head) {
    write_terms(shared, warp, token, params.terms[int64_t(slot) * params.value_heads + head]);
  }
}

}  // namespace longtail::gated_delta::prepare
