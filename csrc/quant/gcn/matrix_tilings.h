// The tilings for the matrix cores. Only a source that has a builtin for them includes this.
#pragma once

#include "quant/gcn/matrix_tile.h"
#include "quant/gcn/matrix_variants.h"

namespace longtail::quant {

// A wave has 32 columns and four steps. The more rows, the more of a block's four waves
// lie side by side, so that a stage of inputs is 16 KB in all three.
constexpr TileSizes matrix_sizes(TileSizes sizes) {
  sizes.columns_per_lane = 2;
  sizes.teams_across = sizes.rows / mma16::kSize;
  sizes.teams_along = 4 * mma16::kGroups / sizes.teams_across;
  sizes.resident_blocks = arch::kMatrixWavesPerSimd;
  sizes.uses_matrix_cores = true;
  return sizes;
}

template <class Format>
struct Matrix16 {
  static constexpr const char* kName = "matrix16";
  static constexpr TileSizes kSizes = matrix_sizes({.rows = 16, .team_lanes = mma16::kSize});
};

template <class Format>
struct Matrix32 {
  static constexpr const char* kName = "matrix32";
  static constexpr TileSizes kSizes =
      matrix_sizes({.rows = 32, .team_lanes = mma16::kSize, .min_split_inner = 1024});
};

template <class Format>
struct Matrix64 {
  static constexpr const char* kName = "matrix64";
  static constexpr TileSizes kSizes = matrix_sizes(
      {.rows = 64, .team_lanes = mma16::kSize, .fewer_rows = {16, 32, 48}, .min_split_inner = 512});
};

template <class Activations>
std::vector<Variant> compiled_matrix_variants(Format format) {
  if (arch::matrix_instruction() == mma16::Instruction::kNone) return {};
  return with_format(format, [](auto type) -> std::vector<Variant> {
    using Type = decltype(type);
    if constexpr (Type::kIsPacked) {
      return {kTiled<Type, Matrix16, Activations>, kTiled<Type, Matrix32, Activations>,
              kTiled<Type, Matrix64, Activations>};
    } else {
      return {};  // the libraries reach the matrix cores with these
    }
  });
}

}  // namespace longtail::quant
