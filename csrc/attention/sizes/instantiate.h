// Defines variants_at(), which compiles every kernel that it names.
#pragma once

#include "attention/decode/kernel.h"
#include "attention/prefill/kernel.h"
#include "attention/variants.h"

#ifdef LONGTAIL_FAMILY_GCN
#include "attention/gcn/few_row_prefill.h"
#else
#include "attention/volta/overlapped_prefill.h"
#endif

namespace longtail::attention {

template <class Tile>
PrefillKernel tiled_as(const char* name, void (*function)(PrefillParams)) {
  return {name, function, Tile::kRows, Tile::kThreads, sizeof(typename Tile::SharedMemory)};
}

inline std::string variant_name(const std::string& heads, bool is_float8, bool adjusts_scores) {
  return heads + (is_float8 ? "_fp8" : "_fp16") + (adjusts_scores ? "_adjusted" : "");
}

template <int head_dims, class Chunk, bool adjusts_scores>
std::vector<Variant> variants_of() {
  using namespace prefill;
  constexpr bool kIsFloat8 = std::is_same_v<Chunk, Byte8>;
  Variant plain{
      variant_name("head" + std::to_string(head_dims), kIsFloat8, adjusts_scores),
      tiled_as<TilingFor<head_dims>>("prefill_attention",
                                     prefill_attention<head_dims, Chunk, adjusts_scores>),
      decode::decode_attention<decode::compiled_dims(head_dims), Chunk, adjusts_scores>,
      decode::kMaxRows};
  // To spare compile time, further kernels serve only the commonest models.
#ifdef LONGTAIL_FAMILY_GCN
  if constexpr (head_dims == 256 && !adjusts_scores) {
    plain.few_row_prefill = tiled_as<FewRowTilingFor<head_dims>>(
        "prefill_attention_few_rows", prefill_attention_few_rows<head_dims, Chunk, adjusts_scores>);
    plain.max_decode_rows = 2 * decode::kRowsPerBlock;
  }
#else
  if constexpr ((head_dims == 128 || head_dims == 256) && !kIsFloat8 && !adjusts_scores) {
    Variant overlapped = plain;
    overlapped.name += "_overlapped";
    overlapped.prefill = tiled_as<OverlappedTilingFor<head_dims>>(
        "prefill_attention", prefill_attention_overlapped<head_dims, Chunk, adjusts_scores>);
    return {overlapped, plain};
  }
#endif
  return {plain};
}

template <int head_dims>
std::vector<Variant> variants_at(VariantKey key) {
  if (key.is_float8) {
    return key.adjusts_scores ? variants_of<head_dims, Byte8, true>()
                              : variants_of<head_dims, Byte8, false>();
  }
  return key.adjusts_scores ? variants_of<head_dims, Half8, true>()
                            : variants_of<head_dims, Half8, false>();
}

}  // namespace longtail::attention
