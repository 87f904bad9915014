// Volta's tilings, and which of them suits each number of rows.
#pragma once

#include <vector>

#include "quant/variant.h"

namespace longtail::quant {

// Few rows are bound by bandwidth: narrow blocks, so that there are many, with
// eight warps that each keep 1 or 2 KB of weights in flight.
template <class Format>
struct Rows8 {
  static constexpr const char* kName = "rows8";
  static constexpr TileSizes kSizes{
      .rows = 8,
      .team_lanes = mma884::kLanes,
      .teams_along = 8,
      .steps_per_team = 4 / Format::kPieces,
      .resident_blocks = 2,
  };
};

// For a short inner dimension: each warp takes all of it, for a panel of its own.
template <class Format>
struct Rows8Wide {
  static constexpr const char* kName = "rows8_wide";
  static constexpr TileSizes kSizes{
      .rows = 8,
      .team_lanes = mma884::kLanes,
      .teams_across = 4,
      .steps_per_team = 4 / Format::kPieces,
      .resident_blocks = 4,
  };
};

template <class Format>
struct Rows16 {
  static constexpr const char* kName = "rows16";
  static constexpr TileSizes kSizes{
      .rows = 16,
      .team_lanes = mma884::kLanes,
      .teams_along = 8,
      .steps_per_team = max_of(1, 2 / Format::kPieces),
      .resident_blocks = 2,
  };
};

template <class Format>
struct Rows32 {
  static constexpr const char* kName = "rows32";
  static constexpr TileSizes kSizes{
      .rows = 32,
      .team_lanes = mma884::kLanes,
      .teams_along = 8,
      .steps_per_team = max_of(1, 2 / Format::kPieces),
      .fewer_rows = {kHas4Bits<Format> ? 24 : 0},
  };
};

// Many rows are bound by the tensor cores, if each input fragment that is read
// from shared memory meets two panels. Wider weights leave registers for one.
template <class Format>
constexpr int kPanelsForManyRows = kHas4Bits<Format> ? 2 : 1;

template <class Format>
struct Rows64Wide {
  static constexpr const char* kName = "rows64_wide";
  static constexpr TileSizes kSizes{
      .rows = 64,
      .team_lanes = mma884::kLanes,
      .columns_per_lane = kPanelsForManyRows<Format>,
      .teams_across = 4,
      .steps_per_team = 2,
      .resident_blocks = 2,
      .fewer_rows = {kHas4Bits<Format> ? 16 : 0, 32},  // for an expert's last tile
  };
};

// For when there would be too few wide blocks to fill the card.
template <class Format>
struct Rows64Deep {
  static constexpr const char* kName = "rows64_deep";
  static constexpr TileSizes kSizes{
      .rows = 64,
      .team_lanes = mma884::kLanes,
      .columns_per_lane = kPanelsForManyRows<Format>,
      .teams_along = 8,
  };
};

// Each input that a block loads meets 128 columns, so that the L2 cache keeps up.
// Such blocks are too few to fill the card unless they split the inner dimension.
template <class Format>
struct Rows48Split {
  static constexpr const char* kName = "rows48_split";
  static constexpr TileSizes kSizes{
      .rows = 48,  // all that the registers hold
      .team_lanes = mma884::kLanes,
      .columns_per_lane = 2,
      .teams_across = 2,
      .teams_along = 4,
      .steps_per_team = 2,
      .fewer_rows = {16, 24, 32, 40},
      .min_split_inner = 1024,
  };
};

// Twice as wide: half the loads of inputs, but twice the splits.
template <class Format>
struct Rows56Split {
  static constexpr const char* kName = "rows56_split";
  static constexpr TileSizes kSizes{
      .rows = 56,  // all that the registers hold
      .team_lanes = mma884::kLanes,
      .columns_per_lane = 2,
      .teams_across = 4,
      .teams_along = 2,
      .steps_per_team = 2,
      .fewer_rows = {24, 32, 40, 48},
      .min_split_inner = 320,
  };
};

template <class Format>
std::vector<Variant> all_variants() {
  std::vector<Variant> variants{kTiled<Format, Rows8>,      kTiled<Format, Rows8Wide>,
                                kTiled<Format, Rows16>,     kTiled<Format, Rows32>,
                                kTiled<Format, Rows64Wide>, kTiled<Format, Rows64Deep>};
  if constexpr (kHas4Bits<Format>) {
    variants.insert(variants.end(), {kTiled<Format, Rows48Split>, kTiled<Format, Rows56Split>});
  }
  return variants;
}

// For a dense layer of over 16 rows: the first of these that fills the card, or else the fullest.
template <class Format>
Variant default_dense_4_bit(const MatmulParams& params, int multiprocessors) {
  const auto fill = [&](const Variant& variant) {
    return min_of(kFullPercent, variant.split_plan(params, multiprocessors).fill_percent);
  };
  const Variant wide = kTiled<Format, Rows64Wide>;
  const int needed = ceil_div(params.rows, kMaxBandRows) * kMaxBandRows;
  const int padding = ceil_div(params.rows, wide.tile.rows) * wide.tile.rows - needed;
  const bool has_pairs = wide.blocks(params) >= 2 * multiprocessors;  // two blocks fit on each
  if (has_pairs && fill(wide) == kFullPercent && padding <= needed / 5) return wide;
  const Variant first = kTiled<Format, Rows48Split>, second = kTiled<Format, Rows56Split>;
  const Variant split = fill(first) >= fill(second) ? first : second;
  return fill(split) >= kNarrowPercent ? split : kTiled<Format, Rows32>;
}

// `rows` counts those that meet one matrix.
template <class Format>
Variant default_variant(const MatmulParams& params, int rows, int multiprocessors) {
  const Variant wide = kTiled<Format, Rows64Wide>;
  if (are_short_experts(params, kTiled<Format, Rows8>)) {
    if (rows <= 8) return kTiled<Format, Rows8Wide>;
    if (kHas4Bits<Format> || rows > 32) return wide;
  }
  if (rows <= 8) return kTiled<Format, Rows8>;
  if (rows <= 16) return kTiled<Format, Rows16>;
  if constexpr (kHas4Bits<Format>) {
    if (params.routing.experts == 0) return default_dense_4_bit<Format>(params, multiprocessors);
  }
  if (rows <= 32) return kTiled<Format, Rows32>;
  return wide.blocks(params) >= 2 * multiprocessors ? wide : kTiled<Format, Rows64Deep>;
}

}  // namespace longtail::quant
