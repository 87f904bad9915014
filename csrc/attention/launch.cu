#include "attention/launch.h"

#include <algorithm>
#include <stdexcept>

#include "attention/cache_write.h"
#include "attention/decode/merge.h"
#include "attention/prefill/merge.h"
#include "attention/prefill/plan.h"
#include "attention/products.h"

namespace longtail::attention {
namespace {

constexpr int kMaxDecodeTokens = 16;

// Decode aims for two rounds of one-warp blocks on every multiprocessor.
constexpr int kDecodeBlocksPerMultiprocessor = 2 * decode::kResidentBlocks;
// Even a batch that fills the card splits, or its longest sequence would hold it up.
constexpr int kMinSplits = 8, kMaxSplits = 128;
constexpr int kMinKeysPerSplitWhenIdle = 64, kMinKeysPerSplitWhenFull = 512;

// Registers allow this many of prefill's threads on a multiprocessor of either family.
constexpr int kResidentPrefillThreads = 256;
constexpr int kMaxSplitRounds = 3;

// A merge takes narrower slices until it has the first number of blocks for each
// multiprocessor. Prefill's loops past the second.
constexpr int kMinMergeBlocksPerMultiprocessor = 4, kMaxMergeBlocksPerMultiprocessor = 16;

// vLLM's memory profile does not run attention, so scratch must stay small.
constexpr int64_t kMaxScratchBytes = 32 << 20;

int64_t partial_bytes(const AttentionParams& params) {
  return params.value_size() * sizeof(float) + sizeof(Float2);
}

int merge_slices(const AttentionParams& params, int slice_lanes) {
  return ceil_div(params.value_size(), slice_lanes * kDimsPerMergeLane);
}

// The widest slices that fill the card, unless the lanes would run out of splits.
int choose_slice_lanes(const AttentionParams& params, int64_t rows, int64_t max_splits,
                       int multiprocessors) {
  const auto should_narrow = [&](int lanes) {
    if (lanes / 2 * kDimsPerMergeLane >= params.value_size()) return true;
    return rows * merge_slices(params, lanes) < kMinMergeBlocksPerMultiprocessor * multiprocessors &&
           max_splits > arch::kWarpSize / lanes * kMergeLoadsInFlight;
  };
  int lanes = arch::kWarpSize;
  while (lanes > kMinSliceLanes && should_narrow(lanes)) lanes /= 2;
  return lanes;
}

void place_partials(Partials& partials, const AttentionParams& params, void* memory, int64_t count) {
  partials.outputs = static_cast<float*>(memory);
  partials.totals = reinterpret_cast<Float2*>(partials.outputs + count * params.value_size());
}

// Launches kernels under names that carry the variant's.
struct Launcher {
  const Variant& variant;
  const arch::Stream& stream;

  template <class Params>
  void operator()(const char* name, void (*kernel)(Params), LaunchShape shape,
                  const Params& params) const {
    stream.launch((name + (":" + variant.name)).c_str(), kernel, shape, params);
  }
};

class PrefillLaunches {
 public:
  PrefillLaunches(const AttentionParams& attention, const PrefillKernel& kernel, int64_t max_keys,
                  int multiprocessors)
      : kernel_(kernel),
        tiles_(prefill::unsplit_blocks_before(attention, kernel.rows, attention.sequences,
                                              attention.tokens)) {
    params_.attention = attention;
    params_.tile_rows = kernel.rows;
    const int round = multiprocessors * (kResidentPrefillThreads / kernel.threads);
    params_.round_blocks = round;
    const int64_t max_splits =
        std::min<int64_t>(max_keys / prefill::kMinKeysPerSplit, kMaxSplitRounds * round);
    const int64_t rounds = std::min<int64_t>(
        ceil_div<int64_t>(int64_t(prefill::kEvenSplits) * tiles_, round), kMaxSplitRounds);
    int64_t that_fit = (kMaxScratchBytes - table_bytes()) / (kernel.rows * partial_bytes(attention));
    if (that_fit > round) that_fit -= that_fit % round;
    if (std::min(max_splits, that_fit) < 2) return;
    params_.max_split_blocks = int(std::min({rounds * round, tiles_ * max_splits, that_fit}));

    const int rows = attention.tokens * attention.heads();
    const int lanes = choose_slice_lanes(attention, rows, max_splits, multiprocessors);
    params_.partials.slice_lanes = lanes;
    const int merge_blocks = kMaxMergeBlocksPerMultiprocessor * multiprocessors;
    params_.merged_rows_per_turn =
        std::min(rows, ceil_div(merge_blocks, merge_slices(attention, lanes)));
  }

