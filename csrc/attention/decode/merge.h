// Merges the splits of decode's sequences.
#pragma once

#include "attention/decode/splits.h"
#include "attention/merge.h"

namespace longtail::attention::decode {

// Grid: (sequence and token, head, slice of the dims).
static LT_KERNEL(arch::kWarpSize) void decode_merge_splits(const DecodeParams params) {
  const AttentionParams& attention = params.attention;
  const Index3 block = arch::block_index();
  const Sequence sequence(attention, block.x / params.plan.tokens);
  if (!sequence.is_decode(attention)) return;
  const int splits = KeySplits(params, sequence).count(), head = block.y;
  if (splits == 1) return;

  // Loops only if the sequence has more tokens than the plan expected.
  LT_NO_UNROLL
  for (int token = block.x % params.plan.tokens; token < sequence.tokens; token += params.plan.tokens) {
    merge_slice(attention, params.partials, {first_partial(params, sequence, token, head), 1, splits},
                sequence.first_token + token, head, block.z);
  }
}

}  // namespace longtail::attention::decode
