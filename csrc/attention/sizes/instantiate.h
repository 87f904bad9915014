// Defines variants_at(), which compiles every kernel that it names.
#pragma once

#include "attention/decode/kernel.h"
#include "attention/prefill/kernel.h"
#include "attention/variants.h"

namespace longtail::attention {

template <class Tile>
PrefillKernel tiled_as(void (*function)(PrefillParams)) {
  return {function, Tile::kRows, Tile::kThreads, sizeof(typename Tile::SharedMemory)};
}

template <int head_dims, class Chunk, bool adjusts_scores>
std::vector<Variant> variants_of() {
  constexpr bool kIsFloat8 = std::is_same_v<Chunk, Byte8>;
  const Variant plain{
      "head" + std::to_string(head_dims) + (kIsFloat8 ? "_fp8" : "_fp16") +
          (adjusts_scores ? "_adjusted" : ""),
      tiled_as<prefill::TilingFor<head_dims>>(prefill::prefill_attention<head_dims, Chunk, adjusts_scores>),
      decode::decode_attention<decode::compiled_dims(head_dims), Chunk, adjusts_scores>,
      decode::max_rows(head_dims)};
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
