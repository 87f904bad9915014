// Prefill's tile sizes for each head size on GCN, and the LDS they need.
#pragma once

#include <utility>

#include "attention/gcn/team.h"
#include "attention/prefill/splits.h"

namespace longtail::attention::prefill {

// A kernel also serves head sizes below `head_dims`: the rest reads as zero.
template <int head_dims, int lanes_per_team, int rows_per_team, int warps, int keys_per_tile>
struct Tiling {
  using Team = attention::Team<head_dims, lanes_per_team, rows_per_team>;
  static constexpr int kChunks = head_dims / kHalvesPerChunk;
  static constexpr int kThreads = warps * arch::kWarpSize;
  static constexpr int kRows = kThreads / lanes_per_team * rows_per_team;
  static constexpr int kKeys = keys_per_tile;
  // One thread moves both keys of a pair, so that it can interleave their values.
  static constexpr int kAdjacentKeys = 2;
  static constexpr int kThreadsPerKey = kThreads / (keys_per_tile / kAdjacentKeys);

  // Neighbouring lanes read neighbouring chunks, so no padding is needed.
  struct SharedMemory {
    Half8 keys[kKeys][kChunks];
    Half8 values[kKeys / 2][2][kChunks];  // interleaved: [pair][half of the dims][chunk]
    Destination destination;

    LT_DEVICE void store(int key, int chunk, const Half8 (&of_keys)[2], const Half8 (&of_values)[2]) {
      const ChunkPair pairs = interleave(of_values[0], of_values[1]);
      LT_UNROLL
      for (int index = 0; index < 2; ++index) {
        arch::store_shared(&keys[key + index][chunk], of_keys[index]);
        arch::store_shared(&values[key / 2][index][chunk], index ? pairs.second : pairs.first);
      }
    }
  };

  static_assert(keys_per_tile % kKeysPerGroup == 0 && keys_per_tile % Team::kKeysPerRound == 0);
  // Blocks enough for a wave on each SIMD must fit.
  static_assert(4 / warps * sizeof(SharedMemory) <= arch::kMaxSharedBytes);
};

// With four rows to a team, the LDS is busy for half the time of the dot products.
// A tile has about 2,048 of them, which keeps the loop in the instruction cache.
using HeadSizes = std::integer_sequence<int, 64, 80, 96, 128, 256, 512>;
template <int head_dims>
struct TilingFor;
template <>
struct TilingFor<64> : Tiling<64, 4, 4, 2, 32> {};
// Ten chunks divide between two lanes only, whose registers hold two rows.
template <>
struct TilingFor<80> : Tiling<80, 2, 2, 4, 32> {};
template <>
struct TilingFor<96> : Tiling<96, 4, 4, 2, 16> {};
template <>
struct TilingFor<128> : Tiling<128, 8, 4, 4, 32> {};
template <>
struct TilingFor<256> : Tiling<256, 16, 4, 4, 32> {};
template <>
struct TilingFor<512> : Tiling<512, 32, 4, 4, 16> {};

// Half the rows, for verifying drafts. Two blocks share a compute unit.
template <int head_dims>
struct FewRowTilingFor;
template <>
struct FewRowTilingFor<256> : Tiling<256, 16, 4, 2, 16> {};

}  // namespace longtail::attention::prefill
