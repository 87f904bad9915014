// Tile sizes for heads of 512 and for latent attention, and the shared memory they need.
#pragma once

#include "attention/prefill/splits.h"

namespace longtail::attention::prefill {

// A kernel also serves smaller sizes: the rest reads as zero.
template <int key_dims>
struct WideTilingOf {
  static constexpr int kWarps = 8, kThreads = kWarps * arch::kWarpSize;
  static constexpr int kRows = 32, kKeys = 32;
  static constexpr int kChunks = key_dims / kHalvesPerChunk;
  static constexpr int kValueChunks = kMaxHeadSize / kHalvesPerChunk;
  // Eight neighbouring threads move 64 contiguous dims of one key.
  static constexpr int kThreadsPerKey = 8, kAdjacentKeys = 1;

  // Each warp's products over its own dims, four keys to an item.
  struct Products {
    Float4 of[kWarps][kRows][kKeys / 4];
  };

  // The spare chunks, here and below, put what is read or written together in different banks.
  struct ForSoftmax {
    Half8 weights[kKeys / kHalvesPerChunk][kRows + 2];
    uint32_t by_row[kRows];
    Destination destination;
  };
};

struct WideTiling : WideTilingOf<kMaxHeadSize> {
  static constexpr bool kProductsReplaceKeys = true;

  struct SharedMemory : ForSoftmax {
    union {
      Half8 keys[kKeys][kChunks + 1];
      Products products;
    };
    Half8 values[kKeys][kChunks + 1];

    LT_DEVICE const Half8* value(int key, int chunk) const { return &values[key][chunk]; }
    LT_DEVICE void store(int key, int chunk, const Half8 (&of_keys)[1], const Half8 (&of_values)[1]) {
      arch::store_shared(&keys[key][chunk], of_keys[0]);
      arch::store_shared(&values[key][chunk], of_values[0]);
    }
  };
  static_assert(sizeof(SharedMemory) <= arch::kMaxSharedBytes);
};

struct LatentTiling : WideTilingOf<kMaxLatentSize + kMaxRotarySize> {
  static constexpr bool kProductsReplaceKeys = false;

  struct SharedMemory : ForSoftmax {
    Half8 keys[kKeys][kChunks + 1];
    Products products;

    LT_DEVICE const Half8* value(int key, int chunk) const { return &keys[key][chunk]; }
  };
  static_assert(kValueChunks * kHalvesPerChunk == kMaxLatentSize);
  static_assert(sizeof(SharedMemory) <= arch::kMaxSharedBytes);
};

}  // namespace longtail::attention::prefill
