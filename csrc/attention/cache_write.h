// Copies new tokens' keys and values into their cache slots.
#pragma once

#include "arch/float8.h"
#include "attention/params.h"

namespace longtail::attention {

constexpr int kCacheWriteThreads = 128;

LT_DEVICE uint32_t narrow_four(Float8Format format, Half4 halves, float scale) {
  const auto byte = [&](Half2 pair, int shift) {
    return narrow(format, arch::to_float({uint16_t(pair >> shift)}) / scale);
  };
  return byte(halves.low, 0) | byte(halves.low, 16) << 8 | byte(halves.high, 0) << 16 |
         byte(halves.high, 16) << 24;
}

LT_DEVICE void copy_chunk(const KvCache& cache, const Half* from, char* to, const float* scale,
                          int chunk) {
  const Half8 halves = arch::load_global(reinterpret_cast<const Half8*>(from) + chunk);
  if (cache.is_float8) {
    const float divisor = arch::load_global(scale);
    arch::store_global(reinterpret_cast<Byte8*>(to) + chunk,
                       Byte8{narrow_four(cache.format, halves.low, divisor),
                             narrow_four(cache.format, halves.high, divisor)});
  } else {
    arch::store_global(reinterpret_cast<Half8*>(to) + chunk, halves);
  }
}

// Grid: (token). Serves prefill and decode alike.
static LT_KERNEL(kCacheWriteThreads) void write_kv_cache(const CacheWriteParams params) {
  const KvCache& cache = params.cache;
  const int token = arch::block_index().x;
  const int64_t cache_slot = arch::load_global(params.slots + token);
  if (cache_slot < 0) return;
  const int64_t page = cache_slot / cache.page_size;
  const int slot = cache_slot % cache.page_size;

  const int chunks = cache.keys.dims / kHalvesPerChunk;
  for (int item = arch::thread_index(); item < params.kv_heads * chunks;
       item += kCacheWriteThreads) {
    const int head = item / chunks, chunk = item % chunks;
    copy_chunk(cache, params.keys.row(token, head), cache.keys.row(page, head, slot),
               cache.keys.scale, chunk);
    if (chunk * kHalvesPerChunk >= cache.values.dims) continue;
    copy_chunk(cache, params.values.row(token, head), cache.values.row(page, head, slot),
               cache.values.scale, chunk);
  }
}

}  // namespace longtail::attention
