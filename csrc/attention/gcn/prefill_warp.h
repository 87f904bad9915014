// One prefill wave's two matrix products. Each team has rows of its own, and all
// read the same keys and values from the LDS.
#pragma once

#include "attention/gcn/prefill_traits.h"

namespace longtail::attention::prefill {

template <class Tile>
class WarpTile : public Tile::Team {
  using Team = typename Tile::Team;
  using Shared = typename Tile::SharedMemory;

 public:
  using typename Team::Outputs;
  using typename Team::Query;
  static constexpr int kRows = Tile::kRows, kKeys = Tile::kKeys;
  static constexpr int kScoreFragments = kKeys / Team::kKeysPerRound;
  using Scores = typename Team::ScoreFragment[kScoreFragments];

  LT_DEVICE explicit WarpTile(unsigned thread) : Team(thread) {}

  LT_DEVICE int held_row(int /*held*/) const { return first_row() + this->row_in(0); }
  LT_DEVICE int held_key(int round, int element) const { return 2 * pair_of(round, 0) + element; }
  LT_DEVICE int held_dim(int fragment, int element) const { return this->dim_of(fragment, element); }
  LT_DEVICE bool leads_row() const { return this->lane_ < Team::kOutputRows; }
  // A wave has its SIMD to itself, so skipping its products would help no other.
  LT_DEVICE static constexpr bool scores_any_of(int /*rows*/) { return true; }

  template <class Operation>
  LT_DEVICE static float reduce_over_row(float value, Operation combine) {
    return reduce_over_lanes<Team::kOutputRows, Team::kLanes>(value, combine);
  }

  template <class Read>
  LT_DEVICE void keep_query(Query& query, Shared& /*shared*/, Read read) const {
    this->read_queries(query, first_row(), read);
  }

  // scores = queries * keys^T
  LT_DEVICE void multiply_keys(const Query& query, const Shared& shared, Scores& scores) const {
    const auto read = [&](int round, int slot, int span) {
      const int key = 2 * pair_of(round, slot), chunk = this->chunk_of(span);
      return load_shared_pair(&shared.keys[key][chunk], &shared.keys[key + 1][chunk]);
    };
    typename Team::RoundProducts products[kScoreFragments];
    Team::template multiply_rounds_of_keys<kLoadLead>(query, read, products);
    Team::sum_products(products, scores);
  }

  // outputs += weights * values
  LT_DEVICE void multiply_values(const Scores& weights, const Shared& shared, Outputs& outputs) const {
    const auto read = [&](int round, int slot, int span) {
      const auto& pair = shared.values[pair_of(round, slot)];
      return load_shared_pair(&pair[0][this->chunk_of(span)], &pair[1][this->chunk_of(span)]);
    };
    Team::template multiply_rounds_of_values<kLoadLead>(weights, read, outputs);
  }

 protected:
  static constexpr int kLoadLead = 2;

  LT_DEVICE int first_row() const { return this->team_ * Team::kOutputRows; }
  LT_DEVICE int pair_of(int round, int slot) const {
    return round * Team::kPairsPerRound + this->pair_in(slot);
  }
};

}  // namespace longtail::attention::prefill
