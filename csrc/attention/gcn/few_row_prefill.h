// Prefill in blocks of half the rows, for a batch whose sequences have no more.
#pragma once

#include "attention/prefill/kernel.h"

namespace longtail::attention::prefill {

template <int head_dims, class Chunk, bool adjusts_scores>
LT_KERNEL(FewRowTilingFor<head_dims>::kThreads)
void prefill_attention_few_rows(const PrefillParams params) {
  attend<FewRowTilingFor<head_dims>, Chunk, adjusts_scores>(params);
}

}  // namespace longtail::attention::prefill
