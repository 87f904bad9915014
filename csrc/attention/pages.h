// Finds one sequence's keys and values, for one KV head.
#pragma once

#include "arch/float8.h"
#include "attention/sequence.h"

namespace longtail::attention {

struct CachePlace {
  int page, slot;
};

// Only `wanted` keys are ever read; the others arrive as zeros. Their slots may
// hold NaN, which a weight of zero would not cancel.
// `Chunk` is eight cached dims: Half8, or Byte8 in an 8-bit cache.
template <class Chunk>
class PageReader {
 public:
  LT_DEVICE PageReader(const AttentionParams& params, const Sequence& sequence, int kv_head,
                       KeyRange wanted)
      : params_(params),
        wanted_(wanted),
        table_offset_(sequence.index * params.block_table_stride),
        first_slot_(sequence.first_slot(params)),
        kv_head_(kv_head) {}

  // The rest of `key`'s group follows in the next slots.
  LT_DEVICE CachePlace locate(unsigned key) const {
    const unsigned page = key / params_.cache.page_size;
    const int slot = first_slot_ + key - page * params_.cache.page_size;
    const int group = key - key % kKeysPerGroup;
    const bool needed =
        params_.block_table && group < wanted_.end && group + kKeysPerGroup > wanted_.begin;
    return {arch::load_constant(params_.block_table + (table_offset_ + page), needed), slot};
  }

  // One chunk of the key `ahead` slots after `key`, which lies at `place`.
  LT_DEVICE Chunk read(const PagedTensor& source, CachePlace place, int key, int ahead,
                       int chunk) const {
    const char* row = source.row(place.page, kv_head_, place.slot + ahead);
    return arch::load_global(
        reinterpret_cast<const Chunk*>(row) + chunk,
        wanted_.contains(key + ahead) && chunk * kHalvesPerChunk < source.dims);
  }

  // Apart from read(), so that nothing waits for a load before it must.
  LT_DEVICE Half8 to_halves(Half8 chunk) const { return chunk; }
  LT_DEVICE Half8 to_halves(Byte8 chunk) const { return widen<true>(params_.cache.format, chunk); }

 private:
  const AttentionParams& params_;
  const KeyRange wanted_;
  const int table_offset_, first_slot_, kv_head_;
};

}  // namespace longtail::attention
