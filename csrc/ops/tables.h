// Checks on the values in the attention ops' tables. A card's would have to be waited for,
// and a bad one there is an error of its runtime. On the host it would end the process.
#pragma once

#include <algorithm>

#include "attention/params.h"
#include "ops/device.h"

namespace longtail::ops {

#ifdef LONGTAIL_ARCH_HOST
constexpr bool kTablesAreOnHost = true;
#else
constexpr bool kTablesAreOnHost = false;
#endif

inline void check_starts(const char* name, const int32_t* first, int sequences, int64_t tokens) {
  const int32_t* last = first + sequences;
  STD_TORCH_CHECK(*first >= 0 && std::is_sorted(first, last + 1) && *last <= tokens, name,
                  " must rise, from 0 to at most the ", tokens, " tokens");
}

inline void check_blocks(const attention::AttentionParams& params, int64_t width, int64_t blocks) {
  const int64_t size = params.cache.page_size;
  for (int index = 0; index < params.sequences; ++index) {
    const int64_t tokens = params.query_starts[index + 1] - params.query_starts[index];
    const int64_t keys = params.key_counts[index];
    if (tokens == 0) continue;
    STD_TORCH_CHECK(0 <= keys && keys <= width * size, "seq_lens must be from 0 to the ",
                    width * size, " slots of a row of block_table, not ", keys);
    // What has left a sliding window is never looked up.
    const int64_t first_key = params.window && !params.spans ? keys - tokens - params.window + 1 : 0;
    const int32_t* row = params.block_table + int64_t(index) * params.block_table_stride;
    for (int64_t page = std::max<int64_t>(0, first_key) / size; page * size < keys; ++page) {
      STD_TORCH_CHECK(0 <= row[page] && row[page] < blocks, "block_table names block ", row[page],
                      ", but kv_cache has ", blocks);
    }
  }
}

inline void check_slots(const attention::CacheWriteParams& params, int64_t blocks) {
  for (int token = 0; token < params.tokens; ++token) {
    STD_TORCH_CHECK(params.slots[token] < blocks * params.cache.page_size, "slot_mapping names slot ",
                    params.slots[token], ", but kv_cache has ", blocks * params.cache.page_size);
  }
}

}  // namespace longtail::ops
