// How a block divides its work.
#pragma once

#include "arch/mma16.h"
#include "quant/activations.h"
#include "quant/formats.h"

namespace longtail::quant {

// The sums leave a block this many rows at a time, unless they are a matrix core's.
constexpr int kMaxBandRows = 8;

// A team is `team_lanes` lanes on neighbouring columns: on Volta, a warp.
struct TileSizes {
  int rows;
  int team_lanes;
  int columns_per_lane = 1;
  int teams_across = 1;     // side by side over the columns
  int teams_along = 1;      // one behind another along the inner dimension
  int steps_per_team = 1;   // in one stage
  int resident_blocks = 1;  // on a multiprocessor, which limits the registers
  // Rising, up to the first zero. A block with no more rows than one of these runs code
  // compiled for that many: branches round empty rows would part loads from products.
  int fewer_rows[kMaxFewerRows] = {};
  // If set, blocks may divide the inner dimension, into splits this long on average. It
  // keeps all that 32 rows load, the splits' sums included, under 2.4 times the weights.
  int min_split_inner = 0;
  bool uses_matrix_cores = false;  // AMD's or Hygon's
};

// Only fp4 has these. As a base class they cost the other formats nothing.
template <int columns>
struct ColumnScales {
  Float2 column_scales[columns / 2];
};
template <>
struct ColumnScales<0> {};

// `Shape` has kSizes. It is a type, so that its name is part of the kernel's in a profile.
template <class WeightFormat, class Shape, class ActivationType = Float16,
          int rows = Shape::kSizes.rows>
struct Tiling {
  using Format = WeightFormat;
  using Activations = ActivationType;
  static constexpr int kRows = rows;
  static constexpr int kTeamLanes = Shape::kSizes.team_lanes;
  static constexpr int kColumnsPerLane = Shape::kSizes.columns_per_lane;
  static constexpr int kTeamsAcross = Shape::kSizes.teams_across;
  static constexpr int kTeamsAlong = Shape::kSizes.teams_along;
  static constexpr int kStepsPerTeam = Shape::kSizes.steps_per_team;
  static constexpr int kResidentBlocks = Shape::kSizes.resident_blocks;
  static constexpr bool kSplits = Shape::kSizes.min_split_inner > 0;
  static constexpr bool kUsesMatrixCores = Shape::kSizes.uses_matrix_cores;
  // Neighbouring teams along the inner dimension, whose products one instruction adds up.
  static constexpr int kTeamsPerSum = kUsesMatrixCores ? mma16::kGroups : 1;
  static constexpr int kSumsAlong = kTeamsAlong / kTeamsPerSum;
  // A second buffer saves a barrier, but there would leave no room for a second block.
  static constexpr int kInputBuffers = kUsesMatrixCores ? 1 : 2;

  // Zero past the last.
  template <int index>
  static constexpr int kFewerRows = index < kMaxFewerRows ? Shape::kSizes.fewer_rows[index] : 0;
  template <int fewer>
  using WithRows = Tiling<Format, Shape, Activations, fewer>;

  static constexpr int kThreads = kTeamsAcross * kTeamsAlong * kTeamLanes;
  static constexpr int kColumns = kTeamsAcross * kColumnsPerLane * kTeamLanes;
  static constexpr int kStepsPerStage = kTeamsAlong * kStepsPerTeam;
  static constexpr int kChunksPerStage = kStepsPerStage * kChunksPerStep;
  static constexpr int kRowsPerBand = min_of(kRows, kUsesMatrixCores ? mma16::kSize : kMaxBandRows);
  static constexpr int kBands = kRows / kRowsPerBand;

  // The spare elements put the rows that are accessed together in different banks.
  using InputTile = Half8[kRows][kChunksPerStage + 1];
  static constexpr int kPairsPerRow = kColumns / 2 + 2;
  struct TeamSums {
    Float2 band[kRowsPerBand][kPairsPerRow];
    Float2 spare[16 - (kRowsPerBand * kPairsPerRow + 8) % 16];  // the next team is 16 banks on
  };
  struct SharedMemory : ColumnScales<kIsFp4<Format> ? kColumns : 0> {
    union {
      InputTile inputs[kInputBuffers];
      TeamSums sums[kSumsAlong];
    };
  };

  static_assert(kRows % kRowsPerBand == 0 && kColumns % kPanelColumns == 0);
  static_assert(kResidentBlocks * sizeof(SharedMemory) <= arch::kMaxSharedBytes);
};

// Where a thread's team stands in the block.
template <class Tile>
struct TeamPlace {
  static constexpr int kLanesPerSum = Tile::kTeamLanes * Tile::kTeamsPerSum;
  int lane, across, along;

  LT_DEVICE explicit TeamPlace(unsigned thread)
      : lane(thread % Tile::kTeamLanes),
        across(thread / kLanesPerSum % Tile::kTeamsAcross),
        along(thread / kLanesPerSum / Tile::kTeamsAcross * Tile::kTeamsPerSum +
              thread / Tile::kTeamLanes % Tile::kTeamsPerSum) {}

  // Of the team's `index`-th run of columns, within the block.
  LT_DEVICE int first_column(int index) const {
    return (across * Tile::kColumnsPerLane + index) * Tile::kTeamLanes;
  }
  // Within the stage.
  LT_DEVICE int first_step() const { return along * Tile::kStepsPerTeam; }
};

}  // namespace longtail::quant
