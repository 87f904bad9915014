// One sequence of the batch: its query rows, and the keys that each may see.
#pragma once

#include "arch/arch.h"
#include "attention/params.h"

namespace longtail::attention {

struct KeyRange {
  int begin, end;

  LT_DEVICE bool contains(int key) const { return begin <= key && key < end; }
  LT_DEVICE KeyRange within(KeyRange other) const {
    return {max_of(begin, other.begin), min_of(end, other.end)};
  }
};

// The query heads that share a KV head are packed into the rows of one matrix,
// token by token, so keys and values are read once for all of them.
struct QueryRow {
  bool exists;  // false past the sequence's end, where the last row stands in
  int token;    // within the sequence
  int head;
};

// Where a tile's rows begin.
struct alignas(16) TileOrigin {
  int first_token, tokens;  // the sequence's
  int kv_head, first_row;

  LT_DEVICE QueryRow row(const AttentionParams& params, int in_tile) const {
    const unsigned group = params.heads_per_kv_head;
    const int rows = tokens * group, row = first_row + in_tile;
    const unsigned clamped = min_of(row, rows - 1);
    return {row < rows, int(clamped / group), int(kv_head * group + clamped % group)};
  }
};

// Lengths are read on the device, so a CUDA graph can replay with new ones.
struct Sequence {
  int index;
  int first_token, tokens;
  int keys;

  LT_DEVICE Sequence(const AttentionParams& params, int index) : index(index) {
    first_token = arch::load_global(params.query_starts + index);
    tokens = arch::load_global(params.query_starts + index + 1) - first_token;
    keys = params.block_table ? arch::load_global(params.key_counts + index)
                              : arch::load_global(params.key_starts + index + 1) - first_slot(params);
  }

  LT_DEVICE int first_slot(const AttentionParams& params) const {
    return params.block_table ? 0 : arch::load_global(params.key_starts + index);
  }

  LT_DEVICE bool is_decode(const AttentionParams& params) const {
    return 0 < tokens && tokens <= params.decode_token_limit;
  }

  LT_DEVICE int rows(const AttentionParams& params) const {
    return tokens * params.heads_per_kv_head;
  }

  LT_DEVICE TileOrigin tile_from(int kv_head, int first_row) const {
    return {first_token, tokens, kv_head, first_row};
  }

  // The query tokens are the sequence's last.
  LT_DEVICE int position(int token) const { return keys - tokens + token; }

  // Neither end ever moves back from one token to the next.
  LT_DEVICE KeyRange visible_keys(const AttentionParams& params, int token) const {
    const int own = position(token);
    KeyRange range{0, params.causal ? own + 1 : keys};
    if (params.window) range = range.within({own - params.window + 1, own + params.window});
    if (params.spans) {
      const Span span = arch::load_global(params.spans + first_token + token);
      if (span.first >= 0) {
        if (!params.window_clips_spans) range.begin = min_of(range.begin, span.first);
        range.end = min_of(keys, max_of(range.end, span.last + 1));
      }
    }
    return range;
  }
};

}  // namespace longtail::attention
