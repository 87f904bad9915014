// Both products of attention, by a team of neighbouring lanes that divide the dims.
//
// Each lane keeps its dims of all the team's queries and outputs in registers, so
// every key or value that it loads serves all those rows. Keys come in rounds,
// with as many (row, pair of keys) as the team has lanes. Each lane sums one of
// those, turns it into weights, and shares them. If a round has fewer `pairs`, to spare
// registers, the further lanes repeat the first ones' sums.
//
// Rows and pairs are in the order of arch/dot.h: slot 0 has the lane's own.
#pragma once

#include "arch/dot.h"
#include "attention/params.h"

namespace longtail::attention {

// One chunk of two keys' values, with each dim of the two in one word.
LT_DEVICE ChunkPair interleave(Half8 first, Half8 second) {
  const auto two_dims = [](Half2 a, Half2 b) -> Half4 {
    return {arch::permute_bytes(a, b, 0x5410), arch::permute_bytes(a, b, 0x7632)};
  };
  const auto four_dims = [&](Half4 a, Half4 b) -> Half8 {
    return {two_dims(a.low, b.low), two_dims(a.high, b.high)};
  };
  return {four_dims(first.low, second.low), four_dims(first.high, second.high)};
}

template <int head_dims, int lanes, int rows, int pairs = lanes / rows>
class Team {
 public:
  static constexpr int kLanes = lanes, kTeamsPerWarp = arch::kWarpSize / lanes;
  static constexpr int kPairsPerRound = pairs, kKeysPerRound = 2 * kPairsPerRound;
  static constexpr int kSpans = head_dims / kHalvesPerChunk / lanes;  // a lane's chunks of a row
  static_assert(lanes % (rows * pairs) == 0 && kSpans * lanes * kHalvesPerChunk == head_dims);

  static constexpr int kHeldRows = 1, kOutputRows = rows;
  static constexpr int kOutputFragments = rows * kSpans;
  using ScoreFragment = float[2];
  using OutputFragment = float[kHalvesPerChunk];
  using Outputs = OutputFragment[kOutputFragments];  // [row slot][span]
  using Query = Half8[rows][kSpans];
  // The lane's row times each key of a round, over some of the dims: [key of the pair][pair slot].
  using RoundProducts = float[2][kPairsPerRound];

  LT_DEVICE static constexpr int held_row_of(int /*element*/) { return 0; }
  LT_DEVICE static constexpr int output_row_of(int fragment, int /*element*/) {
    return fragment / kSpans;
  }
  template <class Item>
  LT_DEVICE static void spread_over_outputs(const Item (&held)[1], Item (&spread)[rows]) {
    share_own_item<1>(held[0], spread);
  }

  // Completes the dot products of the lane's own pairs.
  template <int rounds>
  LT_DEVICE static void sum_products(RoundProducts (&products)[rounds],
                                     ScoreFragment (&scores)[rounds]) {
    LT_UNROLL
    for (int round = 0; round < rounds; ++round) {
      scores[round][0] = sum_over_lanes<rows * pairs, lanes>(sum_own_item<rows>(products[round][0]));
      scores[round][1] = sum_over_lanes<rows * pairs, lanes>(sum_own_item<rows>(products[round][1]));
    }
  }

 protected:
  LT_DEVICE explicit Team(unsigned thread) : team_(thread / lanes), lane_(thread % lanes) {}

  LT_DEVICE int row_in(int slot) const { return slot ^ lane_ % rows; }
  LT_DEVICE int pair_in(int slot) const {
    // A needless remainder would cost registers on gfx90a.
    return slot ^ (rows * pairs == lanes ? lane_ / rows : lane_ / rows % pairs);
  }
  LT_DEVICE int chunk_of(int span) const { return span * lanes + lane_; }
  LT_DEVICE int dim_of(int fragment, int element) const {
    return chunk_of(fragment % kSpans) * kHalvesPerChunk + element;
  }

  // `read(row, chunk)` gives a chunk.
  template <class Read>
  LT_DEVICE void read_queries(Query& query, int first_row, Read read) const {
    LT_UNROLL
    for (int slot = 0; slot < rows; ++slot) {
      LT_UNROLL
      for (int span = 0; span < kSpans; ++span) {
        query[slot][span] = read(first_row + row_in(slot), chunk_of(span));
      }
    }
  }

  struct NoFurtherDims {
    LT_DEVICE float operator()(int, int, int, int) const { return 0; }
  };

  // `read(round, pair slot, span)` gives a chunk of each of the two keys.
  // `further(round, pair slot, key of the pair, row slot)` gives the product over any other dims.
  template <int lead, int rounds, class Read, class Further = NoFurtherDims>
  LT_DEVICE static void multiply_rounds_of_keys(const Query& query, Read read,
                                                RoundProducts (&products)[rounds],
                                                Further further = {}) {
    float parts[2][rows] = {};
    for_each_step<rounds, lead>(read, [&](int round, int pair, int span, ChunkPair keys) {
      LT_UNROLL
      for (int index = 0; index < 2; ++index) {
        LT_UNROLL
        for (int slot = 0; slot < rows; ++slot) {
          parts[index][slot] =
              dot_chunks(query[slot][span], index ? keys.second : keys.first,
                         span ? parts[index][slot] : further(round, pair, index, slot));
        }
      }
      if (span + 1 < kSpans) return;
      products[round][0][pair] = sum_own_item<1>(parts[0]);
      products[round][1][pair] = sum_own_item<1>(parts[1]);
    });
  }

  // outputs += weights * values. `read(round, pair slot, span)` gives interleaved values.
  template <int lead, int rounds, class Read>
  LT_DEVICE static void multiply_rounds_of_values(const ScoreFragment (&weights)[rounds], Read read,
                                                  Outputs& outputs) {
    Half2 of_pair[rounds][kPairsPerRound], of_row[rows];
    LT_UNROLL
    for (int round = 0; round < rounds; ++round) {
      share_own_item<rows>(arch::pack_halves(weights[round][0], weights[round][1]), of_pair[round]);
    }
    for_each_step<rounds, lead>(read, [&](int round, int pair, int span, ChunkPair values) {
      if (span == 0) share_own_item<1>(of_pair[round][pair], of_row);
      LT_UNROLL
      for (int dim = 0; dim < kHalvesPerChunk; ++dim) {
        const Half2 both =
            word_of(dim < kWordsPerChunk ? values.first : values.second, dim % kWordsPerChunk);
        LT_UNROLL
        for (int slot = 0; slot < rows; ++slot) {
          float& output = outputs[slot * kSpans + span][dim];
          output = arch::dot_halves(of_row[slot], both, output);
        }
      }
    });
  }

  const unsigned team_, lane_;

 private:
  template <int rounds, int lead, class Read, class Use>
  LT_DEVICE static void for_each_step(Read read, Use use) {
    constexpr int kPerRound = kPairsPerRound * kSpans;
    for_each_loaded<rounds * kPerRound, lead>(
        [&](int step) { return read(step / kPerRound, step % kPerRound / kSpans, step % kSpans); },
        [&](int step, ChunkPair chunks) {
          use(step / kPerRound, step % kPerRound / kSpans, step % kSpans, chunks);
        });
  }
};

}  // namespace longtail::attention
