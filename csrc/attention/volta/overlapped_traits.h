// The overlapped prefill's tile sizes, and the shared memory they need.
#pragma once

#include "attention/volta/prefill_traits.h"

namespace longtail::attention::prefill {

// What a lane's two rows in one fragment, and in the next, are given.
template <class Item>
struct alignas(4 * sizeof(Item)) FourRows {
  Item of_row[4];
};

template <int head_dims, int warps, int keys_per_tile, int query_dims_in_registers>
struct OverlappedTiling : Tiling<head_dims, warps, keys_per_tile, query_dims_in_registers> {
  using Base = Tiling<head_dims, warps, keys_per_tile, query_dims_in_registers>;
  // All of a thread's keys lie in one page.
  static constexpr int kAdjacentKeys = keys_per_tile * Base::kThreadsPerKey / Base::kThreads;
  // The eight keys that a lane scores, of every 32, make one chunk of a row of weights.
  static constexpr int kWeightChunks = keys_per_tile / kHalvesPerChunk;

  // Which weight of a row is the key's. Values are stored in that order too.
  LT_DEVICE static int place_of(int key) { return (key & ~30) | (key & 6) << 2 | (key & 24) >> 2; }

  struct SharedMemory {
    // The spare chunks put what is read or written together in different banks.
    Half8 keys[keys_per_tile][Base::kChunks + 1];
    Half8 values[keys_per_tile][Base::kChunks + 2];
    Half8 queries[max_of(1, Base::kQueryChunksInShared * Base::kRows)];  // [chunk][row]
    Half8 weights[kWeightChunks][Base::kRows + 2];
    FourRows<float> by_row[warps / 2][kRowsPerWarp / 2];
    Destination destination;
  };

  static_assert(keys_per_tile % 32 == 0);
  // Eight warps must be resident.
  static_assert(8 / warps * sizeof(SharedMemory) <= arch::kMaxSharedBytes);
};

// At 256 dims, registers hold the scores of only 32 keys, and shared memory only part of the query.
template <int head_dims>
struct OverlappedTilingFor;
template <>
struct OverlappedTilingFor<128> : OverlappedTiling<128, 4, 64, 128> {};
template <>
struct OverlappedTilingFor<256> : OverlappedTiling<256, 8, 32, 48> {};

}  // namespace longtail::attention::prefill
