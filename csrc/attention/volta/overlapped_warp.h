// One warp's two matrix products in the overlapped prefill.
//
// It scores 16 rows, as in prefill_warp.h. Four warps then trade their weights through
// shared memory, and each sums a quarter of the dims for all 64 rows. A fragment of
// values so serves four products where it served one.
#pragma once

#include "attention/volta/overlapped_traits.h"
#include "attention/volta/prefill_warp.h"

namespace longtail::attention::prefill {

template <class Tile>
class OverlappedWarp : public WarpTile<Tile> {
  using Base = WarpTile<Tile>;
  using Shared = typename Tile::SharedMemory;
  static constexpr int kTeamWarps = 4, kTeamRows = kTeamWarps * kRowsPerWarp;
  static constexpr int kSpans = Tile::kChunks / Base::kChunksPerSpan / kTeamWarps;  // the warp's

 public:
  using Base::kScoreFragments;
  using Base::kHeldRows;
  using typename Base::Outputs;  // [warp of the team that scored the rows][span][2]
  using typename Base::Query;
  using typename Base::Scores;
  static constexpr int kOutputRows = kTeamWarps * kHeldRows;

  LT_DEVICE OverlappedWarp(unsigned thread, Shared& shared)
      : Base(thread), warp_(thread / mma884::kLanes), shared_(shared) {}

  LT_DEVICE static constexpr int output_row_of(int fragment, int element) {
    return fragment / (2 * kSpans) * kHeldRows + Base::held_row_of(element);
  }
  LT_DEVICE int held_dim(int fragment, int element) const {
    const int column = mma884::c_cell(this->lane_, element).column;
    return output_dim(value_chunk(fragment / 2 % kSpans, column), fragment, column);
  }
  LT_DEVICE bool sums_any_of(int rows) const { return team() * kTeamRows < rows; }

  // A barrier must come between these two.
  template <class Item>
  LT_DEVICE void offer(const Item (&held)[kHeldRows]) const {
    struct alignas(2 * sizeof(Item)) Pair {
      Item first, second;
    };
    arch::store_shared(reinterpret_cast<Pair*>(&by_row(warp_ / 2)) + warp_ % 2, Pair{held[0], held[1]});
  }
  template <class Item>
  LT_DEVICE void collect(Item (&spread)[kOutputRows]) const {
    LT_UNROLL
    for (int pair = 0; pair < kTeamWarps / 2; ++pair) {
      const auto items = arch::load_shared(
          reinterpret_cast<const FourRows<Item>*>(&by_row(team() * kTeamWarps / 2 + pair)));
      LT_UNROLL
      for (int row = 0; row < 4; ++row) spread[4 * pair + row] = items.of_row[row];
    }
  }

  // For the whole block at once.
  template <class Item>
  LT_DEVICE void spread_over_outputs(const Item (&held)[kHeldRows], Item (&spread)[kOutputRows]) const {
    offer(held);
    arch::block_barrier();  // every row's item is there
    collect(spread);
    arch::block_barrier();  // the items have been read
  }

  // scores += queries * keys^T. The fragments take turns, since an mma waits for the
  // last one into the same accumulators.
  LT_DEVICE void multiply_keys(const Query& query, Scores& scores) const {
    LT_UNROLL
    for (int chunk = 0; chunk < Tile::kChunks; ++chunk) {
      const Half8 queries = this->query_chunk(query, shared_, chunk);
      Half8 keys[kScoreFragments];
      LT_UNROLL
      for (int fragment = 0; fragment < kScoreFragments; ++fragment) {
        keys[fragment] = this->key_chunk(shared_, fragment, chunk);
        arch::mma_m8n8k4<mma884::BOrder::kColumn>(scores[fragment], queries.low, keys[fragment].low);
      }
      LT_UNROLL
      for (int fragment = 0; fragment < kScoreFragments; ++fragment) {
        arch::mma_m8n8k4<mma884::BOrder::kColumn>(scores[fragment], queries.high, keys[fragment].high);
      }
    }
  }

  // A barrier must come before multiply_values().
  LT_DEVICE void offer_weights(const Scores& weights) const {
    const int own_chunk = Tile::place_of(this->held_key(0, 0)) / kHalvesPerChunk;
    LT_UNROLL
    for (int fragment = 0; fragment < kScoreFragments; fragment += 2) {
      LT_UNROLL
      for (int held = 0; held < kHeldRows; ++held) {
        const auto of_row = [&](const Fragment& each) -> Half4 {
          return {arch::pack_halves(each[2 * held], each[2 * held + 1]),
                  arch::pack_halves(each[2 * held + 4], each[2 * held + 5])};
        };
        arch::store_shared(
            &shared_.weights[2 * fragment + own_chunk][Base::row_place(this->held_row(held))],
            Half8{of_row(weights[fragment]), of_row(weights[fragment + 1])});
      }
    }
  }

  // outputs += weights * values
  LT_DEVICE void multiply_values(Outputs& outputs) const {
    const mma884::Cell cell = mma884::b_cell(mma884::BOrder::kRow, this->lane_, 0);
    const int first_place = team() * kTeamRows + Base::row_place(this->supplied_row() % kRowsPerWarp);
    LT_UNROLL
    for (int chunk = 0; chunk < Tile::kWeightChunks; ++chunk) {
      Half8 weights[kTeamWarps];
      LT_UNROLL
      for (int scorer = 0; scorer < kTeamWarps; ++scorer) {
        weights[scorer] = arch::load_shared(&shared_.weights[chunk][first_place + scorer * kRowsPerWarp]);
      }
      LT_UNROLL
      for (int quad = 0; quad < 2; ++quad) {
        const auto& of_key = shared_.values[kHalvesPerChunk * chunk + 4 * quad + cell.row];
        LT_UNROLL
        for (int span = 0; span < kSpans; ++span) {
          const Half8 values = arch::load_shared(&of_key[value_chunk(span, cell.column)]);
          LT_UNROLL
          for (int scorer = 0; scorer < kTeamWarps; ++scorer) {
            multiply_value_chunk(outputs, scorer * kSpans + span,
                                 quad ? weights[scorer].high : weights[scorer].low, values);
          }
        }
      }
    }
  }

 private:
  LT_DEVICE int team() const { return Tile::kRows == kTeamRows ? 0 : warp_ / kTeamWarps; }
  LT_DEVICE int value_chunk(int span, int column) const {
    return this->chunk_of(warp_ % kTeamWarps * kSpans + span, column);
  }
  // A lane's rows lie alike in every warp's 16.
  LT_DEVICE FourRows<float>& by_row(int pair_of_warps) const {
    const int row = this->held_row(0) % kRowsPerWarp;
    return shared_.by_row[pair_of_warps][row / 4 * 2 + row % 2];
  }

  const unsigned warp_;
  Shared& shared_;
};

}  // namespace longtail::attention::prefill
