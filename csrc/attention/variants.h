// The attention variants. Each file in attention/sizes/ compiles those of some head sizes.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "attention/params.h"

namespace longtail::attention {

// What decides which variants can serve a call.
struct VariantKey {
  int head_size;
  bool is_float8, adjusts_scores;
  bool is_latent = false;
};

struct PrefillKernel {
  const char* name;
  void (*function)(PrefillParams);
  int rows, threads;  // of a block
  size_t shared_bytes;
};

struct Variant {
  std::string name;
  PrefillKernel prefill;
  void (*decode)(DecodeParams) = nullptr;  // if prefill takes every sequence
  int max_decode_rows = 0;                 // a sequence with more goes to prefill
  // Takes prefill's place if it holds the longest sequence's rows.
  std::optional<PrefillKernel> few_row_prefill = {};
};

// The first is the built-in choice.
template <int head_dims>
std::vector<Variant> variants_at(VariantKey key);
template <>
std::vector<Variant> variants_at<kMaxHeadSize>(VariantKey key);
std::vector<Variant> latent_variants(VariantKey key);

}  // namespace longtail::attention
