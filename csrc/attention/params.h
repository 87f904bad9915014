// What the attention kernels are given.
#pragma once

#include "arch/types.h"

namespace longtail::attention {

constexpr int kMaxHeadSize = 512;
// Latent attention has one KV head, whose values are the first dims of its keys. The
// keys' other dims carry the rotary embedding.
constexpr int kMaxLatentSize = 512, kMaxRotarySize = 64;

// A page holds a whole number of key groups, so an aligned group never
// straddles two pages.
constexpr int kKeysPerGroup = 16;
// The size of a page that holds any sequence.
constexpr int kEndlessPage = 1 << 30;

// A [token, head, dim] tensor whose dims are contiguous. Strides count elements.
template <class Element>
struct TokenTensor {
  Element* data;
  int64_t token_stride, head_stride;

  LT_ANYWHERE Element* row(int token, int head) const {
    return data + token * token_stride + head * head_stride;
  }
};

// Cached keys or values: [page, head, slot, dim], with contiguous dims. They are
// halves or 8-bit floats, so these strides count bytes.
struct PagedTensor {
  char* data;
  int64_t page_stride, head_stride;
  int slot_stride;
  int dims;            // of a row. Values may have fewer than keys
  const float* scale;  // 8-bit only: what a cached number is multiplied by

  LT_ANYWHERE char* row(int64_t page, int head, int slot) const {
    return data + head * head_stride + page * page_stride + int64_t(slot) * slot_stride;
  }
};

struct KvCache {
  PagedTensor keys, values;
  int page_size;
  bool is_float8;
  Float8Format format;
};

// The first and last position of a span whose tokens all see each other.
struct alignas(8) Span {
  int32_t first, last;
};

struct AttentionParams {
  TokenTensor<Half> output;
  TokenTensor<const Half> query;
  KvCache cache;
  bool is_latent;
  float* log_sums;  // [heads, tokens] of the log of softmax's denominator, or null

  // Null when keys and values are packed by token like the queries. Page 0 is
  // then endless, and each sequence's slots begin at its entry in `key_starts`.
  const int32_t* block_table;
  int block_table_stride;
  const int32_t* query_starts;  // [sequences + 1]
  const int32_t* key_counts;    // [sequences], with a block table
  const int32_t* key_starts;    // [sequences + 1], without one

  int sequences, tokens, kv_heads;
  int heads_per_kv_head;

  float scale;
  bool causal;
  int window;                 // keys at this distance or more are hidden; 0 for none
  float soft_cap;             // 0 for none
  const float* alibi_slopes;  // [heads], or null
  const void* sinks;          // [heads], or null
  bool sinks_are_half;
  const Span* spans;  // [tokens], or null; negative for a token in no span
  bool window_clips_spans;

  // Sequences with more query tokens than this are the prefill kernel's; the
  // others are the decode kernel's.
  int decode_token_limit;

  LT_ANYWHERE int heads() const { return kv_heads * heads_per_kv_head; }
  LT_ANYWHERE int head_size() const { return cache.keys.dims; }
  LT_ANYWHERE int value_size() const { return cache.values.dims; }
};

constexpr int kDimsPerMergeLane = 4, kMergeLoadsInFlight = 8;
// The narrowest slice of a merge is two sectors of fp32, and one of fp16.
constexpr int kMinSliceLanes = 4;

struct alignas(16) Float4 {
  float items[kDimsPerMergeLane];
};

// The results of each row over each split of its keys, not yet normalised.
struct Partials {
  float* outputs;   // [index, dim]
  Float2* totals;   // [index] of (maximum, sum)
  int slice_lanes;  // that divide a slice of the dims in the merge; a power of two
};

// How decode divides each sequence's keys among blocks.
struct SplitPlan {
  int max_splits;
  int min_keys_per_split;
  int tokens;     // expected of a sequence
  int row_tiles;  // blocks that share a sequence's query rows
};

struct DecodeParams {
  AttentionParams attention;
  SplitPlan plan;
  Partials partials;  // by (token slot, head, split); null if max_splits is 1
};

// How prefill divides a sequence's keys. All zero if it does not.
struct alignas(16) SequenceSplits {
  int split_tiles;
  int split_blocks;  // that share them: at least two for each
  int first_slot;    // of those blocks, among the partial results
};

// What the sequences before one add up to.
struct alignas(8) SequenceStart {
  int block, split_row;
};

struct PrefillParams {
  AttentionParams attention;
  int tile_rows;
  int round_blocks;  // that the card runs at once
  int max_split_blocks;
  int merged_rows_per_turn;
  // prefill_plan_splits writes the first two. All are null if max_split_blocks is 0.
  SequenceSplits* sequences;
  SequenceStart* starts;  // [sequences + 1]
  Partials partials;      // by (slot, row of the tile)
};

struct CacheWriteParams {
  KvCache cache;
  TokenTensor<const Half> keys, values;
  const int64_t* slots;  // [tokens]; negative for padding
  int tokens, kv_heads;
};

}  // namespace longtail::attention
