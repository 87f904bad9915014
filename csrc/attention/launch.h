// Chooses and launches the attention kernels. Knows nothing of torch.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "arch/arch.h"
#include "arch/scratch.h"
#include "attention/variants.h"

namespace longtail::attention {

// What the host knows of lengths without waiting for the device. Both steer
// speed only: a replayed CUDA graph is right whatever the lengths become.
struct LengthHints {
  int64_t max_query_tokens;
  int64_t max_keys;
};

std::vector<int64_t> compiled_head_sizes();

// The first is the built-in choice.
std::vector<std::string> variant_names(VariantKey key);

// Sets params.decode_token_limit itself.
void launch_attention(AttentionParams params, LengthHints hints,
                      const std::optional<std::string>& variant_name,
                      const ScratchAllocator& allocate, const arch::Stream& stream);

void launch_cache_write(const CacheWriteParams& params, const arch::Stream& stream);

}  // namespace longtail::attention
