// Beside products this wide, a branch round the soft cap and ALiBi costs nothing. So heads
// of 512 have one kernel for both kinds of scores.
#include "attention/sizes/instantiate.h"

#ifdef LONGTAIL_FAMILY_GCN
#include "attention/gcn/latent_warp.h"
#else
#include "attention/volta/wide_warp.h"
#endif

namespace longtail::attention {
namespace prefill {

template <class Chunk>
LT_KERNEL(LatentTiling::kThreads) void prefill_attention_latent(const PrefillParams params) {
  attend<LatentTiling, Chunk, false, LatentWarp, LatentTileMover<LatentTiling, Chunk>>(params);
}

#ifndef LONGTAIL_FAMILY_GCN
template <class Chunk>
LT_KERNEL(WideTiling::kThreads) void prefill_attention_wide(const PrefillParams params) {
  attend<WideTiling, Chunk, true, WideWarp<WideTiling>>(params);
}
#endif

}  // namespace prefill

namespace {

template <class Chunk>
Variant widest(const std::string& name) {
  using namespace prefill;
#ifdef LONGTAIL_FAMILY_GCN
  return {name,
          tiled_as<TilingFor<kMaxHeadSize>>("prefill_attention",
                                            prefill_attention<kMaxHeadSize, Chunk, true>),
          decode::decode_attention<kMaxHeadSize, Chunk, true>, 2 * decode::kRowsPerBlock};
#else
  return {name, tiled_as<WideTiling>("prefill_attention", prefill_attention_wide<Chunk>)};
#endif
}

}  // namespace

template <>
std::vector<Variant> variants_at<kMaxHeadSize>(VariantKey key) {
  const std::string name =
      variant_name("head" + std::to_string(kMaxHeadSize), key.is_float8, key.adjusts_scores);
  return {key.is_float8 ? widest<Byte8>(name) : widest<Half8>(name)};
}

std::vector<Variant> latent_variants(VariantKey key) {
  using namespace prefill;
  const auto kernel = key.is_float8 ? prefill_attention_latent<Byte8> : prefill_attention_latent<Half8>;
  return {{variant_name("latent", key.is_float8, false),
           tiled_as<LatentTiling>("prefill_attention", kernel)}};
}

}  // namespace longtail::attention
