// One decode wave's two matrix products, for 8 query rows.
//
// A team has a lane for each chunk of the dims, and the teams divide the keys. No
// key or value is then needed by two lanes, so they skip the LDS.
#pragma once

#include <bit>

#include "attention/gcn/team.h"
#include "attention/pages.h"

namespace longtail::attention::decode {

constexpr int kRowsPerBlock = 8;
// Registers allow one on each SIMD.
constexpr int kResidentBlocks = 4;
// A prefill block costs the dot products of all its rows, however few it has.
constexpr int kMaxRows = 64;

constexpr int compiled_dims(unsigned head_dims) { return std::bit_ceil(head_dims); }

// Registers hold a lane's chunk of so many pairs of keys, and of values.
constexpr int kMaxPairs = 4;

template <int head_dims, int lanes = head_dims / kHalvesPerChunk>
using TeamFor = Team<head_dims, lanes, kRowsPerBlock, min_of(lanes / kRowsPerBlock, kMaxPairs)>;

// A kernel also serves head sizes below `head_dims`: the rest reads as zero.
template <int head_dims, class Chunk>
class WarpTile : public TeamFor<head_dims> {
  using Team = TeamFor<head_dims>;

 public:
  using typename Team::Outputs;
  using typename Team::Query;
  static constexpr int kRows = kRowsPerBlock;
  static constexpr int kKeys = Team::kTeamsPerWarp * Team::kKeysPerRound;
  static constexpr int kScoreFragments = 1;
  static_assert(kKeysPerGroup % kKeys == 0, "a tile must lie in one page");

  using Scores = typename Team::ScoreFragment[kScoreFragments];
  using Products = typename Team::RoundProducts[kScoreFragments];
  using Keys = Chunk[Team::kPairsPerRound][2];
  using Values = Keys;

  LT_DEVICE explicit WarpTile(int lane) : Team(lane) {}

  LT_DEVICE int held_row(int /*held*/) const { return this->row_in(0); }
  LT_DEVICE int held_key(int /*fragment*/, int element) const { return key_of(0, element); }
  // After finish() the other teams hold copies, which are placed past the head's end.
  LT_DEVICE int held_dim(int fragment, int element) const {
    return this->team_ * head_dims + this->dim_of(fragment, element);
  }
  LT_DEVICE bool leads_row() const { return this->team_ == 0 && this->lane_ < kRows; }

  template <class Operation>
  LT_DEVICE static float reduce_over_row(float value, Operation combine) {
    value = reduce_over_lanes<kRows, kRows * Team::kPairsPerRound>(value, combine);
    return reduce_over_lanes<Team::kLanes, arch::kWarpSize>(value, combine);
  }

  template <class Read>
  LT_DEVICE void keep_query(Query& query, Read read) const {
    this->read_queries(query, 0, read);
  }

  // `read(key within the tile, chunk)` gives a chunk.
  template <class Read>
  LT_DEVICE void fetch_keys(Keys& keys, Read read) const {
    LT_UNROLL
    for (int index = 0; index < Team::kKeysPerRound; ++index) {
      keys[index / 2][index % 2] = read(key_of(index / 2, index % 2), this->chunk_of(0));
    }
  }

  template <class Read>
  LT_DEVICE void fetch_values(Values& values, Read read) const {
    fetch_keys(values, read);
  }

  LT_DEVICE static void multiply_keys(const PageReader<Chunk>& pages, const Query& query,
                                      const Keys& keys, Products& products) {
    const auto read = [&](int, int slot, int) {
      return ChunkPair{pages.to_halves(keys[slot][0]), pages.to_halves(keys[slot][1])};
    };
    Team::template multiply_rounds_of_keys<0>(query, read, products);
  }

  // outputs += weights * values, over the team's keys.
  LT_DEVICE void multiply_values(const PageReader<Chunk>& pages, const Scores& weights,
                                 const Values& values, Outputs& outputs) const {
    const auto read = [&](int, int slot, int) {
      return interleave(pages.to_halves(values[slot][0]), pages.to_halves(values[slot][1]));
    };
    Team::template multiply_rounds_of_values<0>(weights, read, outputs);
  }

  // Adds up the teams' outputs.
  LT_DEVICE static void finish(Outputs& outputs) {
    LT_UNROLL
    for (auto& fragment : outputs) {
      LT_UNROLL
      for (float& output : fragment) output = sum_over_lanes<Team::kLanes, arch::kWarpSize>(output);
    }
  }

 private:
  LT_DEVICE int key_of(int slot, int index) const {
    return this->team_ * Team::kKeysPerRound + 2 * this->pair_in(slot) + index;
  }
};

}  // namespace longtail::attention::decode
