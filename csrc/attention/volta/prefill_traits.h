// Prefill's tile sizes for each head size on Volta, and the shared memory they need.
#pragma once

#include <utility>

#include "arch/arch.h"
#include "attention/prefill/splits.h"

namespace longtail::attention::prefill {

constexpr int kRowsPerWarp = 16;

// A kernel also serves head sizes below `head_dims`: the rest reads as zero.
template <int head_dims, int warps, int keys_per_tile, int query_dims_in_registers>
struct Tiling {
  static constexpr int kChunks = head_dims / kHalvesPerChunk;
  static constexpr int kThreads = warps * arch::kWarpSize;
  static constexpr int kRows = warps * kRowsPerWarp;
  static constexpr int kKeys = keys_per_tile;
  static constexpr int kQueryChunksInRegisters = query_dims_in_registers / kHalvesPerChunk;
  static constexpr int kQueryChunksInShared = kChunks - kQueryChunksInRegisters;
  // Eight neighbouring threads move 64 contiguous dims of one key.
  static constexpr int kThreadsPerKey = 8, kAdjacentKeys = 1;

  struct SharedMemory {
    // The spare chunks put the rows that are read together in different banks.
    Half8 keys[kKeys][kChunks + 1];
    Half8 values[kKeys][kChunks + 2];
    Half8 queries[max_of(1, kQueryChunksInShared * kRows)];  // [chunk][row]
    Destination destination;

    LT_DEVICE void store(int key, int chunk, const Half8 (&of_keys)[1], const Half8 (&of_values)[1]) {
      arch::store_shared(&keys[key][chunk], of_keys[0]);
      arch::store_shared(&values[key][chunk], of_values[0]);
    }
  };

  static_assert(head_dims % 32 == 0, "a warp's load of values covers 32 dims");
  static_assert(keys_per_tile % kKeysPerGroup == 0);
  static_assert(sizeof(SharedMemory) <= arch::kMaxSharedBytes);
};

using HeadSizes = std::integer_sequence<int, 64, 96, 128, 256, 512>;

// Registers set these sizes. At 256 dims the fp32 output takes half of them, so
// most of the query moves to shared memory. Wider heads are in wide_traits.h.
template <int head_dims>
struct TilingFor : Tiling<head_dims, 4, 32, head_dims> {};
template <>
struct TilingFor<64> : Tiling<64, 4, 64, 64> {};
template <>
struct TilingFor<256> : Tiling<256, 8, 32, 16> {};

}  // namespace longtail::attention::prefill