  int64_t scratch_bytes() const {
    return may_split() ? table_bytes() + partials() * partial_bytes(params_.attention) : 0;
  }

  void run(void* scratch, const Launcher& launch) {
    const AttentionParams& attention = params_.attention;
    if (may_split()) {
      place_partials(params_.partials, attention, scratch, partials());
      params_.sequences = reinterpret_cast<SequenceSplits*>(params_.partials.totals + partials());
      params_.starts = reinterpret_cast<SequenceStart*>(params_.sequences + attention.sequences);
      launch("prefill_plan_splits", prefill::prefill_plan_splits, {{}, arch::kWarpSize}, params_);
    }
    launch(kernel_.name, kernel_.function,
           {{tiles_ + params_.max_split_blocks}, kernel_.threads, kernel_.shared_bytes}, params_);
    if (may_split()) {
      const Index3 grid{params_.merged_rows_per_turn,
                        merge_slices(attention, params_.partials.slice_lanes)};
      launch("prefill_merge_splits", prefill::prefill_merge_splits, {grid, arch::kWarpSize}, params_);
    }
  }

 private:
  bool may_split() const { return params_.max_split_blocks > 0; }
  int64_t partials() const { return int64_t(params_.max_split_blocks) * params_.tile_rows; }
  int64_t table_bytes() const {
    const int64_t sequences = params_.attention.sequences;
    return sequences * sizeof(SequenceSplits) + (sequences + 1) * sizeof(SequenceStart);
  }

  const PrefillKernel kernel_;
  const int tiles_;  // at most
  PrefillParams params_{};
};

class DecodeLaunches {
 public:
  DecodeLaunches(const AttentionParams& attention, int expected_tokens, int64_t max_keys,
                 int multiprocessors) {
    params_.attention = attention;
    const int row_tiles =
        ceil_div(expected_tokens * attention.heads_per_kv_head, decode::kRowsPerBlock);
    const int64_t blocks = int64_t(attention.sequences) * attention.kv_heads * row_tiles;
    const int64_t to_fill = ceil_div<int64_t>(multiprocessors * kDecodeBlocksPerMultiprocessor, blocks);
    const int min_keys =
        int(std::max<int64_t>(kMinKeysPerSplitWhenIdle, kMinKeysPerSplitWhenFull / to_fill));
    const int64_t splits = std::min({
        std::clamp<int64_t>(to_fill, kMinSplits, kMaxSplits),
        ceil_div<int64_t>(max_keys, min_keys),
        kMaxScratchBytes / (partials_per_split() * partial_bytes(attention)),
    });
    params_.plan = {int(std::max<int64_t>(1, splits)), min_keys, expected_tokens, row_tiles};
    const int64_t rows = int64_t(attention.sequences) * expected_tokens * attention.heads();
    params_.partials.slice_lanes = choose_slice_lanes(attention, rows, splits, multiprocessors);
  }

  int64_t scratch_bytes() const {
    return may_split() ? partials() * partial_bytes(params_.attention) : 0;
  }

  void run(void* scratch, const Launcher& launch) {
    const AttentionParams& attention = params_.attention;
    const SplitPlan& plan = params_.plan;
    if (may_split()) place_partials(params_.partials, attention, scratch, partials());
    const Index3 blocks{attention.sequences * plan.row_tiles, attention.kv_heads, plan.max_splits};
    launch("decode_attention", launch.variant.decode, {blocks, arch::kWarpSize}, params_);
    if (may_split()) {
      const Index3 grid{attention.sequences * plan.tokens, attention.heads(),
                        merge_slices(attention, params_.partials.slice_lanes)};
      launch("decode_merge_splits", decode::decode_merge_splits, {grid, arch::kWarpSize}, params_);
    }
  }

