// Merges the splits of prefill's tiles.
#pragma once

#include "attention/merge.h"
#include "attention/prefill/splits.h"

namespace longtail::attention::prefill {

// Grid: (row of a split tile, slice of the dims). It loops, as only the device knows the rows.
static LT_KERNEL(arch::kWarpSize) void prefill_merge_splits(const PrefillParams params) {
  const AttentionParams& attention = params.attention;
  const auto rows_before = [&](int index) {
    return arch::load_global(&params.starts[index].split_row);
  };
  const int rows = rows_before(attention.sequences);
  LT_NO_UNROLL
  for (int item = arch::block_index().x; item < rows; item += params.merged_rows_per_turn) {
    const Sequence sequence(attention, find_sequence(attention, item, rows_before));
    const SequenceSplits plan = arch::load_global(params.sequences + sequence.index);
    const unsigned in_sequence = item - rows_before(sequence.index);
    const unsigned row = in_sequence / attention.kv_heads, kv_head = in_sequence % attention.kv_heads;
    const int tile = row / params.tile_rows * attention.kv_heads + kv_head;

    const SplitTiles dealt{unsigned(plan.split_tiles), unsigned(plan.split_blocks)};
    const int slot = plan.first_slot + dealt.first_block(tile);
    const RowSplits splits{slot * params.tile_rows + row % params.tile_rows, params.tile_rows,
                           dealt.splits(tile)};
    const QueryRow query = sequence.tile_from(kv_head, 0).row(attention, row);
    merge_slice(attention, params.partials, splits, sequence.first_token + query.token, query.head,
                arch::block_index().y);
  }
}

}  // namespace longtail::attention::prefill
