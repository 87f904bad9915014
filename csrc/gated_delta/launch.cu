#include "gated_delta/launch.h"

#include <stdexcept>

#include "gated_delta/prepare.h"
#include "gated_delta/scan.h"

namespace longtail::gated_delta {
namespace {

struct Variant {
  const char* name;
  void (*kernel)(Params);
  int blocks_per_head, threads;
  size_t shared_bytes;
};

template <int values>
Variant variant(const char* name) {
  using Block = scan::Traits<values>;
  constexpr size_t kSharedBytes = sizeof(typename Block::SharedMemory);
  static_assert(kSharedBytes <= arch::kMaxSharedBytes);
  return {name, scan::gated_delta_scan<Block>, Block::kBlocksPerHead, Block::kThreads, kSharedBytes};
}

const Variant kVariants[] = {
    variant<32>("gated_delta_values32"),
    variant<16>("gated_delta_values16"),
    variant<64>("gated_delta_values64"),
};

const Variant& variant_named(const std::string& name) {
  for (const Variant& each : kVariants) {
    if (name == each.name) return each;
  }
  throw std::runtime_error("there is no gated-delta variant named " + name);
}

}  // namespace

std::vector<std::string> variant_names() {
  std::vector<std::string> names;
  for (const Variant& each : kVariants) names.push_back(each.name);
  return names;
}

void launch_prefill(Params params, const std::optional<std::string>& variant_name,
                    const ScratchAllocator& allocate, const arch::Stream& stream) {
  const Variant& chosen = variant_name ? variant_named(*variant_name) : kVariants[0];
  if (params.sequences == 0) return;
  const int slots = first_slot(params.sequences, params.tokens);
  params.terms =
      static_cast<ChunkTerms*>(allocate(int64_t(slots) * params.value_heads * sizeof(ChunkTerms)));
  stream.launch("gated_delta_prepare", prepare::gated_delta_prepare,
                {{slots, params.key_heads, prepare::blocks_per_key_head(params)},
                 prepare::kThreads,
                 sizeof(prepare::SharedMemory)},
                params);
  const std::string scan_name = std::string("gated_delta_scan:") + chosen.name;
  stream.launch(scan_name.c_str(), chosen.kernel,
                {{chosen.blocks_per_head, params.value_heads, params.sequences},
                 chosen.threads,
                 chosen.shared_bytes},
                params);
}

}  // namespace longtail::gated_delta
