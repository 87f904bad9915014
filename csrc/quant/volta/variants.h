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
  };
};

// Many rows are bound by the tensor cores, if each input fragment that is read
// from shared memory meets two panels. Wider weights leave registers for one.
template <class Format>
constexpr int kPanelsForManyRows = Format::kPieces == 1 ? 2 : 1;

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

template <class Format>
std::vector<Variant> all_variants() {
  return {kTiled<Format, Rows8>, kTiled<Format, Rows16>, kTiled<Format, Rows32>,
          kTiled<Format, Rows64Wide>, kTiled<Format, Rows64Deep>};
}

// `rows` counts those that meet one matrix.
template <class Format>
Variant default_variant(const MatmulParams& params, int rows, int multiprocessors) {
  if (rows <= 8) return kTiled<Format, Rows8>;
  if (rows <= 16) return kTiled<Format, Rows16>;
  if (rows <= 32) return kTiled<Format, Rows32>;
  const Variant wide = kTiled<Format, Rows64Wide>;
  return wide.blocks(params) >= 2 * multiprocessors ? wide : kTiled<Format, Rows64Deep>;
}

}  // namespace longtail::quant
