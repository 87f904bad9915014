// The variants on the matrix cores, if the build has any, and which suits each shape.
#pragma once

#include <vector>

#include "quant/variant.h"

namespace longtail::quant {

// Up to this many rows, dot products waste less than a tile of 16 does.
constexpr int kMostRowsForDotProducts = 4;

// Each is in a source of its own, which is built only if the compiler has its builtin.
std::vector<Variant> float16_matrix_variants(Format format);
std::vector<Variant> bfloat16_matrix_variants(Format format);

// By rising rows, and so by rising columns.
inline std::vector<Variant> matrix_variants([[maybe_unused]] Format format,
                                            [[maybe_unused]] bool is_bfloat16) {
#ifdef LONGTAIL_HAS_FLOAT16_MATRIX
  if (!is_bfloat16) return float16_matrix_variants(format);
#endif
#ifdef LONGTAIL_HAS_BFLOAT16_MATRIX
  if (is_bfloat16) return bfloat16_matrix_variants(format);
#endif
  return {};
}

// `rows` counts those that meet one matrix. Only the matrix cores take bf16.
inline std::optional<Variant> default_matrix_variant(const MatmulParams& params, int rows,
                                                     int multiprocessors) {
  if (!params.is_bfloat16 && rows <= kMostRowsForDotProducts) return std::nullopt;
  const std::vector<Variant> variants = matrix_variants(params.weights.format, params.is_bfloat16);
  if (variants.empty()) return std::nullopt;
  if (are_short_experts(params, variants.front())) return variants.back();
  size_t index = 0;
  while (index + 1 < variants.size() && variants[index].tile.rows < rows) ++index;
  const auto fills = [&](const Variant& variant) {
    return params.routing.experts > 0 ||
           variant.split_plan(params, multiprocessors).fill_percent >= kNarrowPercent;
  };
  while (index > 0 && !fills(variants[index])) --index;
  return variants[index];
}

}  // namespace longtail::quant
