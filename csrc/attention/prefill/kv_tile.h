// Moves tiles of keys and values from the cache to shared memory.
//
// These chips have no asynchronous copy, so a tile is fetched into registers, the
// block computes meanwhile, and the registers are then stored.
#pragma once

#include "attention/pages.h"

namespace longtail::attention::prefill {

// In one pass, each thread moves some chunks of Tile::kAdjacentKeys keys.
template <class Tile, class Chunk>
class KvTileMover {
  static constexpr int kThreadsPerKey = Tile::kThreadsPerKey, kAdjacent = Tile::kAdjacentKeys;
  static constexpr int kKeysPerPass = Tile::kThreads / kThreadsPerKey * kAdjacent;
  static constexpr int kPasses = Tile::kKeys / kKeysPerPass;
  static constexpr int kChunksPerThread = ceil_div(Tile::kChunks, kThreadsPerKey);
  static_assert(Tile::kKeys % kKeysPerPass == 0 && kKeysPerGroup % kAdjacent == 0);

 public:
  LT_DEVICE KvTileMover(PageReader<Chunk> pages, unsigned thread)
      : pages_(pages), thread_(thread) {}

  struct Places {
    CachePlace of_pass[kPasses];
  };

  // Looks up the tile that starts at `first_key`, for a later fetch.
  LT_DEVICE Places locate(int first_key) const {
    Places places;
    LT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      places.of_pass[pass] = pages_.locate(first_key + key(pass));
    }
    return places;
  }

  // A thread's part of a tile of keys, or of values.
  using Chunks = Chunk[kPasses][kChunksPerThread][kAdjacent];

  // Keys and values together, in the mover's own registers.
  LT_DEVICE void fetch(const KvCache& cache, const Places& places, int first_key) {
    for_each_chunk([&](int pass, int turn, int ahead) {
      keys_[pass][turn][ahead] = read(cache.keys, places, first_key, pass, turn, ahead);
      values_[pass][turn][ahead] = read(cache.values, places, first_key, pass, turn, ahead);
    });
  }

  LT_DEVICE void store(typename Tile::SharedMemory& shared) const {
    LT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      LT_UNROLL
      for (int turn = 0; turn < kChunksPerThread; ++turn) {
        if (Tile::kChunks % kThreadsPerKey != 0 && chunk(turn) >= Tile::kChunks) continue;
        Half8 keys[kAdjacent], values[kAdjacent];
        LT_UNROLL
        for (int ahead = 0; ahead < kAdjacent; ++ahead) {
          keys[ahead] = pages_.to_halves(keys_[pass][turn][ahead]);
          values[ahead] = pages_.to_halves(values_[pass][turn][ahead]);
        }
        shared.store(key(pass), chunk(turn), keys, values);
      }
    }
  }

  // Keys or values alone.
  LT_DEVICE void fetch(const PagedTensor& source, const Places& places, int first_key,
                       Chunks& chunks) const {
    for_each_chunk([&](int pass, int turn, int ahead) {
      chunks[pass][turn][ahead] = read(source, places, first_key, pass, turn, ahead);
    });
  }

  // `address_of(key, chunk)` is in shared memory.
  template <class AddressOf>
  LT_DEVICE void store(const Chunks& chunks, AddressOf address_of) const {
    static_assert(Tile::kChunks % kThreadsPerKey == 0);
    for_each_chunk([&](int pass, int turn, int ahead) {
      arch::store_shared(address_of(key(pass) + ahead, chunk(turn)),
                         pages_.to_halves(chunks[pass][turn][ahead]));
    });
  }

 private:
  template <class Visit>
  LT_DEVICE static void for_each_chunk(Visit visit) {
    LT_UNROLL
    for (int pass = 0; pass < kPasses; ++pass) {
      LT_UNROLL
      for (int turn = 0; turn < kChunksPerThread; ++turn) {
        LT_UNROLL
        for (int ahead = 0; ahead < kAdjacent; ++ahead) visit(pass, turn, ahead);
      }
    }
  }

  LT_DEVICE Chunk read(const PagedTensor& source, const Places& places, int first_key, int pass,
                       int turn, int ahead) const {
    return pages_.read(source, places.of_pass[pass], first_key + key(pass), ahead, chunk(turn));
  }

  LT_DEVICE int key(int pass) const {
    return pass * kKeysPerPass + thread_ / kThreadsPerKey * kAdjacent;
  }
  LT_DEVICE int chunk(int turn) const { return turn * kThreadsPerKey + thread_ % kThreadsPerKey; }

  const PageReader<Chunk> pages_;
  const unsigned thread_;

  Chunks keys_, values_;
};

// Moves the keys alone, since they hold the values too.
template <class Tile, class Chunk>
class LatentTileMover : public KvTileMover<Tile, Chunk> {
  using Base = KvTileMover<Tile, Chunk>;

 public:
  LT_DEVICE LatentTileMover(PageReader<Chunk> pages, unsigned thread) : Base(pages, thread) {}

  LT_DEVICE void fetch(const KvCache& cache, const typename Base::Places& places, int first_key) {
    Base::fetch(cache.keys, places, first_key, moving_);
  }
  LT_DEVICE void store(typename Tile::SharedMemory& shared) const {
    Base::store(moving_, [&](int key, int chunk) { return &shared.keys[key][chunk]; });
  }

 private:
  typename Base::Chunks moving_;
};

}  // namespace longtail::attention::prefill
