// GCN's kernels and tilings, and which of them suits each number of rows.
#pragma once

#include <vector>

#include "quant/gcn/few_rows.h"
#include "quant/variant.h"

namespace longtail::quant {

// With 16 lanes to a team, a lane has two columns even in a block one panel wide.
// A read of the LDS takes as long as the eight dot products that it then feeds.
constexpr int kTeamLanes = 16;

// Every row costs dot products, so there is a tiling for each power of two. The
// blocks are narrow, so that there are many.
template <class Format, int rows>
struct Narrow {
  static constexpr TileSizes kSizes{
      .rows = rows,
      .team_lanes = kTeamLanes,
      .columns_per_lane = 2,
      .teams_along = 16,
      .steps_per_team = rows == 1 ? 2 / Format::kPieces : 1,
  };
};

template <class Format>
struct Rows1 : Narrow<Format, 1> {
  static constexpr const char* kName = "rows1";
};

template <class Format>
struct Rows2 : Narrow<Format, 2> {
  static constexpr const char* kName = "rows2";
};

template <class Format>
struct Rows4 : Narrow<Format, 4> {
  static constexpr const char* kName = "rows4";
};

template <class Format>
struct Rows8 : Narrow<Format, 8> {
  static constexpr const char* kName = "rows8";
};

// For a short inner dimension: a wave takes one step of it, for four panels.
template <int rows>
struct Wide {
  static constexpr TileSizes kSizes{
      .rows = rows,
      .team_lanes = kTeamLanes,
      .columns_per_lane = 2,
      .teams_across = 4,
      .teams_along = 4,
  };
};

template <class Format>
struct Rows1Wide : Wide<1> {
  static constexpr const char* kName = "rows1_wide";
};

template <class Format>
struct Rows4Wide : Wide<4> {
  static constexpr const char* kName = "rows4_wide";
};

template <class Format>
struct Rows16 {
  static constexpr const char* kName = "rows16";
  static constexpr TileSizes kSizes{
      .rows = 16,
      .team_lanes = kTeamLanes,
      .columns_per_lane = 2,
      .teams_across = 2,
      .teams_along = 8,
      .fewer_rows = {kHas4Bits<Format> ? 8 : 0},
  };
};

// Few enough registers for two waves on a SIMD, which cover for each other's waits.
// Only a card can say whether that pays, so only the timer chooses it.
template <class Format>
struct Rows16TwoWaves {
  static constexpr const char* kName = "rows16_two_waves";
  static constexpr TileSizes kSizes{
      .rows = 16,
      .team_lanes = kTeamLanes,
      .columns_per_lane = 2,
      .teams_across = 4,
      .teams_along = 4,
      .resident_blocks = 2,
      .min_split_inner = 512,
  };
};

// Dequantizing a weight once for 32 rows. Wider weights leave registers for two columns.
template <class Format>
struct Rows32 {
  static constexpr const char* kName = "rows32";
  static constexpr TileSizes kSizes{
      .rows = 32,
      .team_lanes = kTeamLanes,
      .columns_per_lane = kHas4Bits<Format> ? 3 : 2,
      .teams_across = 4,
      .teams_along = 4,
      .fewer_rows = {kHas4Bits<Format> ? 8 : 0, 16, 24},
      .min_split_inner = kHas4Bits<Format> ? 512 : 0,
  };
};

// fp16 weights have a kernel of their own for few rows.
struct FewRows1 {
  static constexpr const char* kName = "few_rows1";
  static constexpr FewRowSizes kSizes{.rows = 1, .columns_per_warp = 2, .loads = 2};
};

struct FewRows4 {
  static constexpr const char* kName = "few_rows4";
  static constexpr FewRowSizes kSizes{.rows = 4, .columns_per_warp = 4, .loads = 1};
};

struct FewRows8 {
  static constexpr const char* kName = "few_rows8";
  static constexpr FewRowSizes kSizes{.rows = 8, .columns_per_warp = 4, .loads = 1};
};

struct FewRows16 {
  static constexpr const char* kName = "few_rows16";
  static constexpr FewRowSizes kSizes{.rows = kMaxFewRows, .columns_per_warp = 4, .loads = 1};
};

template <class Shape, class Tile = FewRowTiling<Shape>>
constexpr Variant kFewRows{
    .format_name = Fp16::kName,
    .tiling_name = Shape::kName,
    .kernel_name = "few_row_matmul",
    .kernel = few_row_matmul<Tile>,
    .tile = {.rows = Tile::kRows, .columns = Tile::kColumns, .inner = Tile::kInnerPerIteration},
    .threads = Tile::kThreads,
    .shared_bytes = 0,
};

template <class Format>
std::vector<Variant> all_variants() {
  if constexpr (Format::kIsPacked) {
    return {kTiled<Format, Rows1>,  kTiled<Format, Rows1Wide>, kTiled<Format, Rows2>,
            kTiled<Format, Rows4>,  kTiled<Format, Rows4Wide>, kTiled<Format, Rows8>,
            kTiled<Format, Rows16>, kTiled<Format, Rows32>,    kTiled<Format, Rows16TwoWaves>};
  } else {
    return {kFewRows<FewRows1>,  kFewRows<FewRows4>,     kFewRows<FewRows8>,
            kFewRows<FewRows16>, kTiled<Format, Rows16>, kTiled<Format, Rows32>};
  }
}

// `rows` counts those that meet one matrix.
template <class Format>
Variant default_variant(const MatmulParams& params, int rows, int multiprocessors) {
  const Variant wide = kTiled<Format, Rows32>;
  if constexpr (Format::kIsPacked) {
    if (are_short_experts(params, kTiled<Format, Rows8>)) {
      if (rows <= 1) return kTiled<Format, Rows1Wide>;
      if (rows <= 8) return kTiled<Format, Rows4Wide>;
      if (kHas4Bits<Format>) return wide;
    }
    if (rows <= 1) return kTiled<Format, Rows1>;
    if (rows <= 2) return kTiled<Format, Rows2>;
    if (rows <= 4) return kTiled<Format, Rows4>;
    if (rows <= 8) return kTiled<Format, Rows8>;
  } else {
    if (rows <= 1) return kFewRows<FewRows1>;
    if (rows <= 4) return kFewRows<FewRows4>;
    if (rows <= 8) return kFewRows<FewRows8>;
    if (rows <= kMaxFewRows) return kFewRows<FewRows16>;
  }
  const bool wide_fills =
      kHas4Bits<Format> && params.routing.experts == 0
          ? wide.split_plan(params, multiprocessors).fill_percent >= kNarrowPercent
          : wide.blocks(params) >= 2 * multiprocessors;
  return rows > 16 && wide_fills ? wide : kTiled<Format, Rows16>;
}

}  // namespace longtail::quant
