// The gated delta rule over packed sequences, as a torch op. Only Volta has it.
#include <algorithm>

#include "gated_delta/launch.h"
#include "ops/argument.h"
#include "ops/tables.h"

namespace longtail::ops {
namespace {

using gated_delta::kHeadSize;
using Shape = torch::headeronly::IntHeaderOnlyArrayRef;

gated_delta::Heads heads_of(const char* name, const Tensor& tensor, const Tensor& peer,
                            int64_t tokens, int64_t heads) {
  Half* data = Argument(name, tensor, peer)
                   .has_type(ScalarType::Half)
                   .has_shape({tokens, heads, kHeadSize})
                   .has_rows(sizeof(Half8))
                   .data<Half>();
  return {data, tensor.stride(0), tensor.stride(1)};
}

template <class Element>
Element* dense(const char* name, const Tensor& tensor, const Tensor& peer, ScalarType type,
               Shape shape, int64_t alignment_bytes = sizeof(Element)) {
  const Argument argument(name, tensor, peer);
  argument.has_type(type).has_shape(shape).has_rows(alignment_bytes);
  STD_TORCH_CHECK(tensor.is_contiguous(), name, " must be contiguous");
  return argument.data<Element>();
}

void gated_delta_prefill(Tensor& output, Tensor& final_state, const Tensor& query, const Tensor& key,
                         const Tensor& value, const Tensor& log_decay, const Tensor& beta,
                         const Tensor& query_start_loc, double scale,
                         const OptionalTensor& initial_state, const OptionalTensor& checkpoint_state,
                         const OptionalTensor& checkpoint_offsets,
                         const std::optional<std::string>& variant) {
  gated_delta::Params params{};
  params.query = heads_of("query", query, query, kAnySize, kAnySize);
  const int64_t tokens = query.size(0), key_heads = query.size(1);
  params.key = heads_of("key", key, query, tokens, key_heads);
  params.value = heads_of("value", value, query, tokens, kAnySize);
  const int64_t heads = value.size(1);
  STD_TORCH_CHECK(key_heads > 0 && heads > 0 && heads % key_heads == 0, "value must have a ",
                  "multiple of key's ", key_heads, " heads, not ", heads);
  params.output = heads_of("output", output, query, tokens, heads);
  params.log_decay = dense<float>("log_decay", log_decay, query, ScalarType::Float, {tokens, heads});
  params.beta = dense<float>("beta", beta, query, ScalarType::Float, {tokens, heads});
  params.query_starts =
      dense<int32_t>("query_start_loc", query_start_loc, query, ScalarType::Int, {kAnySize});
  const int64_t sequences = query_start_loc.size(0) - 1;
  STD_TORCH_CHECK(sequences >= 0, "query_start_loc must not be empty");
  STD_TORCH_CHECK(std::max(heads, sequences) <= gated_delta::kMaxHeadsOrSequences,
                  "value's heads and query_start_loc's sequences must each be at most ",
                  gated_delta::kMaxHeadsOrSequences);

  const auto state = [&](const char* name, const Tensor& tensor) {
    return dense<float>(name, tensor, query, ScalarType::Float,
                        {sequences, heads, kHeadSize, kHeadSize}, sizeof(Float2));
  };
  params.final_state = state("final_state", final_state);
  if (initial_state) params.initial_state = state("initial_state", *initial_state);
  STD_TORCH_CHECK(checkpoint_state.has_value() == checkpoint_offsets.has_value(),
                  "checkpoint_state and checkpoint_offsets must be given together");
  if (checkpoint_state) {
    params.checkpoint_state = state("checkpoint_state", *checkpoint_state);
    params.checkpoint_offsets = dense<int32_t>("checkpoint_offsets", *checkpoint_offsets, query,
                                               ScalarType::Int, {sequences});
  }

  params.tokens = to_int(tokens, "the number of tokens");
  params.sequences = int(sequences);
  params.key_heads = int(key_heads);
  params.value_heads = int(heads);
  params.scale = float(scale);
  if (kTablesAreOnHost) {
    const int32_t *first = params.query_starts, *last = first + sequences;
    STD_TORCH_CHECK(*first >= 0 && std::is_sorted(first, last + 1) && *last <= tokens,
                    "query_start_loc must rise, from 0 to at most the ", tokens, " tokens");
  }
  launch_beside(query, [&](const ScratchAllocator& allocate, const arch::Stream& stream) {
    gated_delta::launch_prefill(params, variant, allocate, stream);
  });
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(longtail, library) {
  library.def(
      "gated_delta_prefill(Tensor(a!) output, Tensor(b!) final_state, Tensor query, Tensor key, "
      "Tensor value, Tensor log_decay, Tensor beta, Tensor query_start_loc, float scale, "
      "Tensor? initial_state=None, Tensor(c!)? checkpoint_state=None, "
      "Tensor? checkpoint_offsets=None, str? variant=None) -> ()");
  library.def("gated_delta_variants() -> str[]");
}

LONGTAIL_REGISTER_KERNELS(library) {
  library.impl("gated_delta_prefill", TORCH_BOX(&gated_delta_prefill));
}

LONGTAIL_REGISTER_QUERIES(library) {
  library.impl("gated_delta_variants", TORCH_BOX(&gated_delta::variant_names));
}

}  // namespace longtail::ops