 private:
  bool may_split() const { return params_.plan.max_splits > 1; }
  int64_t partials() const { return partials_per_split() * params_.plan.max_splits; }
  int64_t partials_per_split() const {
    const AttentionParams& attention = params_.attention;
    return decode::token_slots_before(attention, attention.sequences, attention.tokens) *
           attention.heads();
  }

  DecodeParams params_{};
};

// Those of the narrowest compiled size that holds the head.
template <int head_dims, int... wider>
std::vector<Variant> variants_for(VariantKey key, std::integer_sequence<int, head_dims, wider...>) {
  if constexpr (sizeof...(wider) == 0) {
    static_assert(head_dims == kMaxHeadSize);
  } else if (key.head_size > head_dims) {
    return variants_for(key, std::integer_sequence<int, wider...>{});
  }
  return variants_at<head_dims>(key);
}

std::vector<Variant> variants_for(VariantKey key) {
  return key.is_latent ? latent_variants(key) : variants_for(key, prefill::HeadSizes{});
}

Variant choose_variant(const AttentionParams& params, const std::optional<std::string>& name) {
  const VariantKey key{params.head_size(), params.cache.is_float8,
                       params.soft_cap != 0 || params.alibi_slopes, params.is_latent};
  std::string known;
  for (const Variant& variant : variants_for(key)) {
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
  for (const Variant& variant : variants_for(key)) names.push_back(variant.name);
  return names;
}

void launch_attention(AttentionParams params, LengthHints hints,
                      const std::optional<std::string>& variant_name,
                      const ScratchAllocator& allocate, const arch::Stream& stream) {
  const Variant variant = choose_variant(params, variant_name);
  if (params.tokens == 0 || params.sequences == 0) return;

  const int limit =
      variant.decode
          ? std::clamp(variant.max_decode_rows / params.heads_per_kv_head, 1, kMaxDecodeTokens)
          : 0;
  const int64_t longest = std::clamp<int64_t>(hints.max_query_tokens, 1, params.tokens);
  const int64_t shortest = params.tokens - (params.sequences - 1) * longest;  // at least
  const bool has_prefill = longest > limit;
  const bool has_decode = variant.decode && (!has_prefill || shortest <= limit);
  // A kernel that is launched alone takes every sequence, whatever its length.
  params.decode_token_limit = !has_prefill ? params.tokens : has_decode ? limit : 0;

  const int multiprocessors = stream.multiprocessors();
  std::optional<PrefillLaunches> prefills;
  std::optional<DecodeLaunches> decodes;
  if (has_prefill) {
    const auto& few_rows = variant.few_row_prefill;
    const bool has_few_rows = few_rows && longest * params.heads_per_kv_head <= few_rows->rows;
    prefills.emplace(params, has_few_rows ? *few_rows : variant.prefill, hints.max_keys,
                     multiprocessors);
  }
  if (has_decode) {
    decodes.emplace(params, has_prefill ? 1 : int(longest), hints.max_keys, multiprocessors);
  }

  // Prefill is done with the scratch before decode starts.
  const int64_t bytes =
      std::max(prefills ? prefills->scratch_bytes() : 0, decodes ? decodes->scratch_bytes() : 0);
  void* const scratch = bytes ? allocate(bytes) : nullptr;
  if (prefills) prefills->run(scratch, {variant, stream});
  if (decodes) decodes->run(scratch, {variant, stream});
}

void launch_cache_write(const CacheWriteParams& params, const arch::Stream& stream) {
  if (params.tokens == 0) return;
  stream.launch("write_kv_cache", write_kv_cache, {{params.tokens}, kCacheWriteThreads}, params);
}

}  // namespace longtail::attention
