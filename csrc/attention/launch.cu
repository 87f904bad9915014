#include "attention/launch.h"

#include <algorithm>
#include <stdexcept>

#include "attention/cache_write.h"
#include "attention/decode/kernel.h"
#include "attention/decode/merge.h"
#include "attention/prefill/kernel.h"

namespace longtail::attention {
namespace {

using decode::decode_attention;
using prefill::prefill_attention;

// A sequence that would not fill one prefill block is better split by keys.
constexpr int kMaxDecodeRows = 64;
constexpr int kMaxDecodeTokens = 16;

// Decode aims for two rounds of one-warp blocks on every multiprocessor.
constexpr int kDecodeBlocksPerMultiprocessor = 2 * decode::kResidentBlocks;
// Even a batch that fills the card splits, or its longest sequence would hold it up.
constexpr int kMinSplits = 8, kMaxSplits = 128;
constexpr int kMinKeysPerSplitWhenIdle = 64, kMinKeysPerSplitWhenFull = 512;
// vLLM's memory profile does not run attention, so scratch must stay small.
constexpr int64_t kMaxScratchFloats = (32 << 20) / sizeof(float);

int64_t partials_per_split(const AttentionParams& params) {
  return decode::token_slots_before(params, params.sequences, params.tokens) * params.heads();
}

int64_t floats_per_partial(const AttentionParams& params) {
  return params.head_size + sizeof(Float2) / sizeof(float);
}

SplitPlan plan_splits(const AttentionParams& params, int expected_tokens, int64_t max_keys,
                      int multiprocessors) {
  const int row_tiles = ceil_div(expected_tokens * params.heads_per_kv_head, decode::kRowsPerBlock);
  const int64_t blocks = int64_t(params.sequences) * params.kv_heads * row_tiles;
  const int64_t to_fill =
      ceil_div<int64_t>(multiprocessors * kDecodeBlocksPerMultiprocessor, blocks);
  const int min_keys = int(std::max<int64_t>(kMinKeysPerSplitWhenIdle,
                                             kMinKeysPerSplitWhenFull / to_fill));
  const int64_t splits = std::min({
      std::clamp<int64_t>(to_fill, kMinSplits, kMaxSplits),
      ceil_div<int64_t>(max_keys, min_keys),
      kMaxScratchFloats / (partials_per_split(params) * floats_per_partial(params)),
  });
  return {int(std::max<int64_t>(1, splits)), min_keys, row_tiles};
}

// One variant of the kernels, and what launching it takes.
struct Kernels {
  void (*prefill)(AttentionParams);
  LaunchShape (*prefill_shape)(const AttentionParams&);
  void (*decode)(DecodeParams);
};

template <int head_dims>
LaunchShape prefill_shape(const AttentionParams& params) {
  using Tile = prefill::TilingFor<head_dims>;
  return {{prefill::tile_count<Tile>(params), params.kv_heads},
          Tile::kThreads,
          sizeof(typename Tile::SharedMemory)};
}

template <int head_dims, class Chunk, bool adjusts_scores>
constexpr Kernels kVariant{prefill_attention<head_dims, Chunk, adjusts_scores>,
                           prefill_shape<head_dims>,
                           decode_attention<decode::compiled_dims(head_dims), Chunk, adjusts_scores>};

template <int head_dims>
Kernels kernels_at(VariantKey key) {
  if (key.is_float8) {
    return key.adjusts_scores ? kVariant<head_dims, Byte8, true> : kVariant<head_dims, Byte8, false>;
  }
  return key.adjusts_scores ? kVariant<head_dims, Half8, true> : kVariant<head_dims, Half8, false>;
}

struct Variant {
  std::string name;
  Kernels kernels;
};

// Those of the narrowest compiled size that holds the head.
template <int head_dims, int... wider>
std::vector<Variant> variants_for(VariantKey key, std::integer_sequence<int, head_dims, wider...>) {
  if constexpr (sizeof...(wider) == 0) {
    static_assert(head_dims == kMaxHeadSize);
  } else if (key.head_size > head_dims) {
    return variants_for(key, std::integer_sequence<int, wider...>{});
  }
  const std::string name = "head" + std::to_string(head_dims) + (key.is_float8 ? "_fp8" : "_fp16") +
                           (key.adjusts_scores ? "_adjusted" : "");
  return {{name, kernels_at<head_dims>(key)}};
}

Variant choose_variant(const AttentionParams& params, const std::optional<std::string>& name) {
  const VariantKey key{params.head_size, params.cache.is_float8,
                       params.soft_cap != 0 || params.alibi_slopes};
  std::string known;
  for (const Variant& variant : variants_for(key, prefill::HeadSizes{})) {
    if (!name || variant.name == *name) return variant;
    known += (known.empty() ? "" : ", ") + variant.name;
  }
  throw std::runtime_error("variant must be one of " + known + " for these arguments, not " + *name);
}

template <int... sizes>
std::vector<int64_t> as_list(std::integer_sequence<int, sizes...>) {
  return {sizes...};
}

}  // namespace

std::vector<int64_t> compiled_head_sizes() { return as_list(prefill::HeadSizes{}); }

std::vector<std::string> variant_names(VariantKey key) {
  std::vector<std::string> names;
  for (const Variant& variant : variants_for(key, prefill::HeadSizes{})) names.push_back(variant.name);
  return names;
}

void launch_attention(AttentionParams params, LengthHints hints,
                      const std::optional<std::string>& variant_name,
                      const ScratchAllocator& allocate, const arch::Stream& stream) {
  const Variant variant = choose_variant(params, variant_name);
  if (params.tokens == 0 || params.sequences == 0) return;
  const Kernels& kernels = variant.kernels;
  const auto named = [&](const char* kernel) { return kernel + (":" + variant.name); };

  const int limit = std::clamp(kMaxDecodeRows / params.heads_per_kv_head, 1, kMaxDecodeTokens);
  const bool has_prefill = hints.max_query_tokens > limit;
  // Without a prefill launch, decode takes every sequence, however long.
  params.decode_token_limit = has_prefill ? limit : params.tokens;
  if (has_prefill) {
    stream.launch(named("prefill_attention").c_str(), kernels.prefill,
                  kernels.prefill_shape(params), params);
  }

  const int expected_tokens = has_prefill ? 1 : int(std::max<int64_t>(1, hints.max_query_tokens));
  DecodeParams split{params,
                      plan_splits(params, expected_tokens, hints.max_keys, stream.multiprocessors()),
                      nullptr, nullptr};
  if (split.plan.max_splits > 1) {
    const int64_t partials = partials_per_split(params) * split.plan.max_splits;
    split.partial_outputs =
        static_cast<float*>(allocate(partials * floats_per_partial(params) * sizeof(float)));
    split.partial_totals =
        reinterpret_cast<Float2*>(split.partial_outputs + partials * params.head_size);
  }
  const Index3 grid{params.sequences * split.plan.row_tiles, params.kv_heads, split.plan.max_splits};
  stream.launch(named("decode_attention").c_str(), kernels.decode, {grid, arch::kWarpSize}, split);
  if (split.plan.max_splits > 1) {
    const int threads = ceil_div(params.head_size / 2, arch::kWarpSize) * arch::kWarpSize;
    stream.launch(named("decode_merge_splits").c_str(), decode::decode_merge_splits,
                  {{params.sequences, params.heads()}, threads}, split);
  }
}

void launch_cache_write(const CacheWriteParams& params, const arch::Stream& stream) {
  if (params.tokens == 0) return;
  stream.launch("write_kv_cache", write_kv_cache, {{params.tokens}, kCacheWriteThreads}, params);
}

}  // namespace longtail::attention
