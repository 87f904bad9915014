#include "quant/launch.h"

#include <stdexcept>

#include "quant/dequantize.h"

#ifdef LONGTAIL_FAMILY_GCN
#include "quant/gcn/variants.h"
#else
#include "quant/volta/variants.h"
#endif

namespace longtail::quant {
namespace {

// With one token no expert has two routes, so there is nothing to sort.
bool needs_sorting(const MatmulParams& params) {
  return params.routing.expert_ids && params.routing.tokens > 1;
}

int rows_per_expert(const MatmulParams& params) {
  if (params.routing.experts == 0) return params.rows;
  // Routing is uneven, and a second tile reads the expert's weights again.
  const int mean = ceil_div(params.rows, params.routing.experts);
  return min_of(params.routing.tokens, mean + max_of(2, mean / 2));
}

// Calls `visit` with the format's type from formats.h.
template <class Visit>
auto with_format(Format format, Visit visit) {
  switch (format) {
    case Format::kInt4: return visit(Int4{});
    case Format::kInt8: return visit(Int8{});
    case Format::kFp8: return visit(Fp8{});
    case Format::kFp16: return visit(Fp16{});
  }
  throw std::logic_error("not a weight format");
}

std::vector<Variant> variants_of(Format format) {
  return with_format(format, [](auto type) { return all_variants<decltype(type)>(); });
}

std::string name_of(Format format) {
  return with_format(format, [](auto type) { return std::string(decltype(type)::kName); });
}

// The choice with that name. `what` is the op's argument.
template <class Choices, class NameOf>
auto find_named(const char* what, const std::string& name, const Choices& choices,
                NameOf name_of_choice) {
  std::string known;
  for (const auto& choice : choices) {
    if (name_of_choice(choice) == name) return choice;
    known += (known.empty() ? "" : ", ") + name_of_choice(choice);
  }
  throw std::runtime_error(std::string(what) + " must be one of " + known + ", not " + name);
}

Variant variant_named(Format format, const std::string& name) {
  return find_named("variant", name, variants_of(format),
                    [](const Variant& variant) { return variant.name(); });
}

Variant choose_variant(const MatmulParams& params, int multiprocessors) {
  return with_format(params.weights.format, [&](auto type) {
    return default_variant<decltype(type)>(params, rows_per_expert(params), multiprocessors);
  });
}

}  // namespace

Format format_named(const std::string& name) {
  return find_named("format", name, kFormats, name_of);
}

std::vector<std::string> variant_names(Format format) {
  std::vector<std::string> names;
  for (const Variant& variant : variants_of(format)) names.push_back(variant.name());
  return names;
}

BlockTile tile_of(Format format, const std::string& variant_name) {
  return variant_named(format, variant_name).tile;
}

std::string default_variant_name(const MatmulParams& params, const arch::Stream& stream) {
  return choose_variant(params, stream.multiprocessors()).name();
}

void launch_dequantize(Half* output, const Weights& weights, const arch::Stream& stream) {
  with_format(weights.format, [&](auto type) {
    if constexpr (decltype(type)::kIsPacked) {
      using Tile = DequantizeTiling<decltype(type)>;
      const LaunchShape shape{{weights.panels() * Tile::stages(weights)},
                              Tile::kThreads,
                              sizeof(typename Tile::SharedMemory)};
      stream.launch("dequantize", dequantize<Tile>, shape,
                    DequantizeParams{reinterpret_cast<Half8*>(output), weights});
    }
  });
}

void launch_matmul(MatmulParams params, const std::optional<std::string>& variant_name,
                   const ScratchAllocator& allocate, const arch::Stream& stream) {
  if (params.rows == 0) return;
  const Variant variant = variant_name ? variant_named(params.weights.format, *variant_name)
                                       : choose_variant(params, stream.multiprocessors());
  const BlockTile tile = variant.tile;
  Routing& routing = params.routing;
  int tiles = routing.expert_ids ? params.rows : ceil_div(params.rows, tile.rows);
  if (needs_sorting(params)) {
    tiles = tiles_before(routing.experts, params.rows, tile.rows);
    routing.sorted_routes =
        static_cast<int32_t*>(allocate(params.rows * sizeof(int32_t) + tiles * sizeof(RouteTile)));
    routing.tiles = reinterpret_cast<RouteTile*>(routing.sorted_routes + params.rows);
    stream.launch("sort_routes", sort_routes, {{routing.experts}, arch::kWarpSize},
                  SortParams{routing, params.rows, tile.rows});
  }
  const std::string name =
      (routing.expert_ids ? "expert_matmul" : variant.kernel_name) + (":" + variant.name());
  const Index3 grid{tiles, ceil_div(params.weights.columns, tile.columns)};
  stream.launch(name.c_str(), variant.kernel, {grid, variant.threads, variant.shared_bytes}, params);
}

}  // namespace longtail::quant
