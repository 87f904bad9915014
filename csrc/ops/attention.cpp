// The attention ops, on libtorch's stable ABI. docs/dev/kernels.md describes them.
#include "attention/launch.h"
#include "ops/argument.h"
#include "ops/tables.h"

namespace longtail::ops {
namespace {

using namespace attention;
using OptionalString = std::optional<std::string>;

template <class Element>
TokenTensor<Element> token_tensor(const char* name, const Tensor& tensor, const Tensor& peer,
                                  std::initializer_list<int64_t> shape) {
  const Argument argument(name, tensor, peer);
  argument.has_type(ScalarType::Half).has_shape(shape).has_rows(sizeof(Half8));
  return {argument.data<Element>(), tensor.stride(0), tensor.stride(1)};
}

template <class Element>
const Element* table(const char* name, const Tensor& tensor, const Tensor& peer, ScalarType type,
                     std::initializer_list<int64_t> shape) {
  return Argument(name, tensor, peer)
      .has_type(type)
      .has_shape(shape)
      .has_rows(tensor.element_size())
      .data<const Element>();
}

int checked_size(const char* name, int64_t size, int largest, bool may_be_empty = false) {
  STD_TORCH_CHECK((size > 0 || may_be_empty) && size <= largest && size % kHalvesPerChunk == 0, name,
                  " must be a multiple of ", kHalvesPerChunk, " up to ", largest, ", not ", size);
  return int(size);
}

struct HeadDims {
  int keys, values;
};

HeadDims checked_dims(int64_t keys, int64_t values, bool may_lack_values = false) {
  const int head_size = checked_size("head size", keys, kMaxHeadSize);
  return {head_size, checked_size("the values' head size", values, head_size, may_lack_values)};
}

// vLLM's cache: [page, KV head, slot, key dims then value dims], with any strides.
KvCache describe_cache(const Tensor& tensor, const Tensor& peer, HeadDims dims,
                       const OptionalTensor& k_scale, const OptionalTensor& v_scale) {
  KvCache cache{};
  const ScalarType type = tensor.scalar_type();
  cache.is_float8 = type == ScalarType::Float8_e4m3fn || type == ScalarType::Float8_e5m2;
  cache.format = type == ScalarType::Float8_e5m2 ? e5m2() : e4m3();
  const int64_t bytes = tensor.element_size();
  const Argument argument("kv_cache", tensor, peer);
  argument.has_type(cache.is_float8 ? type : ScalarType::Half)
      .has_shape({kAnySize, kAnySize, kAnySize, dims.keys + dims.values})
      .has_rows(kHalvesPerChunk * bytes);
  cache.page_size = to_int(tensor.size(2), "the block size");
  STD_TORCH_CHECK(cache.page_size > 0 && cache.page_size % kKeysPerGroup == 0,
                  "kv_cache's block size must be a multiple of ", kKeysPerGroup, ", not ",
                  cache.page_size);
  const int slot_stride = to_int(tensor.stride(2) * bytes, "kv_cache's slot stride");
  cache.keys = cache.values = {argument.data<char>(), tensor.stride(0) * bytes,
                               tensor.stride(1) * bytes, slot_stride, dims.keys, nullptr};
  cache.values.data += dims.keys * bytes;
  cache.values.dims = dims.values;
  if (cache.is_float8) {
    const auto scale = [&](const char* name, const OptionalTensor& given) {
      STD_TORCH_CHECK(given && given->numel() == 1, "an 8-bit kv_cache needs one ", name);
      return Argument(name, *given, peer).has_type(ScalarType::Float).data<const float>();
    };
    cache.keys.scale = scale("k_scale", k_scale);
    cache.values.scale = scale("v_scale", v_scale);
  }
  return cache;
}

// Tokens that lie one after another, seen as one endless page.
PagedTensor as_one_page(TokenTensor<char> tokens, int dims) {
  constexpr int64_t kBytes = sizeof(Half);
  return {tokens.data, 0, tokens.head_stride * kBytes,
          to_int(tokens.token_stride * kBytes, "the token stride"), dims, nullptr};
}

// Fills in all but the keys, the values and the scoring.
AttentionParams describe_queries(const Tensor& output, const Tensor& query,
                                 const Tensor& query_start_loc) {
  AttentionParams params{};
  params.query = token_tensor<const Half>("query", query, query, {kAnySize, kAnySize, kAnySize});
  params.output =
      token_tensor<Half>("output", output, query, {query.size(0), query.size(1), kAnySize});
  to_int(query.size(0) * query.size(1), "tokens times heads");
  params.tokens = int(query.size(0));
  params.query_starts =
      table<int32_t>("query_start_loc", query_start_loc, query, ScalarType::Int, {kAnySize});
  params.sequences = to_int(query_start_loc.size(0) - 1, "the number of sequences");
  if (kTablesAreOnHost) {
    check_starts("query_start_loc", params.query_starts, params.sequences, params.tokens);
  }
  return params;
}

void set_kv_heads(AttentionParams& params, const Tensor& query, int64_t kv_heads) {
  const int64_t heads = query.size(1);
  STD_TORCH_CHECK(0 < kv_heads && kv_heads <= heads && heads % kv_heads == 0, "query's ", heads,
                  " heads must be a multiple of the ", kv_heads, " KV heads");
  params.kv_heads = int(kv_heads);
  params.heads_per_kv_head = int(heads / kv_heads);
}

void set_pages(AttentionParams& params, const Tensor& query, const Tensor& block_table,
               const Tensor& seq_lens) {
  params.key_counts =
      table<int32_t>("seq_lens", seq_lens, query, ScalarType::Int, {params.sequences});
  params.block_table =
      table<int32_t>("block_table", block_table, query, ScalarType::Int, {kAnySize, kAnySize});
  STD_TORCH_CHECK(block_table.size(0) >= params.sequences && block_table.size(1) > 0,
                  "block_table must have a row for each of the ", params.sequences, " sequences");
  to_int(params.sequences * block_table.stride(0), "block_table's size");
  params.block_table_stride = int(block_table.stride(0));
}

void set_scoring(AttentionParams& params, const Tensor& query, double scale, bool causal,
                 int64_t window, double soft_cap, const OptionalTensor& alibi_slopes,
                 const OptionalTensor& sinks) {
  STD_TORCH_CHECK(soft_cap >= 0, "soft_cap must be positive, or 0 for none, not ", soft_cap);
  params.scale = float(scale);
  params.causal = causal;
  params.window = to_int(std::min<int64_t>(window, INT_MAX / 2), "window");
  params.soft_cap = float(soft_cap);
  if (alibi_slopes) {
    params.alibi_slopes =
        table<float>("alibi_slopes", *alibi_slopes, query, ScalarType::Float, {params.heads()});
  }
  if (sinks) {
    params.sinks_are_half = sinks->scalar_type() == ScalarType::Half;
    const ScalarType type = params.sinks_are_half ? ScalarType::Half : ScalarType::Float;
    params.sinks = table<void>("sinks", *sinks, query, type, {params.heads()});
  }
}

void run(const AttentionParams& params, LengthHints hints, const Tensor& query,
         const OptionalString& variant) {
  launch_beside(query, [&](const ScratchAllocator& allocate, const arch::Stream& stream) {
    launch_attention(params, hints, variant, allocate, stream);
  });
}

void paged_attention(Tensor& output, const Tensor& query, const Tensor& kv_cache,
                     const Tensor& block_table, const Tensor& query_start_loc,
                     const Tensor& seq_lens, int64_t max_query_len, double scale, bool causal,
                     int64_t window, double soft_cap, const OptionalTensor& alibi_slopes,
                     const OptionalTensor& sinks, const OptionalTensor& spans,
                     bool window_clips_spans, const OptionalTensor& k_scale,
                     const OptionalTensor& v_scale, const OptionalString& variant) {
  AttentionParams params = describe_queries(output, query, query_start_loc);
  const HeadDims dims = checked_dims(query.size(2), output.size(2));
  params.cache = describe_cache(kv_cache, query, dims, k_scale, v_scale);
  set_pages(params, query, block_table, seq_lens);
  set_kv_heads(params, query, kv_cache.size(1));
  set_scoring(params, query, scale, causal, window, soft_cap, alibi_slopes, sinks);
  if (spans) {
    const Argument argument("spans", *spans, query);
    argument.has_type(ScalarType::Int).has_shape({kAnySize, 2}).has_rows(sizeof(Span));
    STD_TORCH_CHECK(spans->is_contiguous() && spans->size(0) >= params.tokens,
                    "spans must be contiguous, with a row for each query token");
    params.spans = argument.data<const Span>();
    params.window_clips_spans = window_clips_spans;
  }
  if (kTablesAreOnHost) check_blocks(params, block_table.size(1), kv_cache.size(0));
  run(params, {max_query_len, block_table.size(1) * params.cache.page_size}, query, variant);
}

void latent_attention(Tensor& output, const Tensor& query, const Tensor& kv_cache,
                      const Tensor& block_table, const Tensor& query_start_loc,
                      const Tensor& seq_lens, int64_t max_query_len, double scale, bool causal,
                      const OptionalTensor& k_scale, const OptionalString& variant) {
  AttentionParams params = describe_queries(output, query, query_start_loc);
  const int latent = checked_size("the latent size", output.size(2), kMaxLatentSize);
  STD_TORCH_CHECK(query.size(2) >= latent, "query must have at least the output's ", latent, " dims");
  const int rotary = checked_size("the rotary size", query.size(2) - latent, kMaxRotarySize, true);
  params.is_latent = true;
  params.cache = describe_cache(kv_cache, query, {latent + rotary, 0}, k_scale, k_scale);
  params.cache.values = params.cache.keys;
  params.cache.values.dims = latent;
  set_pages(params, query, block_table, seq_lens);
  set_kv_heads(params, query, kv_cache.size(1));
  set_scoring(params, query, scale, causal, 0, 0, {}, {});
  if (kTablesAreOnHost) check_blocks(params, block_table.size(1), kv_cache.size(0));
  run(params, {max_query_len, block_table.size(1) * params.cache.page_size}, query, variant);
}

void varlen_attention(Tensor& output, const Tensor& query, const Tensor& key, const Tensor& value,
                      const Tensor& query_start_loc, int64_t max_query_len, double scale,
                      bool causal, int64_t window, double soft_cap,
                      const OptionalTensor& alibi_slopes, const OptionalTensor& sinks,
                      const OptionalTensor& key_start_loc, const OptionalTensor& log_sum_exp,
                      const OptionalString& variant) {
  AttentionParams params = describe_queries(output, query, query_start_loc);
  const HeadDims dims = checked_dims(query.size(2), output.size(2));
  const int64_t key_rows = key_start_loc ? kAnySize : params.tokens;
  params.cache.keys =
      as_one_page(token_tensor<char>("key", key, query, {key_rows, kAnySize, dims.keys}), dims.keys);
  params.cache.values = as_one_page(
      token_tensor<char>("value", value, query, {key.size(0), key.size(1), dims.values}), dims.values);
  params.cache.page_size = kEndlessPage;
  const int keys = to_int(key.size(0), "the number of keys");
  params.key_starts = table<int32_t>("key_start_loc", key_start_loc.value_or(query_start_loc), query,
                                     ScalarType::Int, {params.sequences + 1});
  if (kTablesAreOnHost) check_starts("key_start_loc", params.key_starts, params.sequences, keys);
  set_kv_heads(params, query, key.size(1));
  set_scoring(params, query, scale, causal, window, soft_cap, alibi_slopes, sinks);
  if (log_sum_exp) {
    const Argument argument("log_sum_exp", *log_sum_exp, query);
    argument.has_type(ScalarType::Float).has_shape({params.heads(), params.tokens});
    STD_TORCH_CHECK(log_sum_exp->is_contiguous(), "log_sum_exp must be contiguous");
    params.log_sums = argument.data<float>();
  }
  // With no more keys than query tokens, a sequence has too few to split.
  run(params, {max_query_len, key_start_loc ? keys : 0}, query, variant);
}

void write_kv_cache(Tensor& kv_cache, const Tensor& key, const Tensor& value,
                    const Tensor& slot_mapping, const OptionalTensor& k_scale,
                    const OptionalTensor& v_scale) {
  CacheWriteParams params{};
  params.keys = token_tensor<const Half>("key", key, key, {kAnySize, kAnySize, kAnySize});
  params.values = token_tensor<const Half>("value", value, key, {key.size(0), key.size(1), kAnySize});
  // A latent cache is written as its two parts, and some models have no rotary one.
  const HeadDims dims = checked_dims(key.size(2), value.size(2), true);
  params.cache = describe_cache(kv_cache, key, dims, k_scale, v_scale);
  params.kv_heads = to_int(key.size(1), "the number of KV heads");
  STD_TORCH_CHECK(params.kv_heads == kv_cache.size(1), "key has ", params.kv_heads,
                  " heads, but kv_cache has ", kv_cache.size(1));
  params.slots = table<int64_t>("slot_mapping", slot_mapping, key, ScalarType::Long, {kAnySize});
  // vLLM pads the keys for CUDA graphs, and the slots only sometimes.
  params.tokens = to_int(std::min(slot_mapping.size(0), key.size(0)), "the number of tokens");
  if (kTablesAreOnHost) check_slots(params, kv_cache.size(0));
  launch_cache_write(params, DeviceScope(key).stream);
}

std::vector<std::string> attention_variants(int64_t head_size, bool float8_cache,
                                            bool adjusts_scores) {
  return variant_names(
      {checked_size("head size", head_size, kMaxHeadSize), float8_cache, adjusts_scores});
}

std::vector<std::string> latent_attention_variants(bool float8_cache) {
  return variant_names({kMaxLatentSize + kMaxRotarySize, float8_cache, false, true});
}

}  // namespace

#define LONGTAIL_SCORING_ARGUMENTS                                                     \
  "float scale, bool causal, int window=0, float soft_cap=0.0, Tensor? alibi_slopes=None, " \
  "Tensor? sinks=None"

STABLE_TORCH_LIBRARY_FRAGMENT(longtail, library) {
  library.def(
      "paged_attention(Tensor(a!) output, Tensor query, Tensor kv_cache, Tensor block_table, "
      "Tensor query_start_loc, Tensor seq_lens, int max_query_len, " LONGTAIL_SCORING_ARGUMENTS
      ", Tensor? spans=None, bool window_clips_spans=False, Tensor? k_scale=None, "
      "Tensor? v_scale=None, str? variant=None) -> ()");
  library.def(
      "varlen_attention(Tensor(a!) output, Tensor query, Tensor key, Tensor value, "
      "Tensor query_start_loc, int max_query_len, " LONGTAIL_SCORING_ARGUMENTS
      ", Tensor? key_start_loc=None, Tensor(b!)? log_sum_exp=None, str? variant=None) -> ()");
  library.def(
      "latent_attention(Tensor(a!) output, Tensor query, Tensor kv_cache, Tensor block_table, "
      "Tensor query_start_loc, Tensor seq_lens, int max_query_len, float scale, bool causal, "
      "Tensor? k_scale=None, str? variant=None) -> ()");
  library.def(
      "write_kv_cache(Tensor(a!) kv_cache, Tensor key, Tensor value, Tensor slot_mapping, "
      "Tensor? k_scale=None, Tensor? v_scale=None) -> ()");
  library.def("attention_head_sizes() -> int[]");
  library.def("attention_variants(int head_size, bool float8_cache, bool adjusts_scores) -> str[]");
  library.def("latent_attention_variants(bool float8_cache) -> str[]");
}

LONGTAIL_REGISTER_KERNELS(library) {
  library.impl("paged_attention", TORCH_BOX(&paged_attention));
  library.impl("varlen_attention", TORCH_BOX(&varlen_attention));
  library.impl("latent_attention", TORCH_BOX(&latent_attention));
  library.impl("write_kv_cache", TORCH_BOX(&write_kv_cache));
}

LONGTAIL_REGISTER_QUERIES(library) {
  library.impl("attention_head_sizes", TORCH_BOX(&compiled_head_sizes));
  library.impl("attention_variants", TORCH_BOX(&attention_variants));
  library.impl("latent_attention_variants", TORCH_BOX(&latent_attention_variants));
}

}  // namespace longtail::ops
