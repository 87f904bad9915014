// Decides on the device, where the lengths are, which tiles of prefill split their keys.
//
// A round is as many blocks as the card runs at once. A sequence's tiles stay whole
// as far as they make whole rounds. The rest of the batch's tiles share a few rounds,
// in proportion to their keys.
#pragma once

#include "attention/prefill/splits.h"

namespace longtail::attention::prefill {

constexpr int kMinKeysPerSplit = 96;
// Writing a block's partial results and merging them takes about as long as these keys.
constexpr int kSplitCostInKeys = 160;
// With so many splits to a tile, one more or less leaves the blocks about even.
constexpr int kEvenSplits = 4;
// A further round must bring each block this many keys.
constexpr int kMinKeysPerRound = 1024;

// A sequence's tiles, and those of them that might split.
struct Candidates {
  int all_tiles = 0, tiles = 0, rows = 0;
  int keys = 0;  // that a row sees, on average
  int min_keys = kMinKeysPerSplit;

  LT_DEVICE Candidates(const PrefillParams& params, int index) {
    const AttentionParams& attention = params.attention;
    if (index >= attention.sequences) return;
    const Sequence sequence(attention, index);
    all_tiles = row_tiles(attention, params.tile_rows, sequence) * attention.kv_heads;
    const int tiles_per_head = ceil_div(all_tiles % params.round_blocks, attention.kv_heads);
    if (tiles_per_head == 0) return;
    tiles = tiles_per_head * attention.kv_heads;
    const int rows_per_head = min_of(tiles_per_head * params.tile_rows, sequence.rows(attention));
    rows = rows_per_head * attention.kv_heads;

    const auto keys_of = [&](int token) {
      const KeyRange visible = sequence.visible_keys(attention, token);
      return max_of(0, visible.end - visible.begin);
    };
    keys = keys_of(0) / 2 + keys_of((rows_per_head - 1) / attention.heads_per_kv_head) / 2;
    // Beside whole tiles, much shorter blocks would save nothing.
    if (tiles < all_tiles) min_keys = max_of(min_keys, keys_of(sequence.tokens - 1) / 8);
  }

  LT_DEVICE int64_t work() const { return int64_t(tiles) * keys; }
};

// Adds up a value from each lane, in any number of turns.
template <class Number>
struct RunningSum {
  Number total = 0;

  // Returns the sum of all that came before the lane's value.
  LT_DEVICE Number add(Number value) {
    Number before = total;
    LT_UNROLL
    for (int mask = 1; mask < arch::kWarpSize; mask *= 2) {
      Number other = arch::shuffle_xor(uint32_t(value), mask);
      if constexpr (sizeof(Number) == 8) {
        other |= Number(arch::shuffle_xor(int(value >> 32), mask)) << 32;
      }
      if (arch::thread_index() & mask) before += other;
      value += other;
    }
    total += value;
    return before;
  }
};

// How many blocks the candidates share, or 0 if they would finish no sooner.
LT_DEVICE int blocks_to_share(const PrefillParams& params, int tiles, int64_t work, int longest) {
  if (work == 0) return 0;
  const int round = params.round_blocks;
  const int64_t keys_per_block = work / round;
  const int64_t rounds = max_of<int64_t>(
      1, min_of<int64_t>(ceil_div(kEvenSplits * tiles, round), keys_per_block / kMinKeysPerRound));
  const int blocks = int(min_of<int64_t>(rounds * round, params.max_split_blocks));
  // Both are the keys that the busiest multiprocessor goes through. Splits are never quite even.
  const int64_t whole = max_of<int64_t>(longest, ceil_div(tiles, round) * (work / tiles));
  const int64_t split =
      keys_per_block + keys_per_block / 8 + ceil_div(blocks, round) * kSplitCostInKeys;
  return split < whole ? blocks : 0;
}

// One warp, with a lane for each sequence in turn.
static LT_KERNEL(arch::kWarpSize) void prefill_plan_splits(const PrefillParams params) {
  const int sequences = params.attention.sequences, lane = arch::thread_index();
  RunningSum<int> all_tiles;
  RunningSum<int64_t> all_work;
  int longest = 0;
  LT_NO_UNROLL
  for (int first = 0; first < sequences; first += arch::kWarpSize) {
    const Candidates candidates(params, first + lane);
    all_tiles.add(candidates.tiles);
    all_work.add(candidates.work());
    longest = max_of(longest, candidates.keys);
  }
  LT_UNROLL
  for (int mask = 1; mask < arch::kWarpSize; mask *= 2) {
    longest = max_of(longest, arch::shuffle_xor(longest, mask));
  }
  const int shared = blocks_to_share(params, all_tiles.total, all_work.total, longest);
  const auto slot_after = [&](int64_t work) {
    return shared ? int(work * shared / all_work.total) : 0;
  };

  RunningSum<int64_t> work;
  RunningSum<int> blocks, rows;
  LT_NO_UNROLL
  for (int first = 0; first < sequences; first += arch::kWarpSize) {
    const int index = first + lane;
    const Candidates candidates(params, index);
    const int64_t work_before = work.add(candidates.work());
    const int first_slot = slot_after(work_before);
    const int share = int(min_of<int64_t>(slot_after(work_before + candidates.work()) - first_slot,
                                          candidates.work() / candidates.min_keys));
    const SequenceSplits plan = share >= 2 * candidates.tiles
                                    ? SequenceSplits{candidates.tiles, share, first_slot}
                                    : SequenceSplits{};
    const SequenceStart start{blocks.add(candidates.all_tiles - plan.split_tiles + plan.split_blocks),
                              rows.add(plan.split_tiles ? candidates.rows : 0)};
    arch::store_global(params.sequences + index, plan, index < sequences);
    arch::store_global(params.starts + index, start, index < sequences);
  }
  arch::store_global(params.starts + sequences, SequenceStart{blocks.total, rows.total}, lane == 0);
}

}  // namespace longtail::attention::prefill
