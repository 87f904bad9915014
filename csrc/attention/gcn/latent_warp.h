// One wave's two matrix products in latent attention, and its tile sizes.
//
// The latent dims are divided as in prefill_warp.h. The rotary ones come to one word for
// each lane of a team. The LDS holds each key once, so values are interleaved as they are used.
#pragma once

#include "attention/gcn/prefill_warp.h"

namespace longtail::attention::prefill {

// Empty rows cost dot products, and many models have 16 heads or fewer on a card.
struct LatentTiling {
  using Team = attention::Team<kMaxLatentSize, 32, 4>;
  static constexpr int kThreads = 2 * arch::kWarpSize;
  static constexpr int kRows = kThreads / Team::kLanes * Team::kOutputRows;
  static constexpr int kKeys = Team::kKeysPerRound;
  static constexpr int kLatentChunks = kMaxLatentSize / kHalvesPerChunk;
  static constexpr int kChunks = kLatentChunks + kMaxRotarySize / kHalvesPerChunk;
  static constexpr int kThreadsPerKey = kThreads / kKeys, kAdjacentKeys = 1;

  struct SharedMemory {
    Half8 keys[kKeys][kChunks];
    Destination destination;
  };

  static_assert(kMaxRotarySize == 2 * Team::kLanes && kKeys % kKeysPerGroup == 0);
  // Blocks enough for a wave on each SIMD must fit.
  static_assert(2 * sizeof(SharedMemory) <= arch::kMaxSharedBytes);
};

class LatentWarp : public WarpTile<LatentTiling> {
  using Tile = LatentTiling;
  using Team = Tile::Team;
  using Shared = Tile::SharedMemory;

 public:
  struct Query {
    Team::Query latent;
    Half2 rotary[kOutputRows];
  };

  LT_DEVICE explicit LatentWarp(unsigned thread) : WarpTile(thread) {}

  template <class Read>
  LT_DEVICE void keep_query(Query& query, Shared& /*shared*/, Read read) const {
    read_queries(query.latent, first_row(), read);
    LT_UNROLL
    for (int slot = 0; slot < kOutputRows; ++slot) {
      const Half8 chunk = read(first_row() + row_in(slot), rotary_chunk());
      query.rotary[slot] = 0;
      LT_UNROLL
      for (unsigned word = 0; word < kWordsPerChunk; ++word) {
        query.rotary[slot] |= word == lane_ % kWordsPerChunk ? word_of(chunk, word) : 0;
      }
    }
  }

  // scores = queries * keys^T
  LT_DEVICE void multiply_keys(const Query& query, const Shared& shared, Scores& scores) const {
    Half2 rotary[kPairsPerRound][2];
    LT_UNROLL
    for (int key = 0; key < kKeys; ++key) {
      const Half8& chunk = shared.keys[2 * pair_in(key / 2) + key % 2][rotary_chunk()];
      rotary[key / 2][key % 2] =
          arch::load_shared(reinterpret_cast<const Half2*>(&chunk) + lane_ % kWordsPerChunk);
    }
    RoundProducts products[kScoreFragments];
    multiply_rounds_of_keys<kLoadLead>(
        query.latent, [&](int, int pair, int span) { return read_pair(shared, pair, span); }, products,
        [&](int, int pair, int index, int slot) {
          return arch::dot_halves(query.rotary[slot], rotary[pair][index], 0);
        });
    sum_products(products, scores);
  }

  // outputs += weights * values
  LT_DEVICE void multiply_values(const Scores& weights, const Shared& shared, Outputs& outputs) const {
    multiply_rounds_of_values<kLoadLead>(
        weights, [&](int, int pair, int span) { return ToInterleave{read_pair(shared, pair, span)}; },
        outputs);
  }

 private:
  // Interleaving at the load would wait for it.
  struct ToInterleave {
    ChunkPair keys;
    LT_DEVICE operator ChunkPair() const { return interleave(keys.first, keys.second); }
  };

  LT_DEVICE int rotary_chunk() const { return Tile::kLatentChunks + lane_ / kWordsPerChunk; }
  LT_DEVICE ChunkPair read_pair(const Shared& shared, int slot, int span) const {
    const int key = 2 * pair_in(slot), chunk = chunk_of(span);
    return load_shared_pair(&shared.keys[key][chunk], &shared.keys[key + 1][chunk]);
  }
};

}  // namespace longtail::attention::prefill
